"""Reads Hive partition keys from paths."""

from collections.abc import Sequence
from itertools import takewhile
from urllib.parse import quote, unquote

import pyarrow as pa

_NULL = "__HIVE_DEFAULT_PARTITION__"
_DUCKDB_NULL = "NULL"
_OTHER_NULLS = {_DUCKDB_NULL, "null", "None", "nan", "NaN", "<NA>", ""}  # of Ray and pandas too


def is_partition(folder: str) -> bool:
    return folder.find("=") > 0


def is_hidden_folder(folder: str) -> bool:
    return folder.startswith(".") or (folder.startswith("_") and not is_partition(folder))


def partition_folder(key: str, value: object) -> str:
    """Return the `key=value` folder name for a value, escaped, with Hive's marker for null."""
    text = _NULL if value is None else quote(str(value), safe="")
    return f"{quote(key, safe='')}={'%4EULL' if text == _DUCKDB_NULL else text}"


def partition_columns(root: str, paths: Sequence[str]) -> dict[str, pa.Array]:
    """Return each partition key's value for each file. A file outside a key's folders has null."""
    enclosing = list(takewhile(is_partition, reversed(root.split("/"))))[::-1]  # the folders that the root ends in
    by_file = []
    for path in paths:
        pairs = [folder.split("=", 1) for folder in [*enclosing, *path.split("/")[:-1]] if is_partition(folder)]
        by_file.append({unquote(key): value for key, value in pairs})
    keys = dict.fromkeys(key for values in by_file for key in values)
    return {key: _with_nulls([values.get(key) for values in by_file]) for key in keys}


def _with_nulls(escaped: list[str | None]) -> pa.Array:
    """Type a key's values. The markers of Hive and DuckDB are null, and so are others if the rest are integers."""
    marker = _NULL if _NULL in escaped else _DUCKDB_NULL  # a writer with Hive's marker means NULL as text
    texts = [None if text is None or text == marker else unquote(text) for text in escaped]
    without_markers = typed([None if text in _OTHER_NULLS else text for text in texts])
    if without_markers.type == pa.int64() and without_markers.null_count < len(texts):
        return without_markers
    return typed(texts)


def typed(texts: list[str | None]) -> pa.Array:
    """Return the texts as integers if every one survives the round trip, else as text, so 007 and 7 stay distinct."""
    values = pa.array(texts, pa.large_string())
    try:
        numbers = values.cast(pa.int64())
    except pa.ArrowInvalid:
        return values
    return numbers if numbers.cast(values.type).equals(values) else values
