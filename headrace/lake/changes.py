"""Compares a run's saved index with the table as it is now."""

import logging
from dataclasses import replace

import numpy as np

from headrace.errors import HeadraceError
from headrace.lake import deletions
from headrace.lake.formats.base import UnsupportedFeature
from headrace.lake.index import Index
from headrace.lake.listing import NOT_IN_VERSION, Listing, Listings
from headrace.lake.parquet import ParquetFile
from headrace.lake.schema import find_field
from headrace.lake.selection import Selection
from headrace.lake.storage import Stat, Storage
from headrace.lake.threads import in_parallel
from headrace.lake.weights import with_weights
from headrace.urls import redact_url, url_under

log = logging.getLogger("headrace")


def check_unchanged(
    storage: Storage,
    index: Index,
    selection: Selection,
    *,
    tell_of_new_files: bool = True,
    trained_from: int | None = None,
    listings: Listings | None = None,
) -> Index:
    """Check a saved index against the newest version of the selected table, and return it ready to be read.

    It then has that table's root, and its rows' weights. Raises if a file that it still reads is missing or rewritten.
    If it is `trained_from` some step on, the rows that the table's log has deleted are left out from there, unless the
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
    began_on, index = index.root, replace(index, files=files, root=listing.root)
    index = replace(index, vacuumed=_unreadable(storage, index, listing))
    if listing.log.number is None:  # then nothing tells that a missing file's rows are meant to be gone
        _check_needed_files(index, selection, listing, began_on)
    if trained_from is not None and selection.version is None:  # the recipe allows no version but the indexed one
        if loss:
            raise HeadraceError(f"Cannot resume: {selection.quoted_path} {loss}. {_way_out(index, selection)}")
        index = _without_deleted_rows(storage, index, selection, listing, trained_from)
    else:
        loss = loss or _lost_rows(index, listing)
    _check_needed_files(index, selection, listing, began_on)
    if loss:
        log.warning(f"{selection.quoted_path} {loss}. They are read as indexed, but for any that a resume left out.")
    if column := _missed_default(storage, index, listing):
        raise HeadraceError(
            f"Cannot resume with {selection.quoted_path}: the run reads column {column} as null where the table's "
            "manifests have its value. Start a new run, which reads it."
        )
    added = sorted(current.keys() - {file.path for file in index.files} - set(index.other_files))
    if added and tell_of_new_files and selection.version is None:
        log.warning(
            f"Ignoring {len(added)} new file(s) in {selection.path_setting}, such as {added[0]}: a run keeps the files "
            "it began with."
        )
    return index if index.vacuumed else with_weights(storage, index)


def _unreadable(storage: Storage, index: Index, listing: Listing) -> frozenset[int]:
    """Return the index's files that are missing or rewritten."""
    current, numbers = {file.path: file for file in listing.files}, set()
    for number, file in enumerate(index.files):
        if now := current.get(file.path):
            if not storage.is_unchanged(index.url(number), Stat(*file[1:]), Stat(*now[1:])):
                numbers.add(number)
        elif not _has_only_left_the_log(storage, listing, file.path):
            numbers.add(number)
    return frozenset(numbers)


def _check_needed_files(index: Index, selection: Selection, listing: Listing, began_on: str) -> None:
    if index.vacuumed and (needed := index.vacuumed & index.files_still_read()):
        path, is_listed = index.files[min(needed)].path, {file.path for file in listing.files}.__contains__
        moved = f" The run began on {began_on}." if began_on != redact_url(listing.root) else ""
        change = "has been rewritten since" if is_listed(path) else "is missing, but was there when"
        raise HeadraceError(
            f"Cannot resume with {selection.quoted_path}: {path} {change} the run began.{moved} "
            "Restore the file, or start a new run."
        )


def _without_deleted_rows(storage: Storage, index: Index, selection: Selection, listing: Listing, step: int) -> Index:
    if not (gone := deletions.gone_rows(index, listing)):
        return index
    try:
        row_ids = deletions.deleted_row_ids(storage, index, listing, gone, selection.filter)
    except deletions.CannotTell as cause:
        raise HeadraceError(
            f"Cannot resume: {selection.quoted_path} {_lost_rows(index, listing)}. Which were deleted cannot be told, "
            f"since {cause}. {_way_out(index, selection)}"
        ) from None
    return replace(index, left_out=index.left_out.with_rows(row_ids, step, deleted=True))


def _lost_rows(index: Index, listing: Listing) -> str | None:
    """Say what the log tells of an index's rows, as the rest of a sentence. None if the table has them all."""
    if not (count := sum(map(np.count_nonzero, deletions.gone_rows(index, listing).values()))):
        return None
    verbs = "deleted, changed or moved" if deletions.new_files(index, listing) else "deleted"
    return f"has since {verbs} {count:,} rows that this run reads"


def _way_out(index: Index, selection: Selection) -> str:
    anew = "To train without them, start a new run, whose model.init_from may be this one's model."
    if index.table_version is None or index.vacuumed:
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
    numbers = [number for number in numbers if number not in index.vacuumed]
    return next(filter(None, in_parallel(storage.threads, missed, numbers)), None)
