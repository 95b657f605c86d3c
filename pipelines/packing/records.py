"""Reads JSON Lines, or a JSON array of objects."""

import io
from typing import Any

import pyarrow as pa

from pipelines.core.errors import HeadraceError
from pipelines.packing.source import parse_json


def read_records(text: str, url: str) -> tuple[pa.Table, list[str]]:
    """The table, and where in the file each row is. A key that a row lacks is null."""
    if text.lstrip().startswith("["):
        records = {f"item {number}": record for number, record in enumerate(parse_json(text, url), 1)}
    else:
        lines = enumerate(io.StringIO(text, newline=None), 1)
        records = {f"line {n}": parse_json(line.strip(), url, first_line=n) for n, line in lines if line.strip()}
    if odd := next((place for place, record in records.items() if not isinstance(record, dict)), None):
        raise HeadraceError(f'In {url}, {odd} is not an object like {{"text": …, "label": …}}.')
    names = dict.fromkeys(name for record in records.values() for name in record)
    if not names:
        raise HeadraceError(f"{url} has no rows.")
    columns = {
        name: _column(name, {place: record.get(name) for place, record in records.items()}, url) for name in names
    }
    return pa.table(columns), list(records)


def _column(name: str, values: dict[str, Any], url: str) -> pa.Array:
    kinds: dict[type, str] = {}
    for place, value in values.items():
        if value is not None:
            kinds.setdefault(float if type(value) is int else type(value), place)
    if len(kinds) > 1:
        one, other = (
            f"{str(values[place])[:40]!r} ({type(values[place]).__name__}) on {place}"
            for place in [*kinds.values()][:2]
        )
        raise HeadraceError(f"In {url}, {name} is {one} but {other}. Give it one type.")
    try:
        return pa.array(list(values.values()))
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        place = next((f" on {place}" for place, value in values.items() if not _fits(value)), "")
        raise HeadraceError(f"In {url}, {name}{place} does not fit a parquet column: {error}") from None


def _fits(value: Any) -> bool:
    try:
        pa.array([value])
    except (pa.ArrowException, OverflowError, UnicodeError):
        return False
    return True
