"""Compares a run's saved index with the table as it is now."""

import logging
from dataclasses import replace

from pipelines.core.errors import HeadraceError
from pipelines.lake.index import Index
from pipelines.lake.listing import list_table
from pipelines.lake.storage import Storage, shown

log = logging.getLogger("headrace")


def check_unchanged(storage: Storage, index: Index, path: str, setting: str) -> Index:
    """A saved index, rooted where the table is now. Raises if one of its files is missing or rewritten."""
    listing = list_table(storage, path, setting)
    now = {file.path: file for file in listing.files}
    for file in index.files:
        if file.path not in now and "Delta" in listing.ignored.get(file.path, ""):
            continue  # replaced in the log but still stored; reading checks its version
        if now.get(file.path) != file:
            moved = f" The run began on {index.root}." if index.root != shown(listing.root) else ""
            change = "has been rewritten since" if file.path in now else "is missing, but was there when"
            raise HeadraceError(
                shown(f"Cannot resume with {setting}={path}: {file.path} {change} the run began.{moved} ")
                + "Restore the file, or give a new run.dir."
            )
    if new := sorted(now.keys() - {file.path for file in index.files} - set(index.other_files)):
        log.warning(
            f"Ignoring {len(new)} new file(s) in {setting}, such as {new[0]}: a run keeps the files it began with."
        )
    return replace(index, root=listing.root)
