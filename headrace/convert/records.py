"""Reads JSON Lines, or a JSON array of objects."""

import io
from typing import Any

import pyarrow as pa

from headrace.convert.source import parse_json
from headrace.errors import HeadraceError


def read_records(text: str, url: str) -> tuple[pa.Table, list[str]]:
    """Return the table, and where in the file each row is ("line 3" or "item 3"). A key that a row lacks is null."""
    if text.lstrip().startswith("["):
        records = {f"item {number}": record for number, record in enumerate(parse_json(text, url), 1)}
    else:
        lines = enumerate(io.StringIO(text, newline=None), 1)
        records = {f"line {n}": parse_json(line.strip(), url, first_line=n) for n, line in lines if line.strip()}
    if not_object := next((location for location, record in records.items() if not isinstance(record, dict)), None):
        raise HeadraceError(f'In {url}, {not_object} is not an object like {{"text": …, "label": …}}.')
    names = dict.fromkeys(name for record in records.values() for name in record)
    if not names:
        raise HeadraceError(f"{url} has no rows.")
    columns = {
        name: _column(name, {location: record.get(name) for location, record in records.items()}, url) for name in names
    }
    return pa.table(columns), list(records)


def _column(name: str, values: dict[str, Any], url: str) -> pa.Array:
    """Build a column from its values, keyed by location. They must share one type; integers and floats may mix."""
    first_of_type: dict[type, str] = {}
    for location, value in values.items():
        if value is not None:
            first_of_type.setdefault(float if type(value) is int else type(value), location)
    if len(first_of_type) > 1:
        one, other = (
            f"{str(values[location])[:40]!r} ({type(values[location]).__name__}) on {location}"
            for location in [*first_of_type.values()][:2]
        )
        raise HeadraceError(f"In {url}, {name} is {one} but {other}. Give it one type.")
    try:
        return pa.array(list(values.values()))
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        location = next((f" on {location}" for location, value in values.items() if not _fits_arrow(value)), "")
        raise HeadraceError(f"In {url}, {name}{location} does not fit a parquet column: {error}") from None


def _fits_arrow(value: Any) -> bool:
    try:
        pa.array([value])
    except (pa.ArrowException, OverflowError, UnicodeError):
        return False
    return True
