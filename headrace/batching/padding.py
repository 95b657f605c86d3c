"""Pads a batch's arrays, overwrites single rows of them, and takes the padding out again."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from headrace.batching.values import updated
from headrace.samples.base import Batch


def grown(array: np.ndarray, shape: Sequence[int], name: str, padding: Mapping[str, Any]) -> np.ndarray:
    """Pads the array at the end of each axis, up to `shape`. An array of that shape is returned as it is.

    The value is `padding[name]`, or by default zero, or None for Python objects.
    """
    if array.shape == tuple(shape):
        return array
    value = padding.get(name, None if array.dtype == object else np.zeros((), array.dtype))
    out = np.full(shape, value, array.dtype)
    out[tuple(map(slice, array.shape))] = array
    return out


def overwrite_row(arrays: Batch, place: int, sample: Batch, padding: Mapping[str, Any]) -> None:
    """Puts `sample`, a batch of one, at `place` in `arrays`, padding whichever of the two is narrower."""
    for name, new in sample.items():
        old = arrays[name]
        inner = [max(pair) for pair in zip(old.shape[1:], new.shape[1:], strict=True)]
        arrays[name] = np.require(grown(old, (len(old), *inner), name, padding), requirements="W")
        arrays[name][place : place + 1] = grown(new, (1, *inner), name, padding)


def blank_row(arrays: Batch, place: int, padding: Mapping[str, Any]) -> None:
    """Makes the row at `place` not `valid`, and padding in each of the arrays that `padding` names."""
    values = {**padding, "valid": False}
    for name in values.keys() & arrays.keys():
        arrays[name] = np.require(arrays[name], requirements="W")
        arrays[name][place : place + 1] = np.full_like(arrays[name][:1], values[name])


def _flat_lists(batch: Batch) -> list[str]:
    """The arrays that hold all rows' values end to end, as under `data.lists=offsets`."""
    offsets_shape = (len(batch["valid"]) + 1,)
    return [name for name in batch if f"{name}_offsets" in batch and _shape(batch[f"{name}_offsets"]) == offsets_shape]


def _shape(value: Any) -> tuple[int, ...]:
    """That of an array, a tensor or a list of texts. Nothing else that the user's code makes is known to have rows."""
    if isinstance(value, list) and all(isinstance(item, str | bytes) for item in value):
        return (len(value),)
    return tuple(getattr(value, "shape", ()))


def rows_to_keep(batch: Batch, *, training: bool) -> np.ndarray | None:
    """The places of the valid rows, or None if the batch is to stay as it is.

    A rank with no valid row must still take its step, or the others would wait for it, and many models fail on an empty
    batch. So it keeps one row in validation, and all in training, where batch norm needs several. A batch also stays
    whole if a user's step has made an array that cannot be cut by row.
    """
    valid = batch["valid"]
    if valid.all() or (training and not valid.any()):
        return None
    of_lists = {name + suffix for name in _flat_lists(batch) for suffix in ("", "_offsets")}
    if any(_shape(array)[:1] != valid.shape for name, array in batch.items() if name not in of_lists):
        return None
    return np.flatnonzero(valid) if valid.any() else np.array([0])


def with_rows(batch: Batch, rows: np.ndarray) -> Batch:
    """The batch with only the rows at these ascending places."""
    lists = {}
    for name in _flat_lists(batch):
        lengths = np.diff(batch[f"{name}_offsets"])
        lists[name] = batch[name][np.repeat(np.isin(np.arange(len(lengths)), rows), lengths)]
        lists[f"{name}_offsets"] = np.concatenate([[0], np.cumsum(lengths[rows])])
    others = {name: value for name, value in batch.items() if name not in lists}
    cut = {name: [own[row] for row in rows] if isinstance(own, list) else own[rows] for name, own in others.items()}
    return updated(batch, lists | cut)
