"""Finds out whether a Delta or an Iceberg table still has the rows of an earlier index.

A log says which files and positions are gone, but not which of their rows live on in new files. After a compaction
all of them do. After any other change, only the rows themselves can tell.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing

import numpy as np
import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.lake.index import Index
from headrace.lake.listing import Listing
from headrace.lake.parquet import ParquetFile
from headrace.lake.source import Source
from headrace.lake.storage import Storage

_MOST_COMPARED_ROWS, _MOST_COMPARED_BYTES = 5_000_000, 4 * 2**30  # beyond these, a resume would wait for minutes
_ROWS_AT_ONCE = 256


class _TooMuchToCompare(Exception):
    pass


def lost_rows(storage: Storage, index: Index, listing: Listing, *, may_read_rows: bool) -> str | None:
    """Say what the table has done to an index's rows, as the rest of a sentence. None if it has them all."""
    if not (gone := _gone_from_their_files(index, listing)):
        return None
    is_only_compacted = listing.is_only_compacted_since
    if is_only_compacted and index.table_version is not None and is_only_compacted(index.table_version):
        return None
    count = sum(map(np.count_nonzero, gone.values()))
    known = {file.path for file in index.files} | set(index.other_files)
    if not (new_files := [number for number, file in enumerate(listing.files) if file.path not in known]):
        return f"has since deleted {count:,} rows that this run reads"
    if may_read_rows:
        try:
            missing = _count_missing(storage, index, gone, listing, new_files)
            return f"has since deleted or changed {missing:,} rows that this run reads" if missing else None
        except (_TooMuchToCompare, HeadraceError, ValueError, OverflowError):  # such as a column of another type
            pass
    return f"has since deleted, changed or moved {count:,} rows that this run reads"


def _gone_from_their_files(index: Index, listing: Listing) -> dict[int, np.ndarray]:
    """Return, by row group, which of its kept rows the table no longer reads from there."""
    live, gone = {file.path for file in listing.files}, {}
    for group, file in enumerate(index.column("file")):
        if (path := index.files[file].path) not in live:
            gone[group] = np.broadcast_to(True, index.column("rows")[group])
        elif path in listing.deleted_rows:
            gone[group] = np.isin(index.row_numbers(group), listing.deleted_rows[path])
    return {group: is_gone for group, is_gone in gone.items() if is_gone.any()}


def _count_missing(
    storage: Storage, index: Index, gone: dict[int, np.ndarray], listing: Listing, new_files: list[int]
) -> int:
    """Count the gone rows that have no equal, in the index's columns, among the new files."""
    rows, size = (int(index.column(name)[list(gone)].sum()) for name in ("rows", "bytes"))
    _check_size(rows, size)
    reader, missing = Source(index, storage), Counter[int]()
    for group, is_gone in gone.items():
        missing.update(_hashes(reader.read(group).select(index.schema.names), is_gone))
    for number in new_files:
        for table, is_live in _row_groups(storage, index, listing, number):
            _check_size(rows := rows + table.num_rows, size := size + table.nbytes)
            for found in filter(missing.__contains__, _hashes(table, is_live)):
                missing[found] -= 1
                if not missing[found]:
                    del missing[found]
            if not missing:
                return 0
    return missing.total()


def _check_size(rows: int, size: int) -> None:
    if rows > _MOST_COMPARED_ROWS or size > _MOST_COMPARED_BYTES:
        raise _TooMuchToCompare


def _row_groups(storage: Storage, index: Index, listing: Listing, number: int) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Yield the row groups of a listed file in the index's names and types, and which of their rows are not deleted."""
    file, first_row = listing.files[number], 0
    keys = {
        f.name: listing.partitions[f.name][number].cast(f.type) for f in index.schema if f.name in listing.partitions
    }
    with closing(ParquetFile(storage, listing.root, file, index.column_mapping).open()) as parquet:
        for group, rows in enumerate(parquet.group_rows):
            if rows:
                is_deleted = np.isin(first_row + np.arange(rows), listing.deleted_rows.get(file.path, ()))
                yield parquet.read(group, index.schema, keys), ~is_deleted
            first_row += rows


def _hashes(table: pa.Table, is_wanted: np.ndarray) -> Iterator[int]:
    for batch in table.filter(np.array(is_wanted)).to_batches(_ROWS_AT_ONCE) if table.num_columns else ():
        for row in zip(*(column.to_pylist() for column in batch.columns), strict=True):
            yield hash(tuple(value if isinstance(value, bytes) else repr(value) for value in row))
