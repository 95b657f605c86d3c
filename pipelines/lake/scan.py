"""Learns from one file what its footer cannot say: which rows pass, and which labels they have."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipelines.core.draws import derive, uniform
from pipelines.lake.filters import Filter, high, low
from pipelines.lake.index import from_bytes, to_bytes
from pipelines.lake.parquet import ParquetSource
from pipelines.lake.storage import shown
from pipelines.lake.weights import stored_weights

_VERSION = 1  # of what is cached


@dataclass(frozen=True, kw_only=True)
class Query:
    schema: pa.Schema  # every column named below
    filter: Filter | None
    share: tuple[float, float]  # keeps the rows whose hash is in this part of [0, 1)
    needed: tuple[str, ...]
    label: str | None
    weight: str | None
    balance: bool


def leaf_values(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """The values of a column, taken out of any lists."""
    return pc.list_flatten(column, recursive=True) if pa.types.is_nested(column.type) else column


def scan_file(source: ParquetSource, partition: Mapping[str, pa.Scalar], query: Query) -> pa.Table:
    """A row for each row group of the file. The result is cached under the file's version."""
    condition = query.filter and query.filter.canonical
    fields = [(field.name, str(field.type)) for field in query.schema]
    key = repr(("scan", _VERSION, source.identity, source.file.path, dict(partition), fields, condition))
    key += repr((query.share, query.needed, query.label, query.weight, query.balance))
    if (cached := source.storage.cache.get(key)) is not None:
        return from_bytes(cached)
    result = _scan(source, partition, query)
    if source.file.version:
        source.storage.cache.put(key, to_bytes(result))
    return result


def _scan(source: ParquetSource, partition: Mapping[str, pa.Scalar], query: Query) -> pa.Table:
    stored = [source.metadata.row_group(group).num_rows for group in range(source.metadata.num_row_groups)]
    possible = np.array(stored) > 0
    if query.filter and stored:
        possible &= query.filter.possible(_bounds(source, partition, query.schema, query.filter.columns))
    first_rows = np.cumsum([0, *stored]).tolist()
    groups = [
        {"number": group, "first_row": first_rows[group], "stored_rows": stored[group], "rows": 0}
        | (_scan_group(source, group, first_rows[group], partition, query) if possible[group] else {})
        for group in range(len(stored))
    ]
    labels = leaf_values(query.schema.empty_table()[query.label]).type if query.label else pa.null()
    schema = dict.fromkeys(["number", "first_row", "stored_rows", "rows", "bytes"], pa.int64()) | {
        "mask": pa.large_binary(),
        "with_nulls": pa.list_(pa.string()),
        "labels": pa.large_list(labels),
        "counts": pa.large_list(pa.int64()),
        "row_labels": pa.large_list(pa.int32()),  # places in `labels`, to balance by
        "weights": pa.large_list(pa.float64()),
    }
    return pa.Table.from_pylist(groups, pa.schema(schema))


def _scan_group(
    source: ParquetSource, group: int, first_row: int, partition: Mapping[str, pa.Scalar], query: Query
) -> dict[str, Any]:
    count = source.metadata.row_group(group).num_rows
    has_nulls = {name: _has_nulls(source, group, partition, query.schema.field(name)) for name in query.needed}
    names = {name for name, answer in has_nulls.items() if answer is None} | {query.label, query.weight}
    names |= set(query.filter.columns if query.filter else ())
    table = source.read(group, pa.schema([field for field in query.schema if field.name in names]), partition)

    keep = np.ones(count, bool)
    if query.filter:
        keep &= query.filter.rows(table if table.num_columns else pa.table({"": pa.nulls(count)}))
    if query.share != (0, 1):
        hashes = uniform(derive("split", source.file.path, np.arange(first_row, first_row + count)), 1)[:, 0]
        keep &= (query.share[0] <= hashes) & (hashes < query.share[1])
    rows = int(keep.sum())
    if rows < count and table.num_columns:
        table = table.filter(keep)

    chunks = source.chunks(group, [name for name in query.needed if name not in partition])
    facts = {
        "rows": rows,
        "bytes": sum(chunk.total_uncompressed_size for chunk in chunks) * rows // count,
        "mask": np.packbits(keep).tobytes() if rows < count else None,
        "with_nulls": [
            name for name, known in has_nulls.items() if (table[name].null_count if name in names else known)
        ],
    }
    if query.label:
        counted = pc.value_counts(leaf_values(table[query.label]))
        facts |= {"labels": counted.field("values"), "counts": counted.field("counts")}
        if query.balance:
            facts["row_labels"] = pc.index_in(table[query.label], facts["labels"]).to_numpy()
    if query.weight:
        facts["weights"] = stored_weights(table[query.weight], query.weight, shown(source.url))
    return facts


def _has_nulls(source: ParquetSource, group: int, partition: Mapping[str, pa.Scalar], field: pa.Field) -> bool | None:
    """None if only reading can tell. It matters for the types whose NumPy form has no null."""
    if field.name in partition:
        return not partition[field.name].is_valid
    chunks = source.chunks(group, [field.name])
    exact = pa.types.is_integer(field.type) or pa.types.is_boolean(field.type)
    if not chunks or not (exact or pa.types.is_fixed_size_list(field.type) or field.metadata):
        return True
    statistics = chunks[0].statistics
    return statistics.null_count > 0 if statistics and statistics.has_null_count else None


def _bounds(source: ParquetSource, partition: Mapping[str, pa.Scalar], schema: pa.Schema, names: list[str]) -> pa.Table:
    """What the path and the statistics say of each row group, in the form `Filter.possible` takes."""
    groups = range(source.metadata.num_row_groups)
    columns = {"": pa.nulls(len(groups))}
    for name in names:
        kind = schema.field(name).type
        if name in partition:
            columns[name] = pa.repeat(partition[name], len(groups))
        elif source.leaves(name) and (pa.types.is_primitive(kind) or pa.types.is_large_string(kind)):
            try:
                pairs = [_min_max(source.chunks(group, [name])[0].statistics) for group in groups]
                lows, highs = (pa.array(values, kind) for values in zip(*pairs, strict=True))
            except (pa.ArrowException, ValueError, OverflowError):  # such as text cut inside a character
                continue
            columns |= {low(name): lows, high(name): highs}
    return pa.table(columns)


def _min_max(statistics: Any) -> tuple[Any, Any]:
    pair = (statistics.min, statistics.max) if statistics and statistics.has_min_max else (None, None)
    return (None, None) if any(isinstance(value, float) and math.isnan(value) for value in pair) else pair
