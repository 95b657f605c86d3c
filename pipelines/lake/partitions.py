"""Reads Hive partition keys from paths."""

from collections.abc import Sequence
from itertools import takewhile
from urllib.parse import quote, unquote

import pyarrow as pa

_NULL = "__HIVE_DEFAULT_PARTITION__"


def is_partition(folder: str) -> bool:
    return folder.find("=") > 0


def partition_folder(key: str, value: object) -> str:
    return f"{quote(key, safe='')}={_NULL if value is None else quote(str(value), safe='')}"


def enclosing_partitions(root: str) -> list[str]:
    """The `key=value` folders that a path ends in, outermost first."""
    return list(takewhile(is_partition, reversed(root.split("/"))))[::-1]


def partition_columns(root: str, paths: Sequence[str]) -> dict[str, pa.Array]:
    """Each key's value for each file. A file outside a key's folders has null."""
    above = enclosing_partitions(root)
    folders = [[f.partition("=") for f in [*above, *path.split("/")[:-1]] if is_partition(f)] for path in paths]
    by_file = [{unquote(key): unquote(value) for key, _, value in found} for found in folders]
    keys = dict.fromkeys(key for values in by_file for key in values)
    return {key: typed([None if (text := values.get(key)) == _NULL else text for values in by_file]) for key in keys}


def typed(texts: list[str | None]) -> pa.Array:
    """Integers only if every value survives the round trip, so that 007 and 7 stay distinct."""
    values = pa.array(texts, pa.large_string())
    try:
        numbers = values.cast(pa.int64())
    except pa.ArrowInvalid:
        return values
    return numbers if numbers.cast(values.type).equals(values) else values
