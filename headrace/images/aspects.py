"""The shapes of images, from their headers, by which rows may be put in buckets."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from headrace.errors import BadRow
from headrace.images.codecs.decode import Cell, StoredImage
from headrace.images.codecs.depth import BitDepth

PARTS = 720_720  # of 1, in which every usual ratio is a whole number


def upright_sizes(cells: Iterable[Cell], max_pixels: int, depth: BitDepth) -> np.ndarray:
    """The height and width of each image, N×2, or zeros where its header is bad."""
    sizes = []
    for cell in cells:
        sizes.append((0, 0))
        with suppress(BadRow):
            image = StoredImage(cell, max_pixels=max_pixels, fast=True, depth=depth)
            sizes[-1] = image.height, image.width
    return np.array(sizes, np.int64).reshape(-1, 2)


def in_parts(sizes: np.ndarray) -> np.ndarray:
    """Each width over its height, as a number of `PARTS`."""
    ratios = sizes[:, 1] / np.maximum(sizes[:, 0], 1)
    return np.minimum(np.rint(ratios * PARTS), 2**31 - 1).astype(np.int64)
