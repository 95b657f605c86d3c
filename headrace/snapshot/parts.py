"""Writes the files of a snapshot, its *parts*. Each is a pure function of its number, so any may be redone.

Spreading takes two passes. First each converted part is staged, with a row group for every final part that its rows are
bound for. Then each final part collects its row groups from all the staged ones.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.batching.bad_rows import BadRowLog, BadRowRecord
from headrace.batching.crash_isolation import check_static_transforms
from headrace.lake.index import Index
from headrace.lake.listing import DataFile
from headrace.lake.parquet import ParquetFile
from headrace.lake.source import Source
from headrace.lake.storage import Storage
from headrace.lake.writing import slices, to_parquet
from headrace.order import windows
from headrace.order.draws import derive
from headrace.samples.base import RowFailure, Samples
from headrace.samples.rows import Rows

STAGING = "_staging"
SOURCE_ROW = "_source_row_id"  # the column with each row's id in the source table
_PART_BYTES, _GROUP_BYTES = 256 * 2**20, 8 * 2**20
_FEWEST_PARTS = 16  # so that a small table keeps a pool busy too, and an interruption loses little
_SLICE_ROWS = 256


def part_name(number: int) -> str:
    return f"part-{number:05d}.parquet"


def _spread_keys(row_ids: np.ndarray) -> np.ndarray:
    return derive("spread", row_ids)  # no seed, so that runs with different seeds share the snapshot


@dataclass(frozen=True)
class Parts:
    """The parts of one split's snapshot. `convert` and `collect` each write one, and run as table jobs."""

    index: Index
    storage: Storage
    samples: Samples
    split: str  # "training" or "validation"
    folder: str
    spread: bool  # whether rows are scattered over all parts, rather than kept in the source's order
    max_bad_rows: int

    @cached_property
    def groups(self) -> list[np.ndarray]:
        """The source's row groups for each part: consecutive runs of about equal size."""
        index, row_bytes = self.index, self.samples.static_bytes()
        sizes = index.column("rows") * row_bytes if row_bytes else np.maximum(index.column("bytes"), 1)
        part_of = windows.cut(sizes, max(_FEWEST_PARTS, int(sizes.sum() // _PART_BYTES) + 1))
        return np.split(np.arange(len(sizes)), np.flatnonzero(np.diff(part_of)) + 1)

    def destinations(self, row_ids: np.ndarray) -> np.ndarray:
        """The part to which spreading sends each of these rows."""
        return (_spread_keys(row_ids) % np.uint64(len(self.groups))).astype(np.int64)

    def _row_ids(self, groups: np.ndarray) -> np.ndarray:
        """The row ids in some consecutive row groups of the source."""
        rows = self.index.column("rows")
        return rows[: groups[0]].sum() + np.arange(rows[groups].sum())

    def convert(self, number: int, isolate_crashes: bool) -> list[BadRowRecord]:
        """Applies the static transforms to one part's rows, writes or stages it, and returns its bad rows."""
        reader, bad_rows = Source(self.index, self.storage), BadRowLog(self.max_bad_rows)
        tables = [self._convert_group(reader, own, bad_rows, isolate_crashes) for own in self.groups[number].tolist()]
        if self.spread:
            table = pa.concat_tables(tables)
            bound_for = self.destinations(table[SOURCE_ROW].to_numpy())
            groups = [table.filter(bound_for == destination) for destination in np.unique(bound_for)]
        else:
            groups = [group for own in tables for group in slices(own, group_bytes=_GROUP_BYTES, most_rows=len(own))]
        folder = f"{self.folder}/{STAGING}" if self.spread else self.folder
        self.storage.write(f"{folder}/{part_name(number)}", to_parquet(tables[0].schema, groups))
        return list(bad_rows.bad_rows.values())

    def _convert_group(self, reader: Source, group: int, bad_row_log: BadRowLog, isolate_crashes: bool) -> pa.Table:
        source, row_ids, pieces = reader.read_stored(group), self._row_ids(np.array([group])), []
        for start in range(0, len(row_ids), _SLICE_ROWS):
            rows, ids = source.slice(start, _SLICE_ROWS), row_ids[start : start + _SLICE_ROWS]
            try:
                if self.index.is_prepared:
                    rows = self.index.prepare.table(self.index, Rows.of(rows))
                if isolate_crashes:
                    check_static_transforms(self.samples, Rows.of(rows))
                changed, bad = self.samples.static(Rows.of(rows))
            except RowFailure as error:
                raise error.located(self.index, ids) from None
            for place, reason in (bad | Rows.of(rows).bad()).items():
                bad_row_log.add([BadRowRecord(self.split, int(ids[place]), *self.index.locate(ids[place]), reason)])
            columns: dict[str, Any] = {name: changed.get(name, rows[name]) for name in rows.column_names}
            columns[SOURCE_ROW] = pa.array(ids)
            metadata = {field.name: field.metadata for field in self.index.schema if field.name not in changed}
            fields = [pa.field(name, values.type, metadata=metadata.get(name)) for name, values in columns.items()]
            pieces.append(pa.table(list(columns.values()), schema=pa.schema(fields)))
        return pa.concat_tables(pieces)

    def collect(self, number: int) -> None:
        """Writes one part of a spread snapshot from the staged parts, with its rows in a fixed pseudo-random order."""
        staged, pieces = self.storage.walk(f"{self.folder}/{STAGING}"), []
        for part, groups in enumerate(self.groups):
            name = part_name(part)
            source = ParquetFile(self.storage, f"{self.folder}/{STAGING}", DataFile(name, *staged[name])).open()
            # A staged part has one row group for each of its destinations, in ascending order.
            destinations = np.unique(self.destinations(self._row_ids(groups))).tolist()
            if number in destinations:
                pieces.append(source.read(destinations.index(number), source.schema, {}))
        table = pa.concat_tables(pieces) if pieces else source.schema.empty_table()
        table = table.take(np.argsort(_spread_keys(table[SOURCE_ROW].to_numpy())))
        most_rows = int(np.ceil(self.index.column("rows").mean()))
        content = to_parquet(source.schema, slices(table, group_bytes=_GROUP_BYTES, most_rows=most_rows))
        self.storage.write(f"{self.folder}/{part_name(number)}", content)
