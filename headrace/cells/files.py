"""Finds the files in a column of bytes, of paths or of Hugging Face's structs, without copying their bytes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.cells import downloads
from headrace.cells.paths import FileVersions, NamedFiles
from headrace.errors import BadRow, HeadraceError
from headrace.lake.index import Index
from headrace.lake.schema import type_name
from headrace.lake.source import Source
from headrace.samples.rows import Rows, blobs
from headrace.samples.stage_clock import timing

# Structs that may hold bytes or a path are searched for paths only where that is cheap: in small tables or small rows.
_SEARCHED_BYTES, _SEARCHED_ROW_BYTES = 64 * 2**20, 2048


def embeds_bytes(kind: pa.DataType) -> bool:
    """Whether cells of this type may hold a file's bytes."""
    return kind == pa.large_binary() or _part_type(kind, "bytes") == pa.large_binary()


def holds_files(kind: pa.DataType) -> bool:
    """Whether cells of this type hold files or name them."""
    return embeds_bytes(kind) or pa.large_string() in (kind, _part_type(kind, "path"))


def _part_type(kind: pa.DataType, name: str) -> pa.DataType | None:
    return kind.field(name).type if pa.types.is_struct(kind) and name in kind.names else None


class FileCells:
    """Reads the cells of one column. `role` is the column's key in `data.columns`, which messages quote."""

    def __init__(self, field: pa.Field, files: NamedFiles, role: str) -> None:
        self.column, self._type, self._files, self._role = field.name, field.type, files, role
        self._begins_with_paths: bool | None = None
        if not self._can_read():
            raise HeadraceError(f"data.columns.{role}={field.name} holds {type_name(field.type)}. {self._advice()}")

    def _can_read(self) -> bool:
        return holds_files(self._type)

    def _advice(self) -> str:
        return f"Name a column of {self._files.kind.noun} files: their bytes, their paths, or Hugging Face's structs."

    def one_by_one(self, rows: Rows) -> Iterator[memoryview | BadRow]:
        """Yields each row's file, or why it has none. Of the files that paths name, it holds only a few at a time."""
        cells, count = self._found(rows), self._files.storage.threads
        for start in range(0, len(cells), count):
            yield from self._fetched(cells[start : start + count])

    @property
    def _may_have_paths(self) -> bool:
        return self._type != pa.large_binary() and holds_files(self._type)

    def names_files(self, index: Index) -> bool:
        """A guess at whether a table's cells are paths. Structs that may hold bytes go by the first row group."""
        if not (self._may_have_paths and embeds_bytes(self._type)):
            return self._may_have_paths
        if self._begins_with_paths is None:
            size, rows = index.column("bytes")[0], index.column("rows")[0]
            self._begins_with_paths = size < min(_SEARCHED_BYTES, _SEARCHED_ROW_BYTES * rows) and bool(
                self.paths(Rows.of(Source(index.only([self.column]), self._files.storage).read(0)))
            )
        return self._begins_with_paths

    def named_paths(self, rows: Rows) -> tuple[NamedFiles, list[str]]:
        """The `paths` of these rows, with what fetches them."""
        return self._files, self.paths(rows) if self._may_have_paths else []

    def file_versions(self, index: Index) -> FileVersions | None:
        """The state of the files that a split's cells name, or None if they name none."""
        if not self._may_have_paths:
            return None
        reader, sizes = Source(index.only([self.column]), self._files.storage), index.column("bytes")
        is_searched = sizes < _SEARCHED_ROW_BYTES * index.column("rows")
        is_searched |= not embeds_bytes(self._type) or sizes.sum() < _SEARCHED_BYTES
        groups = (Rows.of(reader.read(group)) for group in np.flatnonzero(is_searched).tolist())
        return self._files.versions(path for rows in groups for path in self.paths(rows))

    def paths(self, rows: Rows) -> list[str]:
        """The paths that would be fetched for these rows."""
        return [cell for cell in self._found(rows) if isinstance(cell, str)]

    def _found(self, rows: Rows) -> list[Any]:
        """What each cell holds, or else its path, or else None."""
        return rows.map(self.column, self._layout)

    def _layout(self, column: pa.Array, places: np.ndarray) -> list[Any]:
        """As `_found`, for the wanted rows of one row group."""
        if pa.types.is_struct(self._type):
            return _of_structs(column, places)
        return blobs(column, places) if self._type == pa.large_binary() else _paths(column, places)

    def _fetched(self, cells: list[Any]) -> list[Any]:
        """The cells, with each path's file in its place."""
        if paths := {place: cell for place, cell in enumerate(cells) if isinstance(cell, str)}:
            with timing("storage"):
                for place, cell in zip(paths, downloads.fetch(self._files, list(paths.values())), strict=True):
                    cells[place] = cell
        return [BadRow(f"it has no {self._role}") if cell is None else cell for cell in cells]


def _paths(column: pa.Array, places: np.ndarray) -> list[Any]:
    return [path or None for path in column.take(places).to_pylist()]


def _of_structs(column: pa.Array, places: np.ndarray) -> list[Any]:
    """Reads Hugging Face's struct: its `bytes`, or its `path` where there are none."""
    fields = dict(zip(column.type.names, column.flatten(), strict=True))
    values = blobs(fields["bytes"], places) if embeds_bytes(column.type) else [None] * len(places)
    if "path" not in fields or all(values):
        return values
    return [value or path for value, path in zip(values, _paths(fields["path"], places), strict=True)]
