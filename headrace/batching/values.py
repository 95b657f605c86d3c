"""Handles the values that a user's functions put in a batch: tensors, mappings and lists, beside arrays."""

import copy
import io
import pickle
import sys
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import suppress
from typing import Any

import numpy as np

from headrace.errors import HeadraceError, first_line
from headrace.samples.kept_columns import objects
from headrace.samples.results import is_tensor


def tensor_as_array(value: Any) -> Any:
    """A tensor as an array that shares its memory, if NumPy has its type. Anything else is returned as it is."""
    if is_tensor(value):
        with suppress(TypeError):  # such as bfloat16, or a sparse one
            return value.numpy(force=True)
    return value


def as_array(value: Any) -> Any:
    """One entry of a batch as an array. Where NumPy would lose something, it is an array of objects, or as it was."""
    if isinstance(value, list | tuple) and any(isinstance(item, Mapping) for item in value):
        return objects(list(value))  # NumPy would keep only the keys of one that is no dict
    if isinstance(value, Mapping) or is_tensor(value):
        return tensor_as_array(value)
    try:
        return np.asarray(value)
    except ValueError:  # its items differ in shape
        return objects(list(value))


def updated(mapping: Mapping[Any, Any], values: Mapping[Any, Any]) -> Any:
    """A copy of a mapping with these values set. It keeps its class, such as `BatchFeature`, if that is mutable."""
    if type(mapping) is dict:
        return {**mapping, **values}
    new = copy.copy(mapping) if isinstance(mapping, MutableMapping) else dict(mapping)
    for name, value in values.items():
        new[name] = value
    return new


def each_leaf(change: Callable[[Any], Any], value: Any, whole: type | tuple[type, ...] = ()) -> Any:
    """A copy of nested mappings, lists and tuples, in which every other value has passed through `change`.

    An instance of `whole` is not taken apart.
    """
    if isinstance(value, whole):
        return change(value)
    if isinstance(value, Mapping):
        return updated(value, {name: each_leaf(change, own, whole) for name, own in value.items()})
    if type(value) in (list, tuple):
        return type(value)(each_leaf(change, item, whole) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(each_leaf(change, item, whole) for item in value)
    return change(value)


class TensorsAsArrays:
    """A mixin for a pickler. Torch's own pickle copies a tensor's whole storage, twice, and shares no memory."""

    def reducer_override(self, value: Any) -> Any:
        if is_tensor(value) and type(value) is sys.modules["torch"].Tensor and not value.requires_grad:
            array = tensor_as_array(value)
            if array is not value:
                return _tensor_of, (array,)
        return getattr(super(), "reducer_override", lambda _: NotImplemented)(value)


class _Pickler(TensorsAsArrays, pickle.Pickler):
    pass


def pickled(value: Any, pickler: Any = _Pickler, **options: Any) -> bytes:
    """As `pickle.dumps` at protocol 5, in which the memory of arrays and tensors may travel apart."""
    try:
        pickler(sink := io.BytesIO(), protocol=5, **options).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise HeadraceError(
            f"A batch cannot leave its worker: {first_line(error).rstrip('.')}. Have `map`, `collate` and batch_steps "
            "return values that can be pickled, and define their classes at the top of a module."
        ) from error
    return sink.getvalue()


def _tensor_of(array: np.ndarray) -> Any:
    return __import__("torch").from_numpy(np.require(array, requirements="W"))  # which has been imported to make it
