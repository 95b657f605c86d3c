"""Learns from one file what its footer cannot say: which rows pass, and which labels they have."""

import math
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import HeadraceError
from headrace.lake.filters import HIGH, LOW
from headrace.lake.index import from_bytes, to_bytes
from headrace.lake.marks import MARKS
from headrace.lake.parquet import ParquetFile
from headrace.lake.selection import Selection
from headrace.order.draws import derive, uniform

_VERSION = 4  # of the format of cached scans; part of their key


def in_share(share: Sequence[float], *identity: str | np.ndarray) -> np.ndarray:
    """Return a mask of the rows whose hash lies in this part of [0, 1).

    A row's identity is either a checksum of its key, or its file's name and its number in that file.
    """
    hashes = uniform(derive("split", *identity), 1)[:, 0]
    return (share[0] <= hashes) & (hashes < share[1])


@dataclass(frozen=True)
class FileScan:
    """The scan of one file for a selection whose patterns have been expanded."""

    file: ParquetFile
    selection: Selection
    schema: pa.Schema  # every column that the selection names
    name: str  # what `in_share` hashes for the file
    constants: Mapping[str, pa.Scalar]  # see `Index.constants`
    left_out: np.ndarray  # the ascending numbers of rows that are not kept in any case

    def result(self) -> pa.Table:
        """Return a table with a row for each row group: its kept rows, their size, nulls and labels.

        It is kept in the disk cache under the file's version and all that was asked.
        """
        file, asked = self.file, self.selection
        fields = [(field.name, str(field.type), field.metadata) for field in self.schema]
        key = repr(("scan", _VERSION, file.identity, file.column_mapping, self.name, dict(self.constants), fields))
        key += repr((asked.filter and asked.filter.canonical, asked.share, asked.share_key, asked.needed, asked.label))
        key += sha256(self.left_out.tobytes()).hexdigest()
        if (cached := file.storage.cache.get(key)) is not None:
            return from_bytes(cached)
        result = self._scan()
        if file.version:
            file.storage.cache.put(key, to_bytes(result))
        return result

    def _scan(self) -> pa.Table:
        file, condition, label = self.file.open(), self.selection.filter, self.selection.label
        stored_rows = file.group_rows
        possible, first_rows = np.array(stored_rows) > 0, np.cumsum([0, *stored_rows]).tolist()
        file.check(self.schema.names)
        if condition and stored_rows:
            possible &= condition.may_pass(self._bounds(condition.columns))
        if (last := self.left_out.max(initial=-1)) >= first_rows[-1]:
            raise HeadraceError(f"The table's log deletes row {last} of {file.url}, which has no such row.")
        summaries = [
            {"number": group, "first_row": first_rows[group], "stored_rows": rows, "rows": 0}
            | (self._scan_group(group, first_rows[group], rows) if possible[group] else {})
            for group, rows in enumerate(stored_rows)
        ]
        schema = dict.fromkeys(["number", "first_row", "stored_rows", "rows", "bytes"], pa.int64()) | {
            "mask": pa.large_binary(),
            "with_nulls": pa.list_(pa.string()),
            "labels": pa.large_list(_leaf_values(self.schema.empty_table()[label]).type if label else pa.null()),
            "counts": pa.large_list(pa.int64()),
        }
        return pa.Table.from_pylist(summaries, pa.schema(schema))

    def _scan_group(self, group: int, first_row: int, stored_rows: int) -> dict[str, Any]:
        """Summarise one row group, reading only the columns for which the footer is not enough."""
        asked = self.selection
        has_nulls = {name: self._has_nulls(group, self.schema.field(name)) for name in asked.needed}
        to_read = {name for name, answer in has_nulls.items() if answer is None} | {asked.label, asked.share_key}
        to_read.update(asked.filter.columns if asked.filter else ())
        table = self.file.read(group, pa.schema([f for f in self.schema if f.name in to_read]), self.constants)

        keep = np.ones(stored_rows, bool)
        start, end = self.left_out.searchsorted([first_row, first_row + stored_rows])
        keep[self.left_out[start:end] - first_row] = False
        if asked.filter:
            keep &= asked.filter.may_pass(table if table.num_columns else pa.table({"": pa.nulls(stored_rows)}))
        if asked.share_key:
            keep &= in_share(asked.share, _checksums(table[asked.share_key], keep, asked.share_key, self.file.url))
        elif asked.share != (0, 1):
            keep &= in_share(asked.share, self.name, np.arange(first_row, first_row + stored_rows))
        rows = int(keep.sum())
        if rows < stored_rows and table.num_columns:
            table = table.filter(keep)

        stored_bytes = self.file.stored_bytes(group, [name for name in asked.needed if name not in self.constants])
        with_nulls = [name for name in has_nulls if (table[name].null_count if name in to_read else has_nulls[name])]
        summary = {"rows": rows, "bytes": stored_bytes * rows // stored_rows, "with_nulls": with_nulls}
        if rows < stored_rows:
            summary["mask"] = np.packbits(keep).tobytes()
        if asked.label:
            summary["labels"], summary["counts"] = pc.value_counts(_leaf_values(table[asked.label])).flatten()
        return summary

    def _has_nulls(self, group: int, field: pa.Field) -> bool | None:
        """Return whether a column may hold nulls in a row group, or None if only reading it can tell.

        The answer matters only for the types whose NumPy form has no null. Any other stored column gets True.
        """
        if field.name in self.constants:
            return not self.constants[field.name].is_valid
        chunks = self.file.chunks(group, [field.name])
        is_integer_or_bool = pa.types.is_integer(field.type) or pa.types.is_boolean(field.type)
        declared = (field.metadata or {}).keys() - {MARKS}  # such as a tensor's shape
        has_fixed_shape = pa.types.is_fixed_size_list(field.type) or declared
        if not chunks or not (is_integer_or_bool or has_fixed_shape):
            return True
        statistics = chunks[0].statistics
        return statistics.null_count > 0 if statistics and statistics.has_null_count else None

    def _bounds(self, names: list[str]) -> pa.Table:
        """Return what the path and the statistics say of each row group, in the form that `Filter.may_pass` takes."""
        groups = range(self.file.metadata.num_row_groups)
        columns = {"": pa.nulls(len(groups))}
        for name in names:
            kind = self.schema.field(name).type
            if name in self.constants:
                columns[name] = pa.repeat(self.constants[name], len(groups))
            elif self.file.leaves(name) and (pa.types.is_primitive(kind) or pa.types.is_large_string(kind)):
                with suppress(pa.ArrowException, ValueError, OverflowError):  # such as text cut inside a character
                    pairs = [_min_max(self.file.statistics(group, name)) for group in groups]
                    columns[LOW + name], columns[HIGH + name] = (pa.array(b, kind) for b in zip(*pairs, strict=True))
        return pa.table(columns)


def _leaf_values(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the values of a column, taken out of any lists."""
    return pc.list_flatten(column, recursive=True) if pa.types.is_nested(column.type) else column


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


def _min_max(statistics: Any) -> tuple[Any, Any]:
    """Return a column chunk's minimum and maximum, or two Nones if they are unknown or NaN."""
    pair = (statistics.min, statistics.max) if statistics and statistics.has_min_max else (None, None)
    return (None, None) if any(isinstance(value, float) and math.isnan(value) for value in pair) else pair
