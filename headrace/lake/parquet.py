"""Reads the footer and the column chunks of one version of one parquet file."""

import json
import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NoReturn, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from headrace.errors import HeadraceError, cure_for, first_line
from headrace.lake.column_mapping import ColumnMapping, renamed_batch, renamed_schema
from headrace.lake.listing import DATA_NAME, DataFile
from headrace.lake.remote_file import RemoteFile
from headrace.lake.schema import find_field, has_dictionary, leaf_paths, plain_type, select
from headrace.lake.storage import Stat, Storage
from headrace.lake.writing import CHECKSUM_BYTES
from headrace.urls import redact_url, scheme, url_under

FOOTER_BUDGET_BYTES = 8 * 2**20  # of the footers that are kept at once, as stored; in memory they take ten times that
_MAGIC = b"PAR1"
_TAIL_BYTES = 1024  # enough for the smallest footers; a larger guess would fetch columns that nobody needs
# Arrow's 32-bit offsets overflow at 2 GB, so a row group is decoded in slices.
_SLICE_BYTES = 256 * 2**20
_SLICE_ROWS_WITH_BLOBS = 1024  # a footer understates blobs that repeat
_PAGE_HEADER_BYTES = 2**14  # with statistics
_READ_BEGUN = "the plan of the read is sound"


class NotParquet(Exception):
    """The file is not parquet, and neither its name nor its first bytes say that it should be."""


class _NoContent(RemoteFile):
    """A file of the right size, of which nothing can be read. See `ParquetFile.check`."""

    def read_buffer(self, count: int) -> NoReturn:
        raise OSError(_READ_BEGUN)


class ParquetFile:
    """One listed version of a parquet file, local or remote. Call `open` before anything else.

    Bytes from storage are returned or cached only once a check, made after reading them, shows that the file is still
    the listed version.
    """

    def __init__(
        self, storage: Storage, root: str, file: DataFile, column_mapping: ColumnMapping | None = None
    ) -> None:
        self.storage, self.column_mapping = storage, column_mapping
        self.path, self.size, self.version = file
        self.url = url_under(root, file.path)
        self.remote = scheme(self.url) != "file"
        self.identity = f"{self.url} {file.size} {file.version}"
        self._lock = threading.Lock()
        self.footer_bytes = 0  # as stored; 0 unless the file is open

    def open(self) -> Self:
        """Read the footer, once, into `metadata` and `schema`. Raises NotParquet for a file of some other kind."""
        with self._lock:
            if not self.footer_bytes:
                with self._open_file() as file:
                    self.metadata = self._read_footer(file)
                    self.schema: pa.Schema = renamed_schema(self._reader(file).schema_arrow, self.column_mapping)
                self._leaves, self._checked_leaves = _leaves_by_name(self.schema), set[int]()
                self.footer_bytes = self.metadata.serialized_size
        return self

    def close(self) -> None:
        """Let go of the footer, which for a wide table takes megabytes. `open` reads it again."""
        with self._lock:
            if self.footer_bytes:
                del self.metadata, self.schema, self._leaves
                self.footer_bytes = 0

    def _check_unchanged(self) -> None:
        try:
            change = None if self.storage.is_unchanged(self.url, Stat(self.size, self.version)) else "rewritten"
        except FileNotFoundError:
            change = "removed"
        if change:
            raise HeadraceError(
                f"{redact_url(self.url)} was {change} after the table was indexed. Restore it, or start a new run."
            )

    @contextmanager
    def _open_file(self) -> Iterator[Any]:
        """Yield the open file. On leaving, check its version and put any fetched ranges in the disk cache.

        A failed read is reported as a changed file if the file has changed, and otherwise as an unreadable one.
        """
        try:
            with self._as(RemoteFile) if self.remote else pa.OSFile(os.fsencode(self.url)) as file:
                yield file
        except MemoryError:
            raise
        except (OSError, ValueError, pa.ArrowException) as error:
            self._check_unchanged()
            raise self._unreadable(error) from None
        except HeadraceError as error:
            if "range" in str(error).lower():  # the object has shrunk
                self._check_unchanged()
            raise
        if not self.remote or file.may_have_changed:
            self._check_unchanged()
        if self.remote:
            file.keep_fetched()

    def _as(self, kind: type[RemoteFile]) -> RemoteFile:
        return kind(self.storage, self.url, Stat(self.size, self.version), self.identity)

    def _unreadable(self, error: Exception) -> HeadraceError:
        reason, way_out = first_line(error).rstrip("."), cure_for(error)
        if "decrypt" in reason.lower():
            reason = "a column that is needed is encrypted"
        elif "checksum" in reason:
            way_out = " The file is damaged. Restore it; a snapshot's part is built again if you remove it."
        elif "CLOUDPICKLE" in reason:
            reason = (
                "Ray 2.49 to 2.54 pickled its tensors' shape, which Ray Data refuses in any process that imports it"
            )
            way_out = " Use pipe.loader() or engine=local."
        return HeadraceError(f"Cannot read {self.url}: {reason}.{way_out}")

    def _read_footer(self, file: Any) -> pq.FileMetaData:
        size = self.size
        file.seek(max(0, size - _TAIL_BYTES))
        tail = file.read(_TAIL_BYTES)
        length = int.from_bytes(tail[-8:-4], "little") + 8  # the footer, its 4-byte length and the magic number
        if tail.endswith(_MAGIC) and length <= size:
            file.seek(size - length)
            return pq.read_metadata(pa.BufferReader(file.read(max(0, length - len(tail))) + tail))
        file.seek(0)
        if (head := file.read(4)) == b"PARE":
            raise OSError("it is encrypted")
        if not size:
            raise OSError("it is empty, so its rows are missing. Restore it, or remove it or leave it out with a glob")
        if head == _MAGIC or DATA_NAME.search(self.path):
            raise OSError("it has no parquet footer. It is cut short, still being written, or not parquet")
        raise NotParquet

    def _reader(
        self, file: Any, *, pre_buffer: bool = False, dictionaries: list[str] | None = None
    ) -> pq.ParquetReader:
        """Unlike `pq.ParquetFile`, this costs no Python for each of the file's columns."""
        reader = pq.ParquetReader()
        reader.open(
            file,
            metadata=self.metadata,
            pre_buffer=pre_buffer,
            read_dictionary=dictionaries,
            coerce_int96_timestamp_unit="us",  # Spark's range of years overflows nanoseconds
            page_checksum_verification=True,
            arrow_extensions_enabled=True,
        )
        return reader

    @property
    def group_rows(self) -> list[int]:
        """The number of rows in each row group."""
        return [self.metadata.row_group(group).num_rows for group in range(self.metadata.num_row_groups)]

    def leaves(self, *names: str) -> list[int]:
        """Return the ascending numbers of the column chunks that store these columns, if the file has them."""
        return sorted({leaf for name in names for leaf in self._leaves.get(name, ())})

    def check(self, names: Iterable[str]) -> None:
        """Raise if the footer's entry for a chunk of these columns is damaged or encrypted.

        pyarrow 27 would abort the process on a look at such an entry. But it raises while it plans a read of them all,
        so this plans one, and lets it fail at the first byte.
        """
        leaves = [leaf for leaf in self.leaves(*names) if leaf not in self._checked_leaves]
        if not leaves:
            return
        groups = np.flatnonzero(self.group_rows).tolist()
        try:  # the reader keeps its error, so a name for it here would make a cycle through C++
            list(self._reader(self._as(_NoContent), pre_buffer=True).iter_batches(1, groups, leaves, use_threads=False))
        except (OSError, ValueError, pa.ArrowException) as error:
            if _READ_BEGUN not in str(error):
                raise self._unreadable(error) from None
        self._checked_leaves.update(leaves)

    def chunks(self, group: int, names: Sequence[str]) -> list[pq.ColumnChunkMetaData]:
        """Return the metadata of the chunks that store these columns in a row group with rows, in the file's order."""
        self.check(names)
        row_group, chunks = self.metadata.row_group(group), []
        stored = pq.ParquetSchema(self.metadata)  # `metadata.schema` makes a cycle, which would outlive `close`
        for leaf in self.leaves(*names):
            chunks.append(row_group.column(leaf))
            if chunks[-1].physical_type != stored.column(leaf).physical_type:  # `statistics` would abort
                raise self._unreadable(OSError("its footer gives a column two types, so it is damaged"))
        return chunks

    def statistics(self, group: int, name: str) -> pq.Statistics | None:
        """Return the statistics of a column that one chunk stores, if the row group has any."""
        return self.chunks(group, [name])[0].statistics if self.metadata.row_group(group).num_rows else None

    def stored_bytes(self, group: int, names: Sequence[str]) -> int:
        """Return the uncompressed size of these columns in a row group, less any checksums that Headrace wrote."""
        checksums = 0 if self._checksum_bytes is None else int(self._checksum_bytes[group, self.leaves(*names)].sum())
        return sum(chunk.total_uncompressed_size for chunk in self.chunks(group, names)) - checksums

    @cached_property
    def _checksum_bytes(self) -> np.ndarray | None:
        text = (self.metadata.metadata or {}).get(CHECKSUM_BYTES.encode())
        try:
            sizes = np.array(json.loads(text or "[]"), np.int64)
        except (ValueError, OverflowError) as error:
            raise self._unreadable(error) from None
        return sizes if sizes.shape == (self.metadata.num_row_groups, self.metadata.num_columns) else None

    def read(
        self, group: int, schema: pa.Schema, constants: Mapping[str, pa.Scalar], *, keep_dictionaries: bool = False
    ) -> pa.Table:
        """Read a row group's columns, in the types of `schema`.

        A constant, such as a partition key, wins over a stored column. A column that the file lacks is all null. With
        `keep_dictionaries`, text and bytes that are stored as a dictionary stay one: see `schema.expanded`.
        """
        num_rows = self.metadata.row_group(group).num_rows
        stored = [f for f in schema if f.name not in constants and find_field(self.schema, f.name)]
        columns = {name: pa.repeat(constants[name], num_rows) for name in schema.names if name in constants}
        if stored:
            self.check(field.name for field in stored)
            with self._open_file() as file:
                if self.remote:
                    file.expect(map(_byte_range, self.chunks(group, [field.name for field in stored])))
                if keep_dictionaries:
                    columns |= self._read_dictionaries(file, group, stored)
                if rest := [field for field in stored if field.name not in columns]:
                    columns |= self._read_in_slices(file, group, rest)
                if any(len(values) != num_rows for values in columns.values()):
                    raise OSError(f"row group {group} does not hold the {num_rows} rows that its footer declares")
        arrays = [columns[f.name] if f.name in columns else pa.nulls(num_rows, f.type) for f in schema]
        return pa.table(arrays, names=schema.names)

    def _read_in_slices(self, file: Any, group: int, fields: list[pa.Field]) -> dict[str, pa.ChunkedArray]:
        names = [field.name for field in fields]
        size = sum(chunk.total_uncompressed_size for chunk in self.chunks(group, names))
        rows = max(1, self.metadata.row_group(group).num_rows * _SLICE_BYTES // max(size, _SLICE_BYTES))
        if any("binary" in str(field.type) for field in fields):
            rows = min(rows, _SLICE_ROWS_WITH_BLOBS)
        reader = self._reader(file)
        batches = reader.iter_batches(rows, [group], self.leaves(*names), use_threads=False)
        renamed = (renamed_batch(batch, self.column_mapping) for batch in batches)
        slices = [[select(batch, field) for field in fields] for batch in renamed]
        return {f.name: pa.chunked_array([s[i] for s in slices], f.type) for i, f in enumerate(fields)}

    def _read_dictionaries(self, file: Any, group: int, fields: list[pa.Field]) -> dict[str, pa.ChunkedArray]:
        """Read those columns whose text or bytes are all in a dictionary, and which need no other conversion."""
        columns = {}
        for field in fields:
            if pa.types.is_primitive(field.type):
                continue
            chunks = [chunk for chunk in self.chunks(group, [field.name]) if chunk.physical_type == "BYTE_ARRAY"]
            path, stored = find_field(self.schema, field.name) or ([], field)
            is_plain = len(path) == 1 and plain_type(stored.type) == field.type and "extension" not in str(stored.type)
            if chunks and is_plain and _is_all_in_dictionary(max(chunks, key=lambda c: c.total_compressed_size)):
                paths = [chunk.path_in_schema for chunk in chunks if _is_all_in_dictionary(chunk)]
                reader = self._reader(file, dictionaries=paths)
                values = reader.read_row_group(group, self.leaves(field.name), use_threads=False)[0]
                if has_dictionary(values.type) and plain_type(values.type) == field.type:
                    columns[field.name] = values
        return columns


def _byte_range(chunk: pq.ColumnChunkMetaData) -> range:
    start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
    return range(start, start + chunk.total_compressed_size)


def _is_all_in_dictionary(chunk: pq.ColumnChunkMetaData) -> bool:
    """Return whether a chunk's data pages are so small that they can hold only numbers of dictionary entries."""
    if not chunk.has_dictionary_page:
        return False
    data_bytes = chunk.total_compressed_size - (chunk.data_page_offset - chunk.dictionary_page_offset)
    return data_bytes <= 4 * chunk.num_values + _PAGE_HEADER_BYTES


def _leaves_by_name(schema: pa.Schema) -> dict[str, list[int]]:
    """Map each column, and each field within one, to the numbers of its column chunks."""
    by_path, by_name = defaultdict(list), dict[str, list[int]]()
    for number, path in enumerate(leaf for field in schema for leaf in leaf_paths((field.name,), field.type)):
        for depth in range(len(path)):
            by_path[path[: depth + 1]].append(number)
    for path, numbers in by_path.items():
        name = ".".join(path)  # which a column with a dot in its name may share with a struct's field
        if name not in by_name or ((match := find_field(schema, name)) and tuple(match[0]) == path):
            by_name[name] = numbers
    return by_name
