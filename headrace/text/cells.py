"""Turns a column's cells back into the JSON values that were written to it."""

import json
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from headrace.errors import BadRow
from headrace.lake import marks
from headrace.lake.schema import is_list


class Record(dict[str, Any]):
    """A cell of a struct. Unlike an object in JSON text, it may hold an integer that parquet has widened to a float."""


def as_written(cell: Any, kind: pa.DataType, marked: Mapping[marks.Path, str], path: marks.Path = ()) -> Any:
    """A cell of `to_pylist`, with the parts that are `marked` as JSON parsed, and without the null fields of structs.

    Parquet gives every struct all the fields that any has. A null in a list, a map or JSON is one that was written.
    """
    if cell is None:
        return None
    if isinstance(cell, str):
        return parsed(cell, "a cell of JSON") if marked.get(path) == marks.JSON else cell
    if isinstance(cell, dict):
        present = ((name, own) for name, own in cell.items() if own is not None)
        return Record((name, as_written(own, kind.field(name).type, marked, (*path, name))) for name, own in present)
    if pa.types.is_map(kind):
        return {key: as_written(own, kind.item_type, marked, (*path, None, "value")) for key, own in cell}
    if is_list(kind):
        return [as_written(own, kind.value_type, marked, (*path, None)) for own in cell]
    return cell


def parsed(value: Any, what: str) -> Any:
    """Parses a value if it is text. Blank text is a null. Raises `BadRow`, which calls the value `what`."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except json.JSONDecodeError as error:
        raise BadRow(f"{what} cannot be read as JSON: {error.msg} at character {error.pos}") from None


def objects(value: Any, what: str) -> list[dict[str, Any]]:
    """A list of objects, given that, one object, or null. The list or each of its items may be JSON text."""
    value = parsed(value, what)
    items = [parsed(item, what) for item in (value if isinstance(value, list) else [] if value is None else [value])]
    for item in items:
        if not isinstance(item, dict):
            raise BadRow(f"{what} hold {json.dumps(item, default=str):.40}, which is not an object")
    return items
