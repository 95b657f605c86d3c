"""Reads Hive partition keys from paths."""

import logging
from collections.abc import Sequence
from itertools import takewhile
from urllib.parse import quote, unquote

import pyarrow as pa

log = logging.getLogger("headrace")

_NULL = "__HIVE_DEFAULT_PARTITION__"
_OTHER_NULLS = {"NULL", "null", "None", "nan", "NaN", "<NA>", ""}  # of DuckDB, Ray and pandas


def is_partition(folder: str) -> bool:
    return folder.find("=") > 0


def is_hidden_folder(folder: str) -> bool:
    return folder.startswith(".") or (folder.startswith("_") and not is_partition(folder))


def partition_folder(key: str, value: object) -> str:
    """Return the `key=value` folder name for a value, escaped, with Hive's marker for null."""
    return f"{quote(key, safe='')}={_NULL if value is None else quote(str(value), safe='')}"


def enclosing_partitions(root: str) -> list[str]:
    """Return the `key=value` folders that a path ends in, outermost first."""
    return list(takewhile(is_partition, reversed(root.split("/"))))[::-1]


def partition_columns(root: str, paths: Sequence[str]) -> dict[str, pa.Array]:
    """Return each partition key's value for each file. A file outside a key's folders has null."""
    enclosing = enclosing_partitions(root)
    by_file = [_partition_values([*enclosing, *path.split("/")[:-1]]) for path in paths]
    keys = dict.fromkeys(key for values in by_file for key in values)
    return {key: _with_nulls(key, [values.get(key) for values in by_file]) for key in keys}


def _with_nulls(key: str, texts: list[str | None]) -> pa.Array:
    """Type a key's values. Hive's marker is null, and so are those of other writers if the rest are integers."""
    texts = [None if text == _NULL else text for text in texts]
    without_markers = typed([None if text in _OTHER_NULLS else text for text in texts])
    if without_markers.type == pa.int64() and without_markers.null_count < len(texts):
        return without_markers
    if "NULL" in texts:
        log.warning(f"The folder {key}=NULL is read as that text. If it stands for null, name it {key}={_NULL}.")
    return typed(texts)


def _partition_values(folders: list[str]) -> dict[str, str]:
    pairs = [folder.partition("=") for folder in folders if is_partition(folder)]
    return {unquote(key): unquote(value) for key, _, value in pairs}


def typed(texts: list[str | None]) -> pa.Array:
    """Return the texts as integers if every one survives the round trip, else as text, so 007 and 7 stay distinct."""
    values = pa.array(texts, pa.large_string())
    try:
        numbers = values.cast(pa.int64())
    except pa.ArrowInvalid:
        return values
    return numbers if numbers.cast(values.type).equals(values) else values
