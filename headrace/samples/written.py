"""Turns a column's cells into the Python objects that were written, for the user's functions."""

import json
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from headrace.errors import BadRow, HeadraceError, first_line
from headrace.lake import marks

Restore = Callable[[Any], Any]  # of a value that is not None, as pyarrow gives it

_UNREADABLE = (ValueError, OverflowError, RecursionError)  # such as bad JSON or UTF-8, or a date after the year 9999
_OF_MARKS: dict[str, Restore] = {
    marks.JSON: json.loads,
    marks.UUID: lambda value: uuid.UUID(bytes=value) if isinstance(value, bytes) else value,
    marks.BOOLEAN: bool,
}


def as_written(values: pa.Array, field: pa.Field) -> Sequence[Any]:
    """As `to_pylist`, with JSON parsed and maps as dicts. Taking a cell that cannot be read raises `BadRow`."""
    marked = marks.marks_of(field)
    if mixed := [mark for mark in marked.values() if mark not in _OF_MARKS]:
        raise HeadraceError(
            f"Column {field.name} holds {mixed[0]}. Rewrite one of them, or name only other columns in data.keep."
        )
    restore = _restorer(field.type, marked, ())
    if not restore:
        with suppress(*_UNREADABLE):
            return values.to_pylist()
    return _OneByOne(values, field.name, restore)


class _OneByOne(Sequence[Any]):
    def __init__(self, values: pa.Array, name: str, restore: Restore | None) -> None:
        self._values, self._name, self._restore = values, name, restore

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, place: Any) -> Any:
        try:
            return _restored(self._restore, self._values[place].as_py())
        except _UNREADABLE as error:
            raise BadRow(f"its {self._name} cannot be read ({type(error).__name__}: {first_line(error)})") from None


def _restored(restore: Restore | None, value: Any) -> Any:
    return value if restore is None or value is None else restore(value)


def _restorer(kind: pa.DataType, marked: Mapping[marks.Path, str], path: marks.Path) -> Restore | None:
    """The function for the values at a path, or None if pyarrow gives them as they were written."""
    if path in marked:
        return _OF_MARKS[marked[path]]
    if pa.types.is_map(kind):
        of_key = _restorer(kind.key_type, marked, (*path, None, "key"))
        of_value = _restorer(kind.item_type, marked, (*path, None, "value"))
        return lambda pairs: _as_dict([(_restored(of_key, key), _restored(of_value, own)) for key, own in pairs])
    if pa.types.is_struct(kind):
        of_field = {field.name: _restorer(field.type, marked, (*path, field.name)) for field in kind}
        if any(of_field.values()):
            return lambda struct: {name: _restored(of_field[name], own) for name, own in struct.items()}
    elif kind.num_fields and (of_item := _restorer(kind.field(0).type, marked, (*path, None))):
        return lambda items: [_restored(of_item, item) for item in items]
    return None


def _as_dict(pairs: list[tuple[Any, Any]]) -> Any:
    """Pairs that no dict can hold, since their keys repeat or are lists, stay pairs."""
    with suppress(TypeError):
        if len(mapping := dict(pairs)) == len(pairs):
            return mapping
    return pairs
