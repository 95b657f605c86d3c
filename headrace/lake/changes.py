"""Compares a run's saved index with the table as it is now."""

import logging
from dataclasses import replace

import numpy as np

from headrace.errors import HeadraceError
from headrace.lake.index import Index
from headrace.lake.listing import NOT_IN_VERSION, Listing, list_table
from headrace.lake.selection import Selection
from headrace.lake.storage import Storage
from headrace.lake.table_version import UnsupportedFeature
from headrace.urls import redact_url, url_under

log = logging.getLogger("headrace")


def check_unchanged(storage: Storage, index: Index, selection: Selection, *, tell_of_new_files: bool = True) -> Index:
    """Check a saved index against the newest version of the selected table, and return it with that table's root.

    Raises if an indexed file is missing or rewritten. Rows that the table's log has deleted since only draw a warning.
    """
    try:
        listing = list_table(storage, selection.path, selection.path_setting)
    except UnsupportedFeature as error:
        log.warning(f"Cannot tell whether rows that this run reads have been deleted since it began. {error}")
        listing = list_table(storage, selection.path, selection.path_setting, index.table_version)
    current = {file.path: file for file in listing.files}
    with_secrets = {redact_url(path): path for path in current}  # a signed URL's file name ends in its signature
    files = [file._replace(path=with_secrets.get(redact_url(file.path), file.path)) for file in index.files]
    index = replace(index, files=files)
    for file in index.files:
        if file.path not in current and _has_only_left_the_log(storage, listing, file.path):
            continue
        if current.get(file.path) != file:
            moved = f" The run began on {index.root}." if index.root != redact_url(listing.root) else ""
            change = "has been rewritten since" if file.path in current else "is missing, but was there when"
            raise HeadraceError(
                f"Cannot resume with {selection.quoted_path}: {file.path} {change} the run began.{moved} "
                "Restore the file, or start a new run."
            )
    _warn_of_deleted_rows(index, listing, selection)
    added = sorted(current.keys() - {file.path for file in index.files} - set(index.other_files))
    if added and tell_of_new_files and selection.version is None:
        log.warning(
            f"Ignoring {len(added)} new file(s) in {selection.path_setting}, such as {added[0]}: a run keeps the files "
            "it began with."
        )
    return replace(index, root=listing.root)


def _has_only_left_the_log(storage: Storage, listing: Listing, path: str) -> bool:
    """Whether a file that the table's newest version lacks is still stored. Reading it checks its version."""
    if path in listing.ignored:
        return listing.ignored[path] == NOT_IN_VERSION
    is_outside_the_root = url_under(listing.root, path) == path
    return is_outside_the_root and listing.table_version is not None and storage.exists(path)


def _warn_of_deleted_rows(index: Index, listing: Listing, selection: Selection) -> None:
    """A log does not say which rows of a replaced file live on in another, so those are counted apart."""
    live, deleted, in_replaced_files = {file.path for file in listing.files}, 0, 0
    groups = zip(*(index.column(name).tolist() for name in ("file", "first_row", "rows")), strict=True)
    for group, (file, first_row, rows) in enumerate(groups):
        if (path := index.files[file].path) not in live:
            in_replaced_files += rows
        elif path in listing.deleted_rows:
            kept = index.kept(group)
            deleted += np.isin(
                first_row + (np.arange(rows) if kept is None else kept), listing.deleted_rows[path]
            ).sum()
    changes = [f"deleted {deleted:,} rows that this run reads"] if deleted else []
    if in_replaced_files:
        changes.append(f"deleted or rewritten files that hold {in_replaced_files:,} rows that this run reads")
    if changes:
        log.warning(
            f"{selection.quoted_path} has since {', and '.join(changes)}. The run goes on with them, so that its "
            "batches stay the same. If they must not be used, start a new run."
        )
