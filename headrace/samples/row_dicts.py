"""Finds and compares the columns of a row that is a dict of Python values."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

ABSENT = object()


def find(value: Any, name: str) -> Any:
    """A column of a row, or `ABSENT`. As in a table, dots reach into dicts and lists of dicts."""
    if isinstance(value, list | tuple):
        found = [find(item, name) for item in value]
        is_absent = found and all(own is ABSENT for own in found)
        return ABSENT if is_absent else [None if own is ABSENT else own for own in found]
    if not isinstance(value, Mapping):
        return None if value is None else ABSENT
    if name in value:
        return value[name]
    root, dot, rest = name.partition(".")
    return find(value[root], rest) if dot and root in value else ABSENT


def names(value: Any, depth: int) -> Iterator[str]:
    """The names that `find` finds, with up to so many dots."""
    if isinstance(value, list | tuple):
        yield from dict.fromkeys(name for item in value for name in names(item, depth))
    elif isinstance(value, Mapping):
        yield from map(str, value)
        yield from (f"{root}.{name}" for root, own in value.items() if depth for name in names(own, depth - 1))


def is_same(value: Any, stored: Any) -> bool:
    if value is stored or type(value) is not type(stored):
        return value is stored
    if isinstance(value, np.ndarray):
        return value.dtype == stored.dtype and np.array_equal(value, stored, equal_nan=True)
    try:
        return bool(value == stored)
    except (ValueError, RuntimeError):  # it holds an array or a tensor
        return False
