"""Finds the rows of a saved index that its table's log has deleted since.

A log says which files and positions are gone, but not which of their rows live on in new files. After a compaction all
of them do. After any other change only the rows themselves can tell, so they are looked for by their content.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from headrace.errors import HeadraceError, first_line
from headrace.lake.index import Index
from headrace.lake.listing import Listing
from headrace.lake.parquet import ParquetFile
from headrace.lake.source import Source
from headrace.lake.storage import Storage
from headrace.urls import url_under

_MOST_COMPARED_ROWS, _MOST_COMPARED_BYTES = 5_000_000, 4 * 2**30  # beyond these, a resume would wait for minutes
_ROWS_AT_ONCE = 256

Gone = dict[int, np.ndarray]  # by row group, a mask of its kept rows


class CannotTell(Exception):
    """Why the deleted rows cannot be told from those that have moved."""


def gone_rows(index: Index, listing: Listing) -> Gone:
    """Return the rows that the table no longer reads from their files, unless it has only been compacted.

    Those that the index leaves out already are not among them.
    """
    live, gone = {file.path for file in listing.files}, {}
    for group, file in enumerate(index.column("file")):
        if index.files[file].path not in live:
            gone[group] = np.ones(index.column("rows")[group], bool)
        elif (deleted := listing.log.deleted_rows.get(index.url(file))) is not None:
            gone[group] = np.isin(index.row_numbers(group), deleted)
    gone = {group: is_gone & ~index.left_out.has(index.row_ids(group)) for group, is_gone in gone.items()}
    gone = {group: is_gone for group, is_gone in gone.items() if is_gone.any()}
    is_only_compacted, version = listing.log.is_only_compacted_since, index.table_version
    return {} if gone and is_only_compacted and version is not None and is_only_compacted(version) else gone


def new_files(index: Index, listing: Listing) -> list[int]:
    known = {file.path for file in index.files} | set(index.other_files)
    return [number for number, file in enumerate(listing.files) if file.path not in known]


def deleted_row_ids(storage: Storage, index: Index, listing: Listing, gone: Gone) -> np.ndarray:
    """Return the ascending ids of the gone rows that have no equal, in the index's columns, among the new files.

    If those cannot be compared, it passes over the files that the log shows to have been merely appended.
    """
    candidates, appended_since = new_files(index, listing), listing.log.appended_since
    try:
        return _without_equal(storage, index, listing, gone, candidates)
    except CannotTell:
        if not appended_since or index.table_version is None:
            raise
    appended = appended_since(index.table_version)
    candidates = [
        number for number in candidates if url_under(listing.root, listing.files[number].path) not in appended
    ]
    return _without_equal(storage, index, listing, gone, candidates)


def _without_equal(storage: Storage, index: Index, listing: Listing, gone: Gone, candidates: list[int]) -> np.ndarray:
    if not candidates:
        return np.concatenate([index.row_ids(group)[is_gone] for group, is_gone in gone.items()])
    if vacuumed := index.vacuumed.intersection(index.column("file")[list(gone)].tolist()):
        raise CannotTell(f"{index.files[min(vacuumed)].path} is missing, as after a vacuum")
    try:
        return np.sort(np.array(_missing(storage, index, listing, gone, candidates), np.int64))
    except (HeadraceError, ValueError) as error:  # such as a column of another type
        raise CannotTell(first_line(error).rstrip(".")) from None


def _missing(storage: Storage, index: Index, listing: Listing, gone: Gone, candidates: list[int]) -> list[int]:
    rows, size = (int(index.column(name)[list(gone)].sum()) for name in ("rows", "bytes"))
    _check_size(rows, size)
    reader, missing = Source(index, storage), defaultdict[int, list[int]](list)  # row ids, by their content
    for group, is_gone in gone.items():
        hashes = _hashes(reader.read(group).select(index.schema.names), is_gone)
        for content, row_id in zip(hashes, index.row_ids(group)[is_gone].tolist(), strict=True):
            missing[content].append(row_id)
    for number in candidates:
        for table, is_live in _row_groups(storage, index, listing, number):
            _check_size(rows := rows + table.num_rows, size := size + table.nbytes)
            for found in filter(missing.__contains__, _hashes(table, is_live)):
                missing[found].pop()
                if not missing[found]:
                    del missing[found]
            if not missing:
                return []
    return [row_id for row_ids in missing.values() for row_id in row_ids]


def _check_size(rows: int, size: int) -> None:
    if rows > _MOST_COMPARED_ROWS or size > _MOST_COMPARED_BYTES:
        raise CannotTell("the files that it has removed and added are too large to compare")


def _row_groups(storage: Storage, index: Index, listing: Listing, number: int) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Yield the row groups of a listed file in the index's names and types, and which of their rows are not deleted."""
    file, first_row = ParquetFile(storage, listing.root, listing.files[number], index.column_mapping).open(), 0
    partitions, deleted = listing.partitions, listing.log.deleted_rows.get(file.url, ())
    keys = {f.name: partitions[f.name][number].cast(f.type) for f in index.schema if f.name in partitions}
    for group, rows in enumerate(file.group_rows):
        if rows:
            yield file.read(group, index.schema, keys), ~np.isin(first_row + np.arange(rows), deleted)
        first_row += rows


def _hashes(table: pa.Table, is_wanted: np.ndarray) -> Iterator[int]:
    if not table.num_columns:
        raise CannotTell("this run reads no column by which to know them")
    for batch in table.filter(is_wanted).to_batches(_ROWS_AT_ONCE):
        for row in zip(*(column.to_pylist() for column in batch.columns), strict=True):
            yield hash(tuple(value if isinstance(value, bytes) else repr(value) for value in row))
