"""Reads the kept rows of an index's row groups."""

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable
from itertools import accumulate

import numpy as np
import pyarrow as pa

from headrace.lake.index import Index
from headrace.lake.parquet import FOOTER_BUDGET_BYTES, ParquetSource
from headrace.lake.row_lengths import LENGTHS
from headrace.lake.schema import expanded, has_dictionary
from headrace.lake.storage import Storage
from headrace.urls import scheme

SOURCE = "\0source"
_CACHED_FOOTERS = 512
_SAMPLED_ROWS = 32
_LEAST_SAVED_BYTES = 2**18
_LEAST_SAVING = 4  # times


class Reader:
    """Reads an index's row groups by number, each with the index's columns and its kept rows, in one piece.

    If the index has `lengths`, they come as the column `LENGTHS`. If it joins sources, the column `SOURCE` has the
    offset of the group's own among them.
    """

    def __init__(self, index: Index, storage: Storage) -> None:
        self._is_joined = bool(index.sources)
        self._readers = [_TableReader(table, storage) for table in index.tables]
        self._first_groups = [0, *accumulate(table.groups.num_rows for table in index.tables)]

    def read(self, group: int) -> pa.Table:
        return self._read(_TableReader.read, group)

    def read_compact(self, group: int) -> pa.Table:
        """As `read`, for a cache. Text and bytes that repeat a lot stay dictionaries, for `gather` to expand.

        Windows are sized by the footers, which count such a value once. This keeps their memory near that size.
        """
        return self._read(_TableReader.read_compact, group)

    def _read(self, read: Callable[["_TableReader", int], pa.Table], group: int) -> pa.Table:
        source = bisect_right(self._first_groups, group) - 1
        reader, group = self._readers[source], group - self._first_groups[source]
        index, table, added = reader.index, read(reader, group), {}
        if index.lengths:
            added[LENGTHS] = index.lengths.of(index.group_identity(group), table)
        if self._is_joined:
            added[SOURCE] = np.full(index.column("rows")[group], source, np.int16)
        return pa.table([*table.columns, *added.values()], [*table.column_names, *added]) if added else table


class _TableReader:
    """Reads one table, and remembers the footers of the files that it read last."""

    def __init__(self, index: Index, storage: Storage) -> None:
        self.index, self._storage = index, storage
        self._sources: dict[int, ParquetSource] = {}  # by file, the most recently used last
        self._footer_bytes: dict[int, int] = {}
        self._lock = threading.Lock()
        self._values_repeat = True  # whether they did in the last row group that was read compactly

    def _source(self, file: int) -> ParquetSource:
        with self._lock:
            source = self._sources.pop(file, None)
            self._sources[file] = source = source or ParquetSource(
                self._storage, self.index.root, self.index.files[file], self.index.column_mapping
            )
        size = source.open().metadata.serialized_size
        with self._lock:
            if file in self._sources and file not in self._footer_bytes:
                self._footer_bytes[file] = size
                while len(self._sources) > 2 and (
                    len(self._sources) > _CACHED_FOOTERS or sum(self._footer_bytes.values()) > FOOTER_BUDGET_BYTES
                ):
                    oldest = next(iter(self._sources))
                    del self._sources[oldest]
                    self._footer_bytes.pop(oldest, None)
        return source

    def read(self, group: int, *, keep_dictionaries: bool = False) -> pa.Table:
        index = self.index
        file, number = (int(index.column(name)[group]) for name in ("file", "number"))
        table = self._source(file).read(
            number, index.schema, index.constants(file), keep_dictionaries=keep_dictionaries
        )
        table, kept = table.combine_chunks(), index.kept(group)
        return table if kept is None or not table.num_columns else table.take(kept)

    def read_compact(self, group: int) -> pa.Table:
        table = self.read(group, keep_dictionaries=self._values_repeat)
        if not any(has_dictionary(field.type) for field in table.schema):
            self._values_repeat = _is_large_saving(table.nbytes, int(self.index.column("bytes")[group]))
            return table
        sample = table.take(list(range(0, table.num_rows, -(-table.num_rows // _SAMPLED_ROWS))))
        plain_bytes = expanded(sample).nbytes * table.num_rows // sample.num_rows
        self._values_repeat = is_worth_it = _is_large_saving(plain_bytes, table.nbytes)
        return table if is_worth_it else expanded(table)


def count_threads(indexes: Iterable[Index], storage: Storage, *, cores: int) -> int:
    """Return how many row groups to read at once. Reads from a disk wait for the CPU, and each takes memory."""
    is_on_disk = all(scheme(table.root) == "file" for index in indexes for table in index.tables)
    return min(storage.threads, cores + 1) if is_on_disk else storage.threads


def _is_large_saving(plain_bytes: int, compact_bytes: int) -> bool:
    return plain_bytes > max(_LEAST_SAVING * compact_bytes, compact_bytes + _LEAST_SAVED_BYTES)
