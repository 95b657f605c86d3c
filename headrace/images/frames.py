"""Lets the frames of a clip pass through the transforms as images do."""

from collections.abc import Iterator

import numpy as np

from headrace.errors import BadRow
from headrace.images.codecs.decode import UPRIGHT, Box, as_stored, cut
from headrace.images.views import StoredImages


class Frames(StoredImages):
    """So many frames of one stored height and width, which `pixels` decodes in order, each when it is asked for."""

    def __init__(self, pixels: Iterator[np.ndarray], count: int, size: tuple[int, int], orientation: int) -> None:
        self._pixels, self._orientation, self._size = pixels, orientation, size[::-1] if orientation > 4 else size
        self.places, self.sizes, self.files, self.bad = np.arange(count), np.tile(self._size, (count, 1)), None, {}

    def crop(self, number: int, box: Box, shrink: int, out: np.ndarray | None = None) -> np.ndarray:
        """A region of the next frame. `Views` asks for each once, in order."""
        if self.bad:
            raise BadRow("an earlier frame is bad")
        return UPRIGHT[self._orientation](cut(next(self._pixels), as_stored(box, self._orientation, *self._size)))

    def next_whole(self) -> np.ndarray:
        return self.crop(0, (0, 0, *self._size), 1)
