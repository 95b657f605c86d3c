"""Keeps what a user's function has returned from being overwritten by its next call, if it fills one buffer anew."""

import copy
import sys
from collections import UserDict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_PLAIN = {type(None), bool, int, float, str, bytes}


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")  # if it has not been imported, there are no tensors
    return torch is not None and isinstance(value, torch.Tensor)


def parts(value: Any) -> Iterator[Any]:
    """A value, and all that its mappings, lists and tuples hold, apart from Python's numbers and texts."""
    yield value
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    if not set(map(type, items)) <= _PLAIN:
        yield from (part for item in items if type(item) not in _PLAIN for part in parts(item))


def detached(value: Any) -> Any:
    """A copy of a value's dicts, lists, writable arrays and tensors. Other objects in it stay the same."""
    if isinstance(value, dict | UserDict):
        new = copy.copy(value)
        for name, own in value.items():
            new[name] = detached(own)
        return new
    if type(value) in (list, tuple):
        return type(value)(value if set(map(type, value)) <= _PLAIN else map(detached, value))
    if isinstance(value, np.ndarray):
        return value.copy("K") if value.flags.writeable else value
    return value.clone() if is_tensor(value) else value


def _addresses(value: Any) -> Iterator[int]:
    for part in parts(value):
        if isinstance(part, np.ndarray):
            yield part.__array_interface__["data"][0]
        elif is_tensor(part) and part.layout is sys.modules["torch"].strided:
            yield part.data_ptr()
        elif isinstance(part, dict | UserDict | list):
            yield id(part)


class Results:
    """Takes a function's results one by one. It copies the first, and all others if the second shares its memory."""

    def __init__(self) -> None:
        self._first: Any = None
        self._is_reused: bool | None = None

    def kept(self, result: Any) -> Any:
        if self._first is None:
            self._first = result
            return detached(result)
        if self._is_reused is None:
            self._is_reused = not set(_addresses(self._first)).isdisjoint(_addresses(result))
        return detached(result) if self._is_reused else result
