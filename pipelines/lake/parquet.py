"""Reads the footer and the column chunks of one version of one parquet file."""

import io
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from pipelines.core.errors import HeadraceError
from pipelines.lake.listing import DataFile
from pipelines.lake.schema import find_field, leaf_names, select
from pipelines.lake.storage import Stat, Storage, scheme, shown

_MAGIC = b"PAR1"
_TAIL_BYTES = 1024  # enough for the smallest footers; a larger guess would fetch columns that nobody needs
# Arrow's 32-bit offsets overflow at 2 GB, so a row group is decoded in slices.
_SLICE_BYTES = 256 * 2**20
_SLICE_ROWS_WITH_BLOBS = 1024  # a footer understates blobs that repeat


class NotParquet(Exception):
    """The file is of some other kind."""


class _Ranges(io.RawIOBase):
    """A remote file as Arrow sees it. Each read is one byte range, from the disk cache or from storage."""

    def __init__(self, source: "ParquetSource") -> None:
        self._source, self._position = source, 0
        self.fetched: dict[str, bytes] = {}

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._source.file.size)[whence]
        return self._position

    def read_buffer(self, count: int) -> pa.Buffer:
        source, start = self._source, self._position
        self._position = end = min(start + count, source.file.size)
        key = f"{source.identity} {start}-{end}"
        content = source.storage.cache.get(key)
        if content is None and end > start:
            content = self.fetched[key] = source.storage.read(source.url, start, end)  # type: ignore[assignment]
        return pa.py_buffer(content or b"")

    def read(self, size: int = -1) -> bytes:
        return self.read_buffer(size).to_pybytes()


class ParquetSource:
    """Bytes count only once the file is seen, after they were read, to still be the listed version."""

    def __init__(self, storage: Storage, root: str, file: DataFile) -> None:
        self.storage, self.file = storage, file
        self.url = f"{root}/{file.path}"
        self.remote = scheme(root) != "file"
        self.identity = f"{shown(self.url)} {file.size} {file.version}"
        self._lock = threading.Lock()
        self._is_open = False

    def open(self) -> Self:
        """Reads the footer, once. Raises NotParquet for a file of some other kind."""
        with self._lock:
            if not self._is_open:
                with self._opened() as file:
                    self.metadata = self._read_footer(file)
                    self.schema: pa.Schema = self._reader(file).schema_arrow
                self._leaf_names = [leaf for field in self.schema for leaf in leaf_names(field.name, field.type)]
                self._is_open = True
        return self

    def _check_unchanged(self) -> None:
        try:
            change = None if self.storage.stat(self.url) == Stat(*self.file[1:]) else "rewritten"
        except FileNotFoundError:
            change = "removed"
        if change:
            raise HeadraceError(
                f"{shown(self.url)} was {change} after the table was indexed. Restore it, or start a new run."
            )

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        """The open file. Failures are told apart: it has changed, or it is damaged."""
        try:
            with _Ranges(self) if self.remote else pa.OSFile(self.url) as file:
                yield file
        except (OSError, pa.ArrowException) as error:
            self._check_unchanged()
            raise HeadraceError(f"Cannot read {shown(self.url)}: {error}") from None
        except HeadraceError as error:
            if "range" in str(error).lower():  # the object has shrunk
                self._check_unchanged()
            raise
        if not self.remote or file.fetched:
            self._check_unchanged()
        if self.remote and self.file.version:
            for key, content in file.fetched.items():
                self.storage.cache.put(key, content)

    def _read_footer(self, file: Any) -> pq.FileMetaData:
        size = self.file.size
        file.seek(max(0, size - _TAIL_BYTES))
        tail = file.read(_TAIL_BYTES)
        length = int.from_bytes(tail[-8:-4], "little") + 8
        if not tail.endswith(_MAGIC) or length > size:
            file.seek(0)
            raise self._no_footer(file.read(4))
        file.seek(size - length)
        return pq.read_metadata(pa.BufferReader(file.read(max(0, length - len(tail))) + tail))

    def _no_footer(self, head: bytes) -> Exception:
        if head == b"PARE":
            return OSError("it is encrypted")
        if head == _MAGIC or self.file.path.endswith((".parquet", ".parq")):
            return OSError("it has no parquet footer. It is cut short, still being written, or not parquet")
        return NotParquet()

    def _reader(self, file: Any) -> pq.ParquetFile:
        return pq.ParquetFile(
            file,
            metadata=self.metadata,
            pre_buffer=False,
            coerce_int96_timestamp_unit="us",  # Spark's range of years overflows nanoseconds
            page_checksum_verification=True,
        )

    def leaves(self, name: str) -> list[int]:
        """The numbers of the column chunks that store a column."""
        return [leaf for leaf, path in enumerate(self._leaf_names) if f"{path}.".startswith(f"{name}.")]

    def chunks(self, group: int, names: Sequence[str]) -> list[pq.ColumnChunkMetaData]:
        row_group = self.metadata.row_group(group)
        return [row_group.column(leaf) for leaf in sorted({leaf for name in names for leaf in self.leaves(name)})]

    def read(self, group: int, schema: pa.Schema, partition: Mapping[str, pa.Scalar]) -> pa.Table:
        """A row group's columns, in the types of `schema`. A partition key wins over a column of its name."""
        num_rows = self.metadata.row_group(group).num_rows
        stored = [f for f in schema if f.name not in partition and find_field(self.schema, f.name)]
        columns = {name: pa.repeat(partition[name], num_rows) for name in schema.names if name in partition}
        if stored:
            paths = [chunk.path_in_schema for chunk in self.chunks(group, [field.name for field in stored])]
            with self._opened() as file:
                slices = [
                    [select(batch, field) for field in stored]
                    for batch in self._reader(file).iter_batches(
                        self._slice_rows(group, stored), [group], paths, use_threads=False
                    )
                ]
                columns |= {f.name: pa.chunked_array([s[i] for s in slices], f.type) for i, f in enumerate(stored)}
                if sum(len(arrays[0]) for arrays in slices) != num_rows:
                    raise OSError(f"row group {group} does not hold the {num_rows} rows that its footer declares")
        arrays = [columns[f.name] if f.name in columns else pa.nulls(num_rows, f.type) for f in schema]
        return pa.table(arrays, names=schema.names)

    def _slice_rows(self, group: int, fields: list[pa.Field]) -> int:
        size = sum(chunk.total_uncompressed_size for chunk in self.chunks(group, [f.name for f in fields]))
        rows = max(1, self.metadata.row_group(group).num_rows * _SLICE_BYTES // max(size, _SLICE_BYTES))
        return min(rows, _SLICE_ROWS_WITH_BLOBS) if any("binary" in str(f.type) for f in fields) else rows
