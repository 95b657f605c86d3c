"""Reads the footer and the column chunks of one version of one parquet file."""

import json
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from headrace.errors import HeadraceError, cure_for, first_line
from headrace.lake.column_mapping import ColumnMapping, renamed_batch, renamed_schema
from headrace.lake.file_stats import stat_on_disk
from headrace.lake.listing import DATA_NAME, DataFile
from headrace.lake.remote_file import RemoteFile
from headrace.lake.schema import find_field, has_dictionary, leaves_by_name, needs_no_conversion, plain_type, select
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
_READ_BEGUN = "closed BufferReader"  # see `ParquetFile.check`


class NotParquet(Exception):
    """The file is not parquet, and neither its name nor its first bytes say that it should be."""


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
        """Read the footer, once, into `metadata`, `schema` and `group_rows`. Raises NotParquet for another format."""
        with self._lock:
            if not self.footer_bytes:
                with self._open_file() as file:
                    self.metadata = self._read_footer(file)
                    self.schema: pa.Schema = renamed_schema(self._reader(file).schema_arrow, self.column_mapping)
                self._leaves, self._checked_leaves = leaves_by_name(self.schema), set[int]()
                self.group_rows = [self.metadata.row_group(n).num_rows for n in range(self.metadata.num_row_groups)]
                self.footer_bytes = self.metadata.serialized_size
        return self

    def close(self) -> None:
        """Let go of the footer, which for a wide table takes megabytes. `open` reads it again."""
        with self._lock:
            if self.footer_bytes:
                del self.metadata, self.schema, self.group_rows, self._leaves
                vars(self).pop("_checksum_bytes", None)
                self.footer_bytes = 0

    def _check_unchanged(self) -> None:
        if not self.remote and stat_on_disk(self.url) == (self.size, self.version):
            return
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
            with self._remote_file() if self.remote else pa.OSFile(os.fsencode(self.url)) as file:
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

    def _remote_file(self) -> RemoteFile:
        return RemoteFile(self.storage, self.url, Stat(self.size, self.version), self.identity)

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
            if length > len(tail):
                file.seek(size - length)
                tail = file.read(length - len(tail)) + tail
            reader = pq.ParquetReader()  # `pq.read_metadata` costs Python for each of the file's columns
            reader.open(pa.BufferReader(tail), arrow_extensions_enabled=True)
            _ = reader.column_paths  # raises for a name that is not UTF-8
            return reader.metadata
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

    def leaves(self, *names: str) -> list[int]:
        """Return the ascending numbers of the column chunks that store these columns, if the file has them."""
        return sorted({leaf for name in names for leaf in self._leaves.get(name, ())})

    def check(self, names: Iterable[str]) -> None:
        """Raise if the footer's entry for a chunk of these columns is damaged or encrypted.

        pyarrow 27 would abort the process on a look at such an entry. But it raises while it plans a read of them all,
        so this plans one, from a source of the right size that has been closed, and lets it fail at the first byte.
        """
        leaves = [leaf for leaf in self.leaves(*names) if leaf not in self._checked_leaves]
        if not leaves:
            return
        groups = [group for group, rows in enumerate(self.group_rows) if rows]
        try:
            with pa.BufferReader(pa.foreign_buffer(0, self.size)) as nothing:
                reader = self._reader(nothing, pre_buffer=True)
            list(reader.iter_batches(1, groups, leaves, use_threads=False))
        except (OSError, ValueError, pa.ArrowException) as error:
            if _READ_BEGUN not in str(error):
                raise self._unreadable(error) from None
        self._checked_leaves.update(leaves)

    def chunks(self, groups: Iterable[int], names: Sequence[str]) -> Iterator[list[pq.ColumnChunkMetaData]]:
        """Yield the metadata of these columns' chunks, in the file's order, for each of some row groups with rows."""
        self.check(names)
        stored = pq.ParquetSchema(self.metadata)  # `metadata.schema` makes a cycle, which would outlive `close`
        leaves = self.leaves(*names)
        types = [stored.column(leaf).physical_type for leaf in leaves]
        for group in groups:
            chunks = list(map(self.metadata.row_group(group).column, leaves))
            if [chunk.physical_type for chunk in chunks] != types:  # `statistics` would abort
                raise self._unreadable(OSError("its footer gives a column two types, so it is damaged"))
            yield chunks

    def statistics(self, name: str) -> Iterator[pq.Statistics | None]:
        """Yield each row group's statistics, if it has any, of a column that one chunk stores."""
        each = self.chunks([group for group, rows in enumerate(self.group_rows) if rows], [name])
        return (next(each)[0].statistics if rows else None for rows in self.group_rows)

    def stored_bytes(self, groups: list[int], names: Sequence[str]) -> list[int]:
        """Return the uncompressed size of these columns in each row group, less any checksums that Headrace wrote."""
        sizes = [sum(chunk.total_uncompressed_size for chunk in own) for own in self.chunks(groups, names)]
        if not groups or self._checksum_bytes is None:
            return sizes
        return (sizes - self._checksum_bytes[groups][:, self.leaves(*names)].sum(axis=1)).tolist()

    @cached_property
    def _checksum_bytes(self) -> np.ndarray | None:
        if not (text := (self.metadata.metadata or {}).get(CHECKSUM_BYTES.encode())):
            return None
        try:
            sizes = np.array(json.loads(text), np.int64)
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
        return self.read_groups([group], schema, constants, keep_dictionaries=keep_dictionaries)

    def read_groups(
        self,
        groups: Sequence[int],
        schema: pa.Schema,
        constants: Mapping[str, pa.Scalar],
        *,
        keep_dictionaries: bool = False,
    ) -> pa.Table:
        """As `read`, for several row groups end to end. `keep_dictionaries` acts only on a single one."""
        num_rows = sum(self.group_rows[group] for group in groups)
        stored = [f for f in schema if f.name not in constants and find_field(self.schema, f.name)]
        columns = {name: pa.repeat(constants[name], num_rows) for name in schema.names if name in constants}
        if names := [field.name for field in stored]:
            self.check(names)
            with self._open_file() as file:
                if self.remote:
                    file.expect(_byte_range(chunk) for own in self.chunks(groups, names) for chunk in own)
                if keep_dictionaries and len(groups) == 1:
                    columns |= self._read_dictionaries(file, groups[0], stored)
                if rest := [field for field in stored if field.name not in columns]:
                    columns |= self._read_in_slices(file, groups, rest)
        arrays = [columns[f.name] if f.name in columns else pa.nulls(num_rows, f.type) for f in schema]
        return pa.table(arrays, names=schema.names)

    def _check_rows(self, group: int, rows: int) -> None:
        if rows != (declared := self.group_rows[group]):
            raise OSError(f"row group {group} does not hold the {declared} rows that its footer declares")

    def _read_in_slices(self, file: Any, groups: Sequence[int], fields: list[pa.Field]) -> dict[str, pa.ChunkedArray]:
        """Arrow could read across row groups, but then one with a wrong number of rows would shift the next."""
        names, has_blobs = [field.name for field in fields], any("binary" in str(field.type) for field in fields)
        reader, leaves, slices = self._reader(file), self.leaves(*names), list[list[pa.Array]]()
        is_settled = None  # whether Arrow gives the columns just as they are wanted
        for group, chunks in zip(groups, self.chunks(groups, names), strict=True):
            size, rows_read = sum(chunk.total_uncompressed_size for chunk in chunks), 0
            rows = max(1, self.group_rows[group] * _SLICE_BYTES // max(size, _SLICE_BYTES))
            rows = min(rows, _SLICE_ROWS_WITH_BLOBS) if has_blobs else rows
            for batch in reader.iter_batches(rows, [group], leaves, use_threads=False):
                named = renamed_batch(batch, self.column_mapping)
                if is_settled is None:
                    is_settled = all(needs_no_conversion(named.schema, field) for field in fields)
                slices.append([named.column(f.name) if is_settled else select(named, f) for f in fields])
                rows_read += batch.num_rows
            self._check_rows(group, rows_read)
        return {f.name: pa.chunked_array([s[i] for s in slices], f.type) for i, f in enumerate(fields)}

    def _read_dictionaries(self, file: Any, group: int, fields: list[pa.Field]) -> dict[str, pa.ChunkedArray]:
        """Read those columns whose text or bytes are all in a dictionary, and which need no other conversion."""
        columns = {}
        for field in fields:
            if pa.types.is_primitive(field.type):
                continue
            chunks = [
                chunk for chunk in next(self.chunks([group], [field.name])) if chunk.physical_type == "BYTE_ARRAY"
            ]
            path, stored = find_field(self.schema, field.name) or ([], field)
            is_plain = len(path) == 1 and plain_type(stored.type) == field.type and "extension" not in str(stored.type)
            if chunks and is_plain and _is_all_in_dictionary(max(chunks, key=lambda c: c.total_compressed_size)):
                paths = [chunk.path_in_schema for chunk in chunks if _is_all_in_dictionary(chunk)]
                reader = self._reader(file, dictionaries=paths)
                values = reader.read_row_group(group, self.leaves(field.name), use_threads=False)[0]
                if has_dictionary(values.type) and plain_type(values.type) == field.type:
                    self._check_rows(group, len(values))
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
