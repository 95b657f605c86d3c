"""What a table format supplies: the files, schema, partition values and deletes of one version of a table."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.lake.column_mapping import ColumnMapping
from headrace.lake.globbing import Found
from headrace.lake.storage import Storage


class TableVersion(NamedTuple):
    """What a table's log says of one of its versions. Files are named by their URLs."""

    table: str  # the URL of its folder
    number: int | None  # such as Delta's version or Iceberg's snapshot id; None if nothing was ever committed
    files: list[str]
    schema: pa.Schema | None
    partitions: Mapping[str, pa.Array] = {}  # a value for each file
    deleted_rows: Mapping[str, np.ndarray] = {}  # by file, their ascending numbers in it
    column_mapping: ColumnMapping | None = None  # if columns may have been renamed
    defaults: Mapping[str, dict[str, pa.Scalar]] = {}  # by file, the value of a column if that file does not store it
    is_only_compacted_since: Callable[[int], bool] | None = None  # whether an earlier version's rows all live on
    appended_since: Callable[[int], set[str]] | None = None  # the files that are known to have replaced none


class UnsupportedFeature(HeadraceError):
    """The table uses a feature without which its rows would be read wrongly."""


class TableFormat:
    """A way of keeping a log beside parquet files. Each method's default is that the log has nothing to say."""

    name: str  # for messages
    log_folder: str  # in the table's own folder
    log_file: re.Pattern[str] | None = None  # what that must hold, if its name alone is too common to show a table
    data_folder: str | None = None  # if the data files are in a folder of a fixed name
    delete_suffixes: tuple[str, ...] = ()  # of the files that list deleted rows
    has_versions = True  # if so, a path must lead to one table, and not to a folder above it

    def read_version(self, storage: Storage, table: str, version: int | None, found: Found) -> TableVersion | None:
        """Read a version of the table around the found files, by default the newest. None if they are no part of it."""
        return None

    def look_up(self, storage: Storage, path: str, version: int | None) -> TableVersion | None:
        """As `read_version`, for a path in a form of the format's own, such as a name in a catalog."""
        return None

    def uncommitted(self, storage: Storage, table: str, urls: list[str]) -> list[str]:
        """Return those of the table's files that do not count, if its log has no versions and says nothing else."""
        return []
