"""Reads JSON Lines, or a JSON array of objects."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from headrace.convert.chats import ChatColumn
from headrace.convert.lines import Lines, in_chunks, parse_json
from headrace.errors import HeadraceError

UNFIT = (pa.ArrowException, OverflowError, UnicodeError)


def read_records(lines: Lines) -> Iterator[tuple[pa.Table, list[str]]]:
    """Yield the rows in chunks, with where in the file each is ("line 3" or "item 3"). A key that a row lacks is null.

    The file is read twice, since its last line may add a column or widen a type. An array is held in memory whole.
    A column of chats that structs would change is stored as JSON.
    """
    url, is_array = lines.url, next(filter(None, map(str.lstrip, lines)), "").startswith("[")
    items = parse_json(lines.read(), url) if is_array else []
    kinds: dict[str, pa.DataType] = defaultdict(pa.null)
    examples: dict[str, dict[type, str]] = defaultdict(dict)
    chats: dict[str, ChatColumn] = defaultdict(ChatColumn)

    def chunks() -> Iterator[tuple[list[str], list[Any]]]:
        if is_array:
            yield [f"item {number + 1}" for number in range(len(items))], items
            return
        for numbers, texts in in_chunks((n, line, len(line)) for n, line in enumerate(lines, 1) if line.strip()):
            records = [parse_json(text.strip(), url, first_line=n) for n, text in zip(numbers, texts, strict=True)]
            yield [f"line {number}" for number in numbers], records

    def column(name: str, places: list[str], values: list[Any]) -> pa.Array:
        try:
            return chats[name].as_json(values) if chats[name].needs_json else widened(kinds[name], values)
        except UNFIT as error:
            where = _first_misfit(kinds[name], places, values)
            raise HeadraceError(f"In {url}, {name}{where} does not fit a parquet column: {error}") from None

    for places, records in chunks():
        for place, record in zip(places, records, strict=True):
            if not isinstance(record, dict):
                raise HeadraceError(f'In {url}, {place} is not an object like {{"text": …, "label": …}}.')
        for name in dict.fromkeys(name for record in records for name in record):
            values = [record.get(name) for record in records]
            chats[name].look_at(name, values)
            _refuse_mixed_types(f"In {url}, {name}", places, values, examples[name])
            kinds[name] = column(name, places, values).type
    if not kinds:
        raise HeadraceError(f"{url} has no rows.")
    for places, records in chunks():
        yield pa.table({name: column(name, places, [record.get(name) for record in records]) for name in kinds}), places


def _refuse_mixed_types(subject: str, places: list[str], values: list[Any], examples: dict[type, str]) -> None:
    """Add the first value of each type to a column's `examples`, and raise at two. Integers and floats may mix."""
    types = list(map(type, values))
    for row in sorted(map(types.index, set(types) - {type(None)})):
        example = f"{str(values[row])[:40]!r} ({types[row].__name__}) on {places[row]}"
        examples.setdefault(float if types[row] is int else types[row], example)
        if len(examples) > 1:
            raise HeadraceError(f"{subject} is {' but '.join(examples.values())}. Give it one type.")


def widened(kind: pa.DataType, values: list[Any]) -> pa.Array:
    """Return the values in the narrowest type that also holds those of `kind`."""
    array = pa.array(values)
    schemas = [pa.schema({"value": own}) for own in (kind, array.type)]
    wide = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    return array if array.type == wide else pa.array(values, wide)


def _first_misfit(kind: pa.DataType, places: list[str], values: list[Any]) -> str:
    for place, value in zip(places, values, strict=True):
        try:
            kind = widened(kind, [value]).type
        except UNFIT:
            return f" on {place}"
    return ""
