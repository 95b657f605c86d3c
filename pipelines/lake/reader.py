"""Reads the kept rows of an index's row groups."""

from functools import lru_cache

import pyarrow as pa

from pipelines.lake.index import Index
from pipelines.lake.parquet import ParquetSource
from pipelines.lake.storage import Storage

_KEPT_FOOTERS = 512


class Reader:
    def __init__(self, index: Index, storage: Storage) -> None:
        self._index = index
        self._source = lru_cache(_KEPT_FOOTERS)(lambda file: ParquetSource(storage, index.root, index.files[file]))

    def read(self, group: int) -> pa.Table:
        """The needed columns, each in one piece."""
        index = self._index
        file, number = (index.groups[name][group].as_py() for name in ("file", "number"))
        partition = {key: values[file] for key, values in index.partitions.items()}
        table = self._source(file).open().read(number, index.schema, partition).combine_chunks()
        kept = index.kept(group)
        return table if kept is None or not table.num_columns else table.take(kept)
