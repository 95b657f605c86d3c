"""Refuses Apache Hudi tables, which would otherwise pass for plain parquet."""

from typing import NoReturn

from headrace.errors import HeadraceError
from headrace.lake.formats.base import TableFormat
from headrace.lake.globbing import Found
from headrace.lake.storage import Storage


class Hudi(TableFormat):
    name, log_folder, has_versions = "Apache Hudi", ".hoodie", False

    def read_version(self, storage: Storage, table: str, version: int | None, found: Found) -> NoReturn:
        raise HeadraceError(
            f"{found.quoted_path} reads {table}, an {self.name} table, whose files include replaced and deleted rows. "
            "Headrace does not read its log; export it as parquet, Delta or Iceberg."
        )
