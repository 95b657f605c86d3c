"""Reads a column that has a list of images in each row, as one long column of images."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.cells.files import holds_files
from headrace.cells.paths import NamedFiles
from headrace.images.cells import CellReader
from headrace.images.codecs.decode import Cell
from headrace.lake.schema import is_list
from headrace.order.draws import Keys, derive
from headrace.samples import buffers
from headrace.samples.base import RowFailure
from headrace.samples.rows import Rows, list_lengths

_PICTURED_IMAGES = 4


def holds_lists(kind: pa.DataType) -> bool:
    return is_list(kind) and (holds_files(kind.value_type) or pa.types.is_struct(kind.value_type))


class ListReader(CellReader):
    """Gives the cells of all rows' lists, end to end. A null list has none."""

    def __init__(self, field: pa.Field, files: NamedFiles, role: str, shape: tuple[int, ...] | None) -> None:
        super().__init__(pa.field(field.name, field.type.value_type), files, role, shape)

    def _items(self, rows: Rows) -> Rows:
        return Rows.of(pa.table({self.column: rows.column(self.column).flatten()}))

    def __call__(self, rows: Rows) -> Sequence[Cell]:
        return self._cells(items) if len(items := self._items(rows)) else []

    def paths(self, rows: Rows) -> list[str]:
        return super().paths(items) if len(items := self._items(rows)) else []


class Lists:
    """Which row each of the images belongs to, given the length of each row's list."""

    def __init__(self, counts: np.ndarray) -> None:
        self.offsets = np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)
        self.places = np.repeat(np.arange(len(counts)), counts)
        self._numbers = np.arange(len(self.places)) - self.offsets[self.places]  # in their lists

    @classmethod
    def of(cls, rows: Rows, column: str) -> "Lists":
        return cls(np.array(rows.map(column, lambda lists, wanted: list_lengths(lists)[wanted].tolist()), np.int64))

    def keys(self, of_rows: Keys) -> Keys:
        return derive(of_rows[self.places], "image", self._numbers)

    def bad_rows(self, bad_images: dict[int, str]) -> dict[int, str]:
        """A row is bad for the first of its images that is."""
        return {
            self.places.item(image): f"at item {self._numbers[image]} of its list, {bad_images[image]}"
            for image in sorted(bad_images, reverse=True)
        }

    @contextmanager
    def failures_by_row(self) -> Iterator[None]:
        """Makes a transform's failure on an image name that image's row."""
        try:
            yield
        except RowFailure as error:
            raise RowFailure(self.places.item(error.place), error.setting, str(error)) from error

    def by_row(self, images: np.ndarray) -> np.ndarray:
        """An object for each row, K×H×W×3. So a row can be replaced or left out like any other, until `joined`."""
        each = np.full(len(self.offsets) - 1, None)
        for place, own in enumerate(np.split(images, self.offsets[1:-1])):
            each[place] = own
        return each


def joined(each: Any, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """The rows' images end to end, and the N+1 offsets between the rows. Padding is None, and has no image."""
    lists = Lists(np.array([0 if own is None else len(own) for own in each], np.int64))
    out = buffers.empty((len(lists.places), *size, 3), np.uint8)
    if len(out):
        np.concatenate([own for own in each if own is not None], out=out)
    return out, lists.offsets


def side_by_side(images: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """The first few images of each row as one picture, on white."""
    counts = np.minimum(np.diff(offsets), _PICTURED_IMAGES)
    rows = np.full((len(counts), counts.max(initial=1), *images.shape[1:]), 255, np.uint8)
    for row, first, count in zip(rows, offsets, counts, strict=False):
        row[:count] = images[first : first + count]
    return np.concatenate(list(rows.swapaxes(0, 1)), axis=2)
