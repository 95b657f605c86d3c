"""Finds the images in a column, in any of the layouts that writers use, without copying their bytes."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.cells.files import FileCells, embeds_bytes, holds_files
from headrace.cells.paths import FileKind, NamedFiles
from headrace.errors import BadRow
from headrace.images.codecs.decode import Cell
from headrace.images.codecs.pillow import may_be_image
from headrace.kernel import library
from headrace.kernel.columns import is_number
from headrace.kernel.jpeg import ENTRY_POINT_BYTES, Files
from headrace.lake import tensors
from headrace.lake.schema import is_list, tensor_shape
from headrace.samples.rows import Rows, blobs

_SPARK_FIELDS = {"height", "width", "nChannels", "data"}
_MOST_PIXEL_BYTES, _MOST_OTHER_BYTES = 8, 16 * 2**20  # of a file: uncompressed 16-bit RGBA, and its metadata


def image_files(max_pixels: int) -> FileKind:
    most_bytes = _MOST_PIXEL_BYTES * max_pixels + _MOST_OTHER_BYTES
    return FileKind("image", may_be_image, most_bytes, f"any image within data.max_pixels={max_pixels}")


class EmbeddedCells(Sequence[Cell]):
    """Cells whose `files` lie in their column. Python objects are made only if asked for: the kernel needs none."""

    def __init__(self, files: Files, make_list: Callable[[], list[Cell]]) -> None:
        self.files, self._list = files, cache(make_list)

    def __len__(self) -> int:
        return len(self.files.lengths)

    def __getitem__(self, place: Any) -> Any:
        return self._list()[place]


class CellReader(FileCells):
    """Reads the cells of one image column: files, or pixels in a layout that is chosen once, from the column's type.

    Each such layout's method takes a column and the wanted rows of it, and gives for each a `Cell` or None.
    """

    def __init__(self, field: pa.Field, files: NamedFiles, role: str, shape: tuple[int, ...] | None) -> None:
        self._shape = shape or tensor_shape(field)
        self._axes = layout.axes if (layout := tensors.layout_of(field)) and not shape else ""
        kind, list_depth = field.type, 0
        while is_list(kind):
            kind, list_depth = kind.value_type, list_depth + 1
        self._of_pixels: Callable[[pa.Array, np.ndarray], list[Any]] | None = None
        if tensors.is_ragged(field):
            self._of_pixels = self._ragged
        elif list_depth and is_number(kind) and (list_depth > 1 or self._shape):
            self._of_pixels = self._arrays
        elif field.type == pa.large_binary() and self._shape:
            self._of_pixels = self._raw
        elif pa.types.is_struct(field.type) and set(kind.names) >= _SPARK_FIELDS:
            self._of_pixels = self._spark
        super().__init__(field, files, role)
        self.embeds_files = not self._of_pixels and embeds_bytes(field.type)

    def _can_read(self) -> bool:
        return bool(self._of_pixels) or holds_files(self._type)

    def _advice(self) -> str:
        return (
            "Name a column of image bytes, paths, image structs or arrays; for flat arrays set "
            "data.image_shape=[height,width,channels]."
        )

    def _layout(self, column: pa.Array, places: np.ndarray) -> list[Any]:
        return (self._of_pixels or super()._layout)(column, places)

    def __call__(self, rows: Rows) -> Sequence[Cell]:
        """Returns each row's encoded bytes or pixels, or a BadRow."""
        return self._cells(rows)

    def _cells(self, rows: Rows) -> Sequence[Cell]:
        if not (self.embeds_files and library.find()):
            return self._list(rows)
        chunks, is_struct = rows.chunks(self.column), pa.types.is_struct(self._type)
        if is_struct:
            chunks = [chunk.flatten()[chunk.type.get_field_index("bytes")] for chunk in chunks]
        addresses, lengths = rows.spans(chunks)
        lengths = np.maximum(lengths, 0)
        if is_struct and not lengths.all():  # a row may have a path instead
            return self._list(rows)
        files = Files(addresses, lengths, rows.hint_addresses(ENTRY_POINT_BYTES), rows)
        return EmbeddedCells(files, partial(self._list, rows))

    def _list(self, rows: Rows) -> list[Cell]:
        return self._fetched(self._found(rows))

    def _raw(self, column: pa.Array, places: np.ndarray) -> list[Any]:
        assert self._shape
        values = blobs(column, places)
        return [None if value is None else _shaped(np.frombuffer(value, np.uint8), self._shape) for value in values]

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
