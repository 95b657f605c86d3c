"""Compares a run's saved index with the table as it is now."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.lake.formats.base import UnsupportedFeature
from headrace.lake.index import Index
from headrace.lake.listing import NOT_IN_VERSION, Listing, Listings
from headrace.lake.parquet import ParquetFile
from headrace.lake.schema import find_field
from headrace.lake.selection import Selection
from headrace.lake.source import Source
from headrace.lake.storage import Stat, Storage
from headrace.lake.threads import in_parallel
from headrace.lake.weights import with_weights
from headrace.urls import redact_url, url_under

log = logging.getLogger("headrace")

_MOST_COMPARED_ROWS, _MOST_COMPARED_BYTES = 5_000_000, 4 * 2**30  # beyond these, a resume would wait for minutes
_ROWS_AT_ONCE = 256


def check_unchanged(
    storage: Storage,
    index: Index,
    selection: Selection,
    *,
    tell_of_new_files: bool = True,
    is_trained_on: bool = False,
    listings: Listings | None = None,
) -> Index:
    """Check a saved index against the newest version of the selected table, and return it ready to be read.

    It then has that table's root, and its rows' weights. Raises if an indexed file is missing or rewritten. If the
    index `is_trained_on` from here on, it also raises for rows that the table's log has deleted since, unless the
    selection asks for the very version that was indexed.
    """
    loss, listings = None, listings or Listings(storage)
    try:
        listing = listings.of(selection.path, selection.path_setting)
    except UnsupportedFeature as error:
        if index.table_version is None:
            raise
        loss = f"may have since deleted rows that this run reads. {str(error).rstrip('.')}"
        listing = listings.of(selection.path, selection.path_setting, index.table_version)
    current = {file.path: file for file in listing.files}
    with_secrets = {redact_url(path): path for path in current}  # a signed URL's file name ends in its signature
    files = [file._replace(path=with_secrets.get(redact_url(file.path), file.path)) for file in index.files]
    index = replace(index, files=files)
    for file in index.files:
        if file.path not in current and _has_only_left_the_log(storage, listing, file.path):
            continue
        now, url = current.get(file.path), url_under(listing.root, file.path)
        if not now or not storage.is_unchanged(url, Stat(*file[1:]), Stat(*now[1:])):
            moved = f" The run began on {index.root}." if index.root != redact_url(listing.root) else ""
            change = "has been rewritten since" if file.path in current else "is missing, but was there when"
            raise HeadraceError(
                f"Cannot resume with {selection.quoted_path}: {file.path} {change} the run began.{moved} "
                "Restore the file, or start a new run."
            )
    index = replace(index, root=listing.root)
    if column := _missed_default(storage, index, listing):
        raise HeadraceError(
            f"Cannot resume with {selection.quoted_path}: the run reads column {column} as null where the table's "
            "manifests have its value. Start a new run, which reads it."
        )
    must_stop = is_trained_on and selection.version is None  # the recipe allows no version but the indexed one
    if loss := loss or _lost_rows(storage, index, listing, may_read_rows=must_stop):
        if must_stop:
            raise HeadraceError(f"Cannot resume: {selection.quoted_path} {loss}. {_way_out(index, selection)}")
        log.warning(f"{selection.quoted_path} {loss}. The rows that were indexed are read, so batches stay the same.")
    added = sorted(current.keys() - {file.path for file in index.files} - set(index.other_files))
    if added and tell_of_new_files and selection.version is None:
        log.warning(
            f"Ignoring {len(added)} new file(s) in {selection.path_setting}, such as {added[0]}: a run keeps the files "
            "it began with."
        )
    return with_weights(storage, index)


def _way_out(index: Index, selection: Selection) -> str:
    anew = "To train without them, start a new run, whose model.init_from may be this one's model."
    if index.table_version is None:
        return anew
    return f"To go on with them, set {selection.path_setting.removesuffix('path')}version={index.table_version}. {anew}"


def _has_only_left_the_log(storage: Storage, listing: Listing, path: str) -> bool:
    """Whether a file that the table's newest version lacks is still stored. Reading it checks its version."""
    if path in listing.ignored:
        return listing.ignored[path] == NOT_IN_VERSION
    is_outside_the_root = url_under(listing.root, path) == path
    return is_outside_the_root and listing.log.number is not None and storage.exists(path)


def _missed_default(storage: Storage, index: Index, listing: Listing) -> str | None:
    """Return a column that a saved index reads as null in some file, although the log has a value for it."""

    def missed(number: int) -> str | None:
        names = (listing.log.defaults[index.url(number)].keys() & index.schema.names) - index.constants(number).keys()
        file = ParquetFile(storage, index.root, index.files[number], index.column_mapping)
        return next((name for name in names if not find_field(file.open().schema, name)), None)

    numbers = [number for number in range(len(index.files)) if index.url(number) in listing.log.defaults]
    return next(filter(None, in_parallel(storage.threads, missed, numbers)), None)


def _lost_rows(storage: Storage, index: Index, listing: Listing, *, may_read_rows: bool) -> str | None:
    """Say what the table has done to an index's rows, as the rest of a sentence. None if it has them all.

    A log says which files and positions are gone, but not which of their rows live on in new files. After a compaction
    all of them do. After any other change, only the rows themselves can tell.
    """
    if not (gone := _gone_from_their_files(index, listing)):
        return None
    is_only_compacted = listing.log.is_only_compacted_since
    if is_only_compacted and index.table_version is not None and is_only_compacted(index.table_version):
        return None
    count = sum(map(np.count_nonzero, gone.values()))
    known = {file.path for file in index.files} | set(index.other_files)
    if not (new_files := [number for number, file in enumerate(listing.files) if file.path not in known]):
        return f"has since deleted {count:,} rows that this run reads"
    if may_read_rows:
        with suppress(HeadraceError, ValueError, OverflowError):  # such as a column of another type, or too many rows
            missing = _count_missing(storage, index, gone, listing, new_files)
            return f"has since deleted or changed {missing:,} rows that this run reads" if missing else None
    return f"has since deleted, changed or moved {count:,} rows that this run reads"


def _gone_from_their_files(index: Index, listing: Listing) -> dict[int, np.ndarray]:
    """Return, by row group, which of its kept rows the table no longer reads from there."""
    live, gone = {file.path for file in listing.files}, {}
    for group, file in enumerate(index.column("file")):
        if index.files[file].path not in live:
            gone[group] = np.broadcast_to(True, index.column("rows")[group])
        elif (deleted := listing.log.deleted_rows.get(index.url(file))) is not None:
            gone[group] = np.isin(index.row_numbers(group), deleted)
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
        raise OverflowError("too much to compare")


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
    for batch in table.filter(np.array(is_wanted)).to_batches(_ROWS_AT_ONCE) if table.num_columns else ():
        for row in zip(*(column.to_pylist() for column in batch.columns), strict=True):
            yield hash(tuple(value if isinstance(value, bytes) else repr(value) for value in row))
