"""The part of a pipeline that lists a table's row groups and reads one."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import starmap

import numpy as np
import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.lake.index import Index
from headrace.lake.parquet import FOOTER_BUDGET_BYTES, ParquetFile
from headrace.lake.row_lengths import LENGTHS
from headrace.lake.schema import expanded, has_dictionary
from headrace.lake.storage import Storage
from headrace.urls import scheme

SOURCE = "\0source"
_CACHED_FOOTERS = 512
_SAMPLED_ROWS = 32
_LEAST_SAVED_BYTES = 2**18
_LEAST_SAVING = 4  # times


@dataclass(frozen=True)
class Source:
    """An index's row groups, read by number: each with the index's columns and its kept rows, in one piece.

    If the index has `lengths`, they come as the column `LENGTHS`. If it joins several tables, the column `SOURCE` has
    the offset of the group's own among them. Any thread may read.

    The rows of a prepared table come without `LENGTHS`. `read_compact` and `read_stored` give them as they are stored.
    The other methods prepare them in a child process, so that no user's code runs in this one.

    If the lengths have `tokens`, `read_compact` gives tokenised rows, which are prepared and have `LENGTHS`.
    """

    index: Index
    storage: Storage

    @cached_property
    def _readers(self) -> list["_TableReader"]:
        """Text whose ids are cached is not cached too, or it would take their room."""
        return [
            _TableReader(table.as_stored, self.storage.uncached() if _caches_tokens(table) else self.storage)
            for table in self.index.tables
        ]

    def read_compact(self, group: int) -> pa.Table:
        """As `read`, for a cache. Text and bytes that repeat a lot stay dictionaries, for `gather` to expand.

        Windows are sized by the footers, which count such a value once. This keeps their memory near that size.
        """
        if self.index.is_tokenised:
            return self.read_tokens(group, in_store=True)
        return self.read_stored(group, compact=True)

    def read_tokens(self, group: int, *, in_store: bool = False) -> pa.Table:
        """A row group's tokenised rows. Unless they are cached, it tokenises them and offers them to the cache."""
        source, group = self.index.place_of(group)
        index = self.index.tables[source]
        assert index.lengths and index.lengths.tokens
        tokens = index.lengths.tokens
        if (table := tokens.cached(identity := index.group_identity(group))) is None:
            tokenise = tokens.tokenise_in_store if in_store else tokens.tokenise
            table = tokenise(group, self._readers[source].read(group))
            _check_as_counted(index, group, index.lengths.cached(identity), table[LENGTHS].to_numpy())
            tokens.keep(identity, table)
        return self._with_source(table, source, group)

    def read(self, group: int) -> pa.Table:
        return next(self.read_some({group: slice(None)})) if self.index.is_prepared else self.read_stored(group)

    def read_some(self, wanted: Mapping[int, slice | np.ndarray]) -> Iterator[pa.Table]:
        """Yields some rows of each of a single table's row groups. Only those are prepared."""
        index, pieces = self.index, starmap(self._read_piece, wanted.items())
        return iter(index.prepare.probe(index, list(pieces))) if index.is_prepared else (table for _, table in pieces)

    def _read_piece(self, group: int, wanted: slice | np.ndarray) -> tuple[np.ndarray, pa.Table]:
        """The ids of some ascending rows of a group, and those rows as they are stored."""
        table, rows = self.read_stored(group), np.arange(self.index.column("rows")[group])[wanted]
        are_first = rows[-1] == len(rows) - 1
        return self.index.first_row_id(group) + rows, table.slice(0, len(rows)) if are_first else table.take(rows)

    def read_stored(self, group: int, *, compact: bool = False) -> pa.Table:
        source, group = self.index.place_of(group)
        reader = self._readers[source]
        index, table = reader.index, reader.read_compact(group) if compact else reader.read(group)
        if index.lengths:
            table = _with_column(table, LENGTHS, index.lengths.of(index.group_identity(group), table))
        return self._with_source(table, source, group)

    def _with_source(self, table: pa.Table, source: int, group: int) -> pa.Table:
        if not self.index.sources:
            return table
        return _with_column(table, SOURCE, np.full(self._readers[source].index.column("rows")[group], source, np.int16))


def _with_column(table: pa.Table, name: str, values: np.ndarray) -> pa.Table:
    """Unlike `append_column`, this also takes a table without columns, whose number of rows Arrow does not know."""
    return pa.table([*table.columns, values], [*table.column_names, name])


def _check_as_counted(index: Index, group: int, counted: np.ndarray | None, lengths: np.ndarray) -> None:
    """Sequences are cut by the counted lengths, so under others tokens would be lost or repeated."""
    if counted is not None and len(changed := np.flatnonzero(counted != lengths)):
        place = int(changed[0])
        file, row = index.locate(index.first_row_id(group) + place)
        raise HeadraceError(
            f"Row {row} of {file} has {lengths[place]:,} tokens now, but had {counted[place]:,} when they were "
            "counted. If `prepare` gives other results than it did, give it a new `fingerprint`. Otherwise, delete "
            "cache.dir."
        )


def _caches_tokens(index: Index) -> bool:
    return bool(index.lengths and index.lengths.tokens and index.lengths.tokens.cache)


class _TableReader:
    """Reads one table, and remembers the footers of the files that it read last."""

    def __init__(self, index: Index, storage: Storage) -> None:
        self.index, self._storage = index, storage
        self._columns = {name: index.column(name) for name in ("file", "number", "bytes")}
        self._files: dict[int, ParquetFile] = {}  # by file, the most recently used last
        self._footer_bytes: dict[int, int] = {}  # of those that are open
        self._lock = threading.Lock()
        self._values_repeat = True  # whether they did in the last row group that was read compactly

    def _open(self, file: int) -> ParquetFile:
        index, files = self.index, self._files
        with self._lock:
            known = files.pop(file, None)
            parquet = known or ParquetFile(self._storage, index.root, index.files[file], index.column_mapping)
            files[file] = parquet
        parquet.open()
        with self._lock:
            if file in files:
                self._footer_bytes[file] = parquet.footer_bytes
            held_bytes = 0 if known else sum(self._footer_bytes.values())
            while len(files) > _CACHED_FOOTERS or (len(files) > 2 and held_bytes > FOOTER_BUDGET_BYTES):
                del files[oldest := next(iter(files))]
                held_bytes -= self._footer_bytes.pop(oldest, 0)
        return parquet

    def read(self, group: int, *, keep_dictionaries: bool = False) -> pa.Table:
        index = self.index
        file, number = (int(self._columns[name][group]) for name in ("file", "number"))
        table = self._open(file).read(number, index.schema, index.constants(file), keep_dictionaries=keep_dictionaries)
        table, kept = table.combine_chunks(), index.kept(group)
        return table if kept is None or not table.num_columns else table.take(kept)

    def read_compact(self, group: int) -> pa.Table:
        table = self.read(group, keep_dictionaries=self._values_repeat)
        if not any(map(has_dictionary, table.schema.types)):
            self._values_repeat = _is_large_saving(table.nbytes, int(self._columns["bytes"][group]))
            return table
        sample = table.take(list(range(0, table.num_rows, -(-table.num_rows // _SAMPLED_ROWS))))
        plain_bytes = expanded(sample).nbytes * table.num_rows // sample.num_rows
        self._values_repeat = is_worth_it = _is_large_saving(plain_bytes, table.nbytes)
        return table if is_worth_it else expanded(table)


def count_threads(indexes: Iterable[Index], storage: Storage, *, cores: int) -> int:
    """Return how many row groups to read at once. Reads from a disk wait for the CPU, and each takes memory."""
    is_on_disk = all(scheme(table.root) == "file" for index in indexes for table in index.tables)
    threads = storage.threads_to_feed(cores)
    return min(threads, cores + 1) if is_on_disk else threads


def _is_large_saving(plain_bytes: int, compact_bytes: int) -> bool:
    return plain_bytes > max(_LEAST_SAVING * compact_bytes, compact_bytes + _LEAST_SAVED_BYTES)
