"""Learns from one file what its footer cannot say: which rows pass, and which labels they have."""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import HeadraceError
from headrace.lake.filters import Filter, high, low
from headrace.lake.index import from_bytes, to_bytes
from headrace.lake.parquet import ParquetSource
from headrace.order.draws import derive, uniform

_VERSION = 4  # of the format of cached scans; part of their key


@dataclass(frozen=True, kw_only=True)
class Query:
    """What a scan is asked: which rows to keep, and which columns to measure and count."""

    schema: pa.Schema  # every column named below
    filter: Filter | None
    share: tuple[float, float]  # keeps the rows whose hash is in this part of [0, 1)
    share_key: str | None  # the column that is hashed, in place of the row's file and its number there
    needed: tuple[str, ...]
    label: str | None


def leaf_values(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Return the values of a column, taken out of any lists."""
    return pc.list_flatten(column, recursive=True) if pa.types.is_nested(column.type) else column


def in_share(share: Sequence[float], *identity: str | np.ndarray) -> np.ndarray:
    """Return a mask of the rows whose hash lies in this part of [0, 1).

    A row's identity is either a checksum of its key, or its file's name and its number in that file.
    """
    hashes = uniform(derive("split", *identity), 1)[:, 0]
    return (share[0] <= hashes) & (hashes < share[1])


def scan_file(
    source: ParquetSource, name: str, partition: Mapping[str, pa.Scalar], query: Query, deleted_rows: np.ndarray
) -> pa.Table:
    """Return a table with a row for each row group: its kept rows, their size, nulls and labels.

    `name` is what `Query.share` hashes for the file. `deleted_rows` ascend. The result is kept in the disk cache under
    the file's version and all that was asked.
    """
    condition = query.filter and query.filter.canonical
    fields = [(field.name, str(field.type), field.metadata) for field in query.schema]
    key = repr(("scan", _VERSION, source.identity, name, dict(partition), fields, condition))
    key += repr((query.share, query.share_key, query.needed, query.label))
    key += repr((source.column_mapping, sha256(deleted_rows.tobytes()).hexdigest()))
    if (cached := source.storage.cache.get(key)) is not None:
        return from_bytes(cached)
    result = _scan(source.open(), name, partition, query, deleted_rows)
    if source.file.version:
        source.storage.cache.put(key, to_bytes(result))
    return result


def _scan(
    source: ParquetSource, name: str, partition: Mapping[str, pa.Scalar], query: Query, deleted_rows: np.ndarray
) -> pa.Table:
    stored_rows = [source.metadata.row_group(group).num_rows for group in range(source.metadata.num_row_groups)]
    possible = np.array(stored_rows) > 0
    source.check(query.schema.names)
    if query.filter and stored_rows:
        possible &= query.filter.possible(_bounds(source, partition, query.schema, query.filter.columns))
    first_rows = np.cumsum([0, *stored_rows]).tolist()
    deleted_by_group = np.split(deleted_rows, np.searchsorted(deleted_rows, first_rows[1:]))
    if len(deleted_by_group[-1]):
        raise HeadraceError(f"The table's log deletes row {deleted_rows[-1]} of {source.url}, which has no such row.")
    summaries = []
    for group, num_rows in enumerate(stored_rows):
        summary = {"number": group, "first_row": first_rows[group], "stored_rows": num_rows, "rows": 0}
        if possible[group]:
            summary |= _scan_group(source, name, group, first_rows[group], partition, query, deleted_by_group[group])
        summaries.append(summary)
    label_type = leaf_values(query.schema.empty_table()[query.label]).type if query.label else pa.null()
    schema = dict.fromkeys(["number", "first_row", "stored_rows", "rows", "bytes"], pa.int64()) | {
        "mask": pa.large_binary(),
        "with_nulls": pa.list_(pa.string()),
        "labels": pa.large_list(label_type),
        "counts": pa.large_list(pa.int64()),
    }
    return pa.Table.from_pylist(summaries, pa.schema(schema))


def _scan_group(
    source: ParquetSource,
    file_name: str,
    group: int,
    first_row: int,
    partition: Mapping[str, pa.Scalar],
    query: Query,
    deleted_rows: np.ndarray,
) -> dict[str, Any]:
    """Summarise one row group, reading only the columns for which the footer is not enough."""
    stored_rows = source.metadata.row_group(group).num_rows
    has_nulls = {name: _has_nulls(source, group, partition, query.schema.field(name)) for name in query.needed}
    to_read = {name for name, answer in has_nulls.items() if answer is None} | {query.label, query.share_key}
    to_read |= set(query.filter.columns if query.filter else ())
    table = source.read(group, pa.schema([field for field in query.schema if field.name in to_read]), partition)

    keep = np.ones(stored_rows, bool)
    keep[deleted_rows - first_row] = False
    if query.filter:
        keep &= query.filter.rows(table if table.num_columns else pa.table({"": pa.nulls(stored_rows)}))
    if query.share_key:
        keep &= in_share(query.share, _checksums(table[query.share_key], keep, query.share_key, source.url))
    elif query.share != (0, 1):
        keep &= in_share(query.share, file_name, np.arange(first_row, first_row + stored_rows))
    rows = int(keep.sum())
    if rows < stored_rows and table.num_columns:
        table = table.filter(keep)

    summary = {
        "rows": rows,
        "bytes": source.stored_bytes(group, [name for name in query.needed if name not in partition])
        * rows
        // stored_rows,
        "mask": np.packbits(keep).tobytes() if rows < stored_rows else None,
        "with_nulls": [
            name for name, known in has_nulls.items() if (table[name].null_count if name in to_read else known)
        ],
    }
    if query.label:
        counted = pc.value_counts(leaf_values(table[query.label]))
        summary |= {"labels": counted.field("values"), "counts": counted.field("counts")}
    return summary


def _checksums(column: pa.ChunkedArray, keep: np.ndarray, name: str, url: str) -> np.ndarray:
    """Return a checksum of each value as text, which stays the same if a rewrite changes the column's type."""
    if pa.types.is_nested(column.type):
        raise HeadraceError(f"data.val_key={name} holds lists or structs. Name a column of single values.")
    if column.filter(keep).null_count:
        raise HeadraceError(
            f'data.val_key={name} is null in rows of {url}. Name another, or set data.filter="{name} IS NOT NULL".'
        )
    if pa.types.is_timestamp(column.type):
        column = column.cast(pa.timestamp("us"), safe=False)
    texts = column if column.type == pa.large_binary() else column.cast(pa.large_string()).cast(pa.large_binary())
    encoded = texts.fill_null(b"").combine_chunks().dictionary_encode()
    return np.fromiter(map(zlib.crc32, encoded.dictionary.to_pylist()), np.uint64)[encoded.indices.to_numpy()]


def _has_nulls(source: ParquetSource, group: int, partition: Mapping[str, pa.Scalar], field: pa.Field) -> bool | None:
    """Return whether a column may hold nulls in a row group, or None if only reading it can tell.

    The answer matters only for the types whose NumPy form has no null. Any other stored column gets True.
    """
    if field.name in partition:
        return not partition[field.name].is_valid
    chunks = source.chunks(group, [field.name])
    is_integer_or_bool = pa.types.is_integer(field.type) or pa.types.is_boolean(field.type)
    has_fixed_shape = pa.types.is_fixed_size_list(field.type) or field.metadata  # metadata holds a tensor's shape
    if not chunks or not (is_integer_or_bool or has_fixed_shape):
        return True
    statistics = chunks[0].statistics
    return statistics.null_count > 0 if statistics and statistics.has_null_count else None


def _bounds(source: ParquetSource, partition: Mapping[str, pa.Scalar], schema: pa.Schema, names: list[str]) -> pa.Table:
    """Return what the path and the statistics say of each row group, in the form that `Filter.possible` takes."""
    groups = range(source.metadata.num_row_groups)
    columns = {"": pa.nulls(len(groups))}
    for name in names:
        kind = schema.field(name).type
        if name in partition:
            columns[name] = pa.repeat(partition[name], len(groups))
        elif source.leaves(name) and (pa.types.is_primitive(kind) or pa.types.is_large_string(kind)):
            try:
                pairs = [_min_max(source.statistics(group, name)) for group in groups]
                lows, highs = (pa.array(values, kind) for values in zip(*pairs, strict=True))
            except (pa.ArrowException, ValueError, OverflowError):  # such as text cut inside a character
                continue
            columns |= {low(name): lows, high(name): highs}
    return pa.table(columns)


def _min_max(statistics: Any) -> tuple[Any, Any]:
    """Return a column chunk's minimum and maximum, or two Nones if they are unknown or NaN."""
    pair = (statistics.min, statistics.max) if statistics and statistics.has_min_max else (None, None)
    return (None, None) if any(isinstance(value, float) and math.isnan(value) for value in pair) else pair
