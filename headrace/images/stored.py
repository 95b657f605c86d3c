"""Reads the headers of many images at once: those of ordinary JPEGs in the kernel, and the others one by one."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from headrace.errors import BadRow
from headrace.images.cells import EmbeddedCells
from headrace.images.codecs.decode import Cell, StoredImage
from headrace.images.codecs.depth import BitDepth
from headrace.kernel import jpeg, library


class StoredImages(Sequence[StoredImage]):
    """The images of those cells whose headers are good. Without `fast`, the kernel takes none of them.

    `places` has each image's offset among the cells, and `sizes` its upright height and width. `bad` says why each
    other cell is bad, by place. `files` is None if the kernel takes no image.
    """

    def __init__(self, cells: Sequence[Cell], *, max_pixels: int, fast: bool, depth: BitDepth | None = None) -> None:
        self._cells, self._open = cells, partial(StoredImage, max_pixels=max_pixels, fast=fast, depth=depth)
        files, sizes = None, np.zeros((len(cells), 2), np.int64)
        if fast and library.find():
            files = cells.files if isinstance(cells, EmbeddedCells) else jpeg.Files.of(list(cells))
            sizes = jpeg.read_sizes(files)
        pixels = sizes[:, 0] * sizes[:, 1]
        is_taken = (pixels > 0) & (pixels <= max_pixels)

        self.bad: dict[int, str] = {}
        self._opened: dict[int, StoredImage] = {}
        for place in np.flatnonzero(~is_taken).tolist():
            try:
                self._opened[place] = self._open(cells[place])
            except BadRow as error:
                self.bad[place] = str(error)
        if self._opened:
            sizes[list(self._opened)] = [(image.height, image.width) for image in self._opened.values()]
        self.places = np.delete(np.arange(len(cells)), list(self.bad))
        self.sizes = sizes[self.places]
        self.files = files.only(is_taken)[self.places] if files and is_taken.any() else None

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, number: Any) -> Any:
        place = self.places.item(number)
        return self._opened.get(place) or self._open(self._cells[place])
