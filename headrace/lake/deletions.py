"""Finds the rows of a saved index that its table's log has deleted since.

A log says which files and positions are gone, but not which of their rows live on in new files. After a compaction all
of them do. After any other change only the rows themselves can tell, so they are looked for by their content.
A row that no longer passes the filter is as good as deleted.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from headrace.errors import HeadraceError, first_line
from headrace.lake.filters import Filter
from headrace.lake.index import Index
from headrace.lake.listing import Listing
from headrace.lake.parquet import ParquetFile
from headrace.lake.schema import find_field, plain_type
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


def deleted_row_ids(
    storage: Storage, index: Index, listing: Listing, gone: Gone, condition: Filter | None
) -> np.ndarray:
    """Return the ascending ids of the gone rows that have no equal, in the index's columns, among the new files.

    Only rows count that pass the `condition`. If the files cannot be compared, it passes over any that the log shows to
    have been merely appended.
    """
    candidates, appended_since = new_files(index, listing), listing.log.appended_since
    try:
        return _without_equal(storage, index, listing, gone, candidates, condition)
    except CannotTell:
        if not appended_since or index.table_version is None:
            raise
    appended = appended_since(index.table_version)
    candidates = [
        number for number in candidates if url_under(listing.root, listing.files[number].path) not in appended
    ]
    return _without_equal(storage, index, listing, gone, candidates, condition)


def _without_equal(
    storage: Storage, index: Index, listing: Listing, gone: Gone, candidates: list[int], condition: Filter | None
) -> np.ndarray:
    if not candidates:
        return np.concatenate([index.row_ids(group)[is_gone] for group, is_gone in gone.items()])
    if vacuumed := index.vacuumed.intersection(index.column("file")[list(gone)].tolist()):
        raise CannotTell(f"{index.files[min(vacuumed)].path} is missing, as after a vacuum")
    try:
        return np.sort(np.array(_missing(storage, index, listing, gone, candidates, condition), np.int64))
    except (HeadraceError, ValueError) as error:  # such as a column of another type
        raise CannotTell(first_line(error).rstrip(".")) from None


def _missing(
    storage: Storage, index: Index, listing: Listing, gone: Gone, candidates: list[int], condition: Filter | None
) -> list[int]:
    rows, size = (int(index.column(name)[list(gone)].sum()) for name in ("rows", "bytes"))
    _check_size(rows, size)
    reader, missing = Source(index, storage), defaultdict[int, list[int]](list)  # row ids, by their content
    for group, is_gone in gone.items():
        hashes = _hashes(reader.read(group).select(index.schema.names), is_gone)
        for content, row_id in zip(hashes, index.row_ids(group)[is_gone].tolist(), strict=True):
            missing[content].append(row_id)
    for number in candidates:
        for table, is_live in _row_groups(storage, index, listing, number, condition):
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


def _row_groups(
    storage: Storage, index: Index, listing: Listing, number: int, condition: Filter | None
) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Yield the row groups of a listed file in the index's names and types, and which of their rows are wanted."""
    file, first_row = ParquetFile(storage, listing.root, listing.files[number], index.column_mapping).open(), 0
    partitions, deleted = listing.partitions, listing.log.deleted_rows.get(file.url, ())
    keys = {f.name: partitions[f.name][number].cast(f.type) for f in index.schema if f.name in partitions}
    defaults = listing.log.defaults.get(file.url, {})
    constants = {name: value for name, value in defaults.items() if not find_field(file.schema, name)}
    constants |= {name: values[number] for name, values in partitions.items()}
    for group, rows in enumerate(file.group_rows):
        if rows:
            is_live = ~np.isin(first_row + np.arange(rows), deleted)
            if condition:
                is_live &= _passing(condition, file, group, constants)
            yield file.read(group, index.schema, keys), is_live
        first_row += rows


def _passing(condition: Filter, file: ParquetFile, group: int, constants: dict[str, pa.Scalar]) -> np.ndarray:
    """Return a mask of a row group's rows that pass. A column that the table has dropped since refuses none."""
    kinds = {name: constants[name].type for name in condition.columns if name in constants}
    found = {name: find_field(file.schema, name) for name in condition.columns if name not in constants}
    kinds |= {name: plain_type(own[1].type) for name, own in found.items() if own}
    if not kinds:
        return np.ones(file.group_rows[group], bool)
    return condition.may_pass(file.read(group, pa.schema(kinds), constants))


def _hashes(table: pa.Table, is_wanted: np.ndarray) -> Iterator[int]:
    if not table.num_columns:
        raise CannotTell("this run reads no column by which to know them")
    for batch in table.filter(is_wanted).to_batches(_ROWS_AT_ONCE):
        for row in zip(*(column.to_pylist() for column in batch.columns), strict=True):
            yield hash(tuple(value if isinstance(value, bytes) else repr(value) for value in row))
