"""Collates samples as Torch's `default_collate` does, but into NumPy arrays, so that it needs no Torch."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from headrace.batching.values import tensor_as_array, updated
from headrace.samples import buffers
from headrace.samples.results import is_tensor

_NUMBERS = (bool, int, float, np.number, np.bool_)


class Uneven(Exception):
    """The samples differ in a way that only the user's own `collate` can settle."""


def is_array(value: Any) -> bool:
    return is_tensor(value) or (isinstance(value, np.ndarray) and value.dtype.kind in "buifc")


def collated(values: Sequence[Any], name: str) -> Any:
    """Joins one value of each sample. What Torch has no rule for, such as a Pillow image, becomes a list."""
    first = values[0]
    if any(is_array(value) or isinstance(value, _NUMBERS) for value in values):
        return _stacked(values, name)
    if all(isinstance(value, Mapping) for value in values):
        return updated(
            first, {key: collated([own[key] for own in values], f"{name}.{key}") for key in keys_of(values, name)}
        )
    if all(isinstance(value, list | tuple) for value in values) and _can_be_collated([*values]):
        if len(lengths := set(map(len, values))) > 1:
            raise Uneven(f"{name} is a list of {min(lengths)} in one sample, and of {max(lengths)} in another")
        items = [collated(own, f"{name}[{place}]") for place, own in enumerate(zip(*values, strict=True))]
        return first._make(items) if hasattr(first, "_make") else items
    return list(values)


def keys_of(mappings: Sequence[Mapping[Any, Any]], name: str) -> list[Any]:
    """The keys, which all must share."""
    keys = set(mappings[0])
    if uneven := {key for own in mappings for key in keys.symmetric_difference(own)}:
        raise Uneven(f"{name} has {min(map(str, uneven))} in only some samples")
    return list(mappings[0])


def _can_be_collated(value: Any) -> bool:
    """Whether some lists hold anything, and nothing but what Torch has a rule for."""
    if isinstance(value, list | tuple):
        filled = [item for item in value if not isinstance(item, list | tuple) or item]
        return bool(filled) and all(map(_can_be_collated, filled))
    return is_array(value) or isinstance(value, (*_NUMBERS, str, bytes, Mapping))


def _stacked(values: Sequence[Any], name: str) -> Any:
    if others := [value for value in values if not (is_array(value) or isinstance(value, _NUMBERS))]:
        raise Uneven(f"{name} is a number or an array in one sample, and {others[0]!r:.40} in another")
    if not any(map(is_array, values)):
        return _numbers(values, name)
    arrays = list(map(tensor_as_array, values))
    if len(shapes := sorted({tuple(np.shape(array)) for array in arrays})) > 1:
        raise Uneven(f"{name} has the shape {shapes[0]} in one sample, and {shapes[-1]} in another")
    if any(map(is_tensor, arrays)):  # of a type that NumPy lacks
        return sys.modules["torch"].stack(list(values))
    return np.stack(arrays, out=buffers.empty((len(arrays), *shapes[0]), _common_type(arrays, name)))


def _numbers(values: Sequence[Any], name: str) -> np.ndarray:
    array = np.array(values)
    if array.dtype != np.float64:
        return array
    if all(isinstance(value, int | np.integer) for value in values) and min(values) >= 0:  # some need all 64 bits
        return np.array(values, np.uint64)
    return array.astype(_common_type(values, name), copy=False)


def _common_type(values: Sequence[Any], name: str) -> np.dtype[Any]:
    """As in Torch, integers among floats take the floats' type. NumPy would make float64 even of integers alone."""
    kinds = {np.asarray(value).dtype for value in values}
    common = np.result_type(*([kind for kind in kinds if kind.kind in "fc"] or kinds))
    if common.kind == "f" and all(kind.kind != "f" for kind in kinds):
        raise Uneven(f"{name} is a signed integer in one sample, and needs uint64 in another")
    return common
