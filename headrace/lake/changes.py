"""Compares a run's saved index with the table as it is now."""

import logging
from contextlib import closing
from dataclasses import replace

from headrace.errors import HeadraceError
from headrace.lake.deleted_rows import lost_rows
from headrace.lake.formats.base import UnsupportedFeature
from headrace.lake.index import Index
from headrace.lake.listing import NOT_IN_VERSION, Listing, list_table
from headrace.lake.parquet import ParquetFile
from headrace.lake.schema import find_field
from headrace.lake.selection import Selection
from headrace.lake.storage import Stat, Storage
from headrace.lake.threads import in_parallel
from headrace.lake.weights import with_weights
from headrace.urls import redact_url, url_under

log = logging.getLogger("headrace")


def check_unchanged(
    storage: Storage, index: Index, selection: Selection, *, tell_of_new_files: bool = True, is_trained_on: bool = False
) -> Index:
    """Check a saved index against the newest version of the selected table, and return it ready to be read.

    It then has that table's root, and its rows' weights. Raises if an indexed file is missing or rewritten. If the
    index `is_trained_on` from here on, it also raises for rows that the table's log has deleted since, unless the
    selection asks for the very version that was indexed.
    """
    loss = None
    try:
        listing = list_table(storage, selection.path, selection.path_setting)
    except UnsupportedFeature as error:
        if index.table_version is None:
            raise
        loss = f"may have since deleted rows that this run reads. {str(error).rstrip('.')}"
        listing = list_table(storage, selection.path, selection.path_setting, index.table_version)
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
    if loss := loss or lost_rows(storage, index, listing, may_read_rows=must_stop):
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
    return is_outside_the_root and listing.table_version is not None and storage.exists(path)


def _missed_default(storage: Storage, index: Index, listing: Listing) -> str | None:
    """Return a column that a saved index reads as null in some file, although the log has a value for it."""

    def missed(number: int) -> str | None:
        file = index.files[number]
        names = (listing.defaults[file.path].keys() & index.schema.names) - index.constants(number).keys()
        with closing(ParquetFile(storage, index.root, file, index.column_mapping)) as parquet:
            return next((name for name in names if not find_field(parquet.open().schema, name)), None)

    numbers = [number for number, file in enumerate(index.files) if file.path in listing.defaults]
    return next(filter(None, in_parallel(storage.threads, missed, numbers)), None)
