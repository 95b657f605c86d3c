"""Finds the images in a column, in any of the layouts that writers use, without copying their bytes."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.background import helper_threads
from headrace.errors import BadRow, HeadraceError
from headrace.images.codecs.decode import Cell
from headrace.images.paths import FileVersions, ImageFiles
from headrace.kernel import library
from headrace.kernel.columns import is_number
from headrace.kernel.jpeg import ENTRY_POINT_BYTES, Files
from headrace.lake import tensors
from headrace.lake.index import Index
from headrace.lake.schema import is_list, tensor_shape, type_name
from headrace.lake.source import Source
from headrace.samples.rows import Rows, blobs
from headrace.samples.stage_clock import timing

_SPARK_FIELDS = {"height", "width", "nChannels", "data"}
# Structs that may hold bytes or a path are searched for paths only where that is cheap: in small tables or small rows.
_SEARCHED_BYTES, _SEARCHED_ROW_BYTES = 64 * 2**20, 2048


class EmbeddedCells(Sequence[Cell]):
    """Cells whose `files` lie in their column. Python objects are made only if asked for: the kernel needs none."""

    def __init__(self, files: Files, make_list: Callable[[], list[Cell]]) -> None:
        self.files, self._list = files, cache(make_list)

    def __len__(self) -> int:
        return len(self.files.lengths)

    def __getitem__(self, place: Any) -> Any:
        return self._list()[place]


class CellReader:
    """Reads the cells of one image column. The layout is chosen once, from the column's type.

    Each layout's method takes a column and the wanted rows of it, and gives for each a `Cell`, a path or None.
    """

    def __init__(self, field: pa.Field, files: ImageFiles, role: str, shape: tuple[int, ...] | None) -> None:
        self.column, self._files, self._role = field.name, files, role
        self._shape = shape or tensor_shape(field)
        self._axes = layout.axes if (layout := tensors.layout_of(field)) and not shape else ""
        kind, list_depth = field.type, 0
        while is_list(kind):
            kind, list_depth = kind.value_type, list_depth + 1
        fields = {f.name: f.type for f in kind} if pa.types.is_struct(kind) else {}
        has_shape = list_depth > 1 or bool(self._shape)
        has_bytes_or_path = fields.get("bytes") == pa.large_binary() or fields.get("path") == pa.large_string()
        if tensors.is_ragged(field):
            self._layout = self._ragged
        elif list_depth and is_number(kind) and has_shape:
            self._layout = self._arrays
        elif not list_depth and kind == pa.large_binary():
            self._layout = self._bytes
        elif not list_depth and kind == pa.large_string():
            self._layout = self._paths
        elif not list_depth and fields.keys() >= _SPARK_FIELDS:
            self._layout = self._spark
        elif not list_depth and has_bytes_or_path:
            self._layout = self._hugging_face
        else:
            raise HeadraceError(
                f"data.columns.{role}={field.name} holds {type_name(field.type)}. Name a column of image bytes, "
                "paths, image structs or arrays; for flat arrays set data.image_shape=[height,width,channels]."
            )
        self._embeds_in_struct = self._layout == self._hugging_face and fields.get("bytes") == pa.large_binary()
        self.embeds_files = self._embeds_in_struct or (self._layout == self._bytes and not self._shape)

    def file_versions(self, index: Index) -> FileVersions | None:
        """The state of the files that a split's cells name, or None if they name none."""
        if self._layout not in (self._paths, self._hugging_face):
            return None
        reader, sizes = Source(index.only([self.column]), self._files.storage), index.column("bytes")
        is_searched = sizes < _SEARCHED_ROW_BYTES * index.column("rows")
        is_searched |= not self._embeds_in_struct or sizes.sum() < _SEARCHED_BYTES
        groups = (Rows.of(reader.read(group)) for group in np.flatnonzero(is_searched).tolist())
        cells = (cell for rows in groups for cell in rows.map(self.column, self._layout))
        return self._files.versions(cell for cell in cells if isinstance(cell, str))

    def __call__(self, rows: Rows) -> Sequence[Cell]:
        """Returns each row's encoded bytes or pixels, or a BadRow."""
        if not (self.embeds_files and library.find()):
            return self._list(rows)
        chunks = rows.chunks(self.column)
        if self._embeds_in_struct:
            chunks = [chunk.flatten()[chunk.type.get_field_index("bytes")] for chunk in chunks]
        addresses, lengths = rows.spans(chunks)
        lengths = np.maximum(lengths, 0)
        if self._embeds_in_struct and not lengths.all():  # a row may have a path instead
            return self._list(rows)
        files = Files(addresses, lengths, rows.hint_addresses(ENTRY_POINT_BYTES), rows)
        return EmbeddedCells(files, partial(self._list, rows))

    def _list(self, rows: Rows) -> list[Cell]:
        """Makes every cell. Images stored as paths are fetched in threads."""
        cells = rows.map(self.column, self._layout)
        if paths := {place: cell for place, cell in enumerate(cells) if isinstance(cell, str)}:
            with timing("storage"), helper_threads(self._files.storage.threads) as pool:
                for place, cell in zip(paths, pool.map(self._files.fetch, paths.values()), strict=True):
                    cells[place] = cell
        return [BadRow(f"it has no {self._role}") if cell is None else cell for cell in cells]

    def _bytes(self, column: pa.Array, places: np.ndarray) -> list[Any]:
        values = blobs(column, places)
        if not self._shape:
            return values
        return [None if value is None else _shaped(np.frombuffer(value, np.uint8), self._shape) for value in values]

    def _paths(self, column: pa.Array, places: np.ndarray) -> list[Any]:
        return [path or None for path in column.take(places).to_pylist()]

    def _hugging_face(self, column: pa.Array, places: np.ndarray) -> list[Any]:
        """Reads Hugging Face's image struct: its `bytes`, or its `path` where there are none."""
        fields = dict(zip(column.type.names, column.flatten(), strict=True))
        stored, absent = fields.get("bytes"), [None] * len(places)
        values = blobs(stored, places) if stored is not None and stored.type == pa.large_binary() else absent
        if "path" not in fields or all(values):
            return values
        return [value or path for value, path in zip(values, self._paths(fields["path"], places), strict=True)]

    def _spark(self, column: pa.Array, places: np.ndarray) -> list[Any]:
        """Reads Spark's image struct: raw BGR(A), with a height of -1 for a file that Spark could not decode."""
        fields = dict(zip(column.type.names, column.flatten(), strict=True))
        shapes = zip(*(fields[name].take(places).to_pylist() for name in ("height", "width", "nChannels")), strict=True)
        cells: list[Any] = []
        for data, shape in zip(blobs(fields["data"], places), shapes, strict=True):
            pixels = _shaped(np.frombuffer(data, np.uint8), shape) if data and None not in shape else None
            in_colour = isinstance(pixels, np.ndarray) and shape[2] in (3, 4)
            cells.append(pixels[:, :, [2, 1, 0, 3][: shape[2]]] if in_colour else pixels)  # type: ignore[index]
        return cells

    def _arrays(self, column: pa.Array, places: np.ndarray) -> list[Any]:
        return [self._array(column[place].values, self._shape) for place in places.tolist()]

    def _ragged(self, column: pa.Array, places: np.ndarray) -> list[Any]:
        data, shapes = column.flatten()
        return [self._array(data[n].values, tuple(shapes[n].as_py() or ())) for n in places.tolist()]

    def _array(self, values: pa.Array | None, declared: tuple[int, ...] | None) -> Cell | None:
        """Turns one cell's list of numbers, flat or nested, into an array of pixels."""
        if values is None or not len(values):
            return None
        shape = [len(values)]
        while is_list(values.type):
            lengths = pa.compute.list_value_length(values).unique().to_pylist()
            if len(lengths) != 1 or not lengths[0]:
                return BadRow("its array's rows differ in length")
            shape.append(lengths[0])
            values = values.flatten()
        if values.null_count:
            return BadRow("its array has null pixels")
        pixels = _shaped(values.to_numpy(), declared or tuple(shape))
        if isinstance(pixels, np.ndarray) and sorted(self._axes) == sorted("hwc"[: pixels.ndim]):
            return pixels.transpose([self._axes.index(axis) for axis in "hwc"[: pixels.ndim]])
        return pixels


def _shaped(flat: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | BadRow:
    if min(shape) < 1 or math.prod(shape) != flat.size:
        return BadRow(f"its {flat.size} values do not fill the shape {list(shape)}")
    return flat.reshape(shape)
