"""Reads JSON Lines, or a JSON array of objects."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from headrace.convert.lines import Lines, in_chunks
from headrace.convert.source import parse_json
from headrace.errors import HeadraceError

_UNFIT = (pa.ArrowException, OverflowError, UnicodeError)


def read_records(lines: Lines, url: str) -> Iterator[tuple[pa.Table, list[str]]]:
    """Yield the rows in chunks, with where in the file each is ("line 3" or "item 3"). A key that a row lacks is null.

    The file is read twice, since its last line may add a column or widen a type. An array is held in memory whole.
    """
    is_array = next((line.lstrip() for line in lines if line.strip()), "").startswith("[")
    items = parse_json(lines.read(), url) if is_array else []

    def chunks() -> Iterator[dict[str, Any]]:
        if items:
            yield {f"item {number}": item for number, item in enumerate(items, 1)}
        elif not is_array:
            filled = ((number, line, len(line)) for number, line in enumerate(lines, 1) if line.strip())
            for chunk in in_chunks(filled):
                yield {f"line {n}": parse_json(line.strip(), url, first_line=n) for n, line in zip(*chunk, strict=True)}

    columns: dict[str, _Column] = {}
    for records in chunks():
        if not_object := next((place for place, record in records.items() if not isinstance(record, dict)), None):
            raise HeadraceError(f'In {url}, {not_object} is not an object like {{"text": …, "label": …}}.')
        for name in dict.fromkeys(name for record in records.values() for name in record):
            columns.setdefault(name, _Column(name, url)).widen_for(records)
    if not columns:
        raise HeadraceError(f"{url} has no rows.")
    for records in chunks():
        yield pa.table({name: column.array(records) for name, column in columns.items()}), list(records)


class _Column:
    """The values of one key. They must share one type; integers and floats may mix. Records are keyed by place."""

    def __init__(self, name: str, url: str) -> None:
        self._name, self._url, self._type = name, url, pa.null()
        self._first_of_type: dict[type, str] = {}

    def widen_for(self, records: dict[str, Any]) -> None:
        values = self._values(records)
        places, types = list(records), list(map(type, values))
        for row in sorted(map(types.index, set(types) - {type(None)})):
            example = f"{str(values[row])[:40]!r} ({types[row].__name__}) on {places[row]}"
            self._first_of_type.setdefault(float if types[row] is int else types[row], example)
        if len(self._first_of_type) > 1:
            one, other, *_ = self._first_of_type.values()
            raise HeadraceError(f"In {self._url}, {self._name} is {one} but {other}. Give it one type.")
        try:
            self._type = _widened(self._type, values)
        except _UNFIT as error:
            raise self._misfit(records, error) from None

    def array(self, records: dict[str, Any]) -> pa.Array:
        try:
            return pa.array(self._values(records), self._type)
        except _UNFIT as error:
            raise self._misfit(records, error) from None

    def _values(self, records: dict[str, Any]) -> list[Any]:
        return [record.get(self._name) for record in records.values()]

    def _misfit(self, records: dict[str, Any], error: Exception) -> HeadraceError:
        kind, where = self._type, ""
        for place, value in zip(records, self._values(records), strict=True):
            try:
                pa.array([value], kind := _widened(kind, [value]))
            except _UNFIT:
                where = f" on {place}"
                break
        return HeadraceError(f"In {self._url}, {self._name}{where} does not fit a parquet column: {error}")


def _widened(kind: pa.DataType, values: list[Any]) -> pa.DataType:
    """Return the type that holds both values of `kind` and these."""
    schemas = [pa.schema({"value": own}) for own in (kind, pa.array(values).type)]
    return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
