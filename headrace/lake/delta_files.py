"""Keeps the released `live_files` working. Headrace itself calls `listing.list_table`, which says more."""

from typing import NamedTuple

import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.lake.listing import list_table
from headrace.lake.storage import Stat, Storage


class Live(NamedTuple):
    rows: dict[str, int]  # each live file's offset in the arrays of `partitions`, by path under the listed root
    partitions: dict[str, pa.Array]


def live_files(storage: Storage, root: str, found: dict[str, Stat], *, whole_folder: bool) -> Live | None:
    """The live files of a Delta table or of one of its partitions, or only those `found`. None for plain parquet."""
    listing = list_table(storage, root, "root")
    if listing.table_version is None:
        return None
    if listing.deleted_rows or listing.column_mapping:
        raise HeadraceError(f"{root} has deleted rows or renamed columns, so its files alone do not give its rows.")
    rows = {file.path: row for row, file in enumerate(listing.files) if whole_folder or file.path in found}
    return Live(rows, listing.partitions)
