"""Pads a batch's arrays, and overwrites single rows of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from headrace.samples.base import Batch


def _padding_value(array: np.ndarray, name: str, padding: Mapping[str, Any]) -> Any:
    return padding.get(name, None if array.dtype == object else np.zeros((), array.dtype))


def blank_row(arrays: Batch, padding: Mapping[str, Any]) -> Batch:
    """One row of padding values, for each of the arrays that `padding` names."""
    return {name: np.full_like(arrays[name][:1], value) for name, value in padding.items() if name in arrays}


def grown(array: np.ndarray, shape: Sequence[int], name: str, padding: Mapping[str, Any]) -> np.ndarray:
    """Pads the array at the end of each axis, up to `shape`. An array of that shape is returned as it is.

    The value is `padding[name]`, or by default zero, or None for Python objects.
    """
    if array.shape == tuple(shape):
        return array
    out = np.full(shape, _padding_value(array, name, padding), array.dtype)
    out[tuple(map(slice, array.shape))] = array
    return out


def overwrite_row(arrays: Batch, place: int, sample: Batch, padding: Mapping[str, Any]) -> None:
    """Puts `sample`, a batch of one, at `place` in `arrays`, padding whichever of the two is narrower."""
    for name, new in sample.items():
        old = arrays[name]
        inner = [max(pair) for pair in zip(old.shape[1:], new.shape[1:], strict=True)]
        arrays[name] = np.require(grown(old, (len(old), *inner), name, padding), requirements="W")
        arrays[name][place : place + 1] = grown(new, (1, *inner), name, padding)
