"""What the log of a Delta or an Iceberg table says of one of its versions."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.lake.column_mapping import ColumnMapping


class TableVersion(NamedTuple):
    number: int | None  # Delta's version or Iceberg's snapshot id; None if nothing was ever committed
    files: list[str]  # the URLs of its data files
    partitions: dict[str, pa.Array]  # a value for each file
    deleted_rows: dict[str, np.ndarray]  # their ascending numbers in the file, by its URL
    column_mapping: ColumnMapping | None
    schema: pa.Schema
    defaults: dict[str, dict[str, pa.Scalar]]  # by a file's URL, the value of a column if that file does not store it
    is_only_compacted_since: Callable[[int], bool]  # whether the log shows that an earlier version's rows all live on


class UnsupportedFeature(HeadraceError):
    """The table uses a feature without which its rows would be read wrongly."""
