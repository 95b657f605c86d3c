"""Resizes pixels with a filter of OpenCV's or of Pillow's, and keeps a window of the result.

A filter is one of `cv2.INTER_*`, or `ANTIALIASED` plus one of Pillow's `Resampling`. Those widen when they shrink an
image, and are what torchvision and timm use.
"""

import cv2
import numpy as np
from PIL import Image

from headrace.errors import BadRow
from headrace.kernel import jpeg, resampling

ANTIALIASED = 100
ANTIALIASED_LINEAR, ANTIALIASED_CUBIC = ANTIALIASED + Image.Resampling.BILINEAR, ANTIALIASED + Image.Resampling.BICUBIC

_MOST_RESIZED_PIXELS = 2**25  # a very thin image that would have more is resized only inside its window
_WEIGHT_ONE = 2048


def resize(
    pixels: np.ndarray, size: tuple[int, int], interpolation: int, out: np.ndarray, corner: tuple[int, int] = (0, 0)
) -> None:
    """Resizes H×W×3 pixels to the height and width `size`, and fills `out` from the top and left `corner` of that."""
    (height, width), (top, left) = size, corner
    window = slice(top, top + out.shape[0]), slice(left, left + out.shape[1])
    if size != out.shape[:2] and height * width > _MOST_RESIZED_PIXELS:
        if interpolation != cv2.INTER_LINEAR:
            raise BadRow(f"it is too thin to resize: that gives {width}×{height} pixels")
        out[:] = resized_window(pixels, size, (top, left, *out.shape[:2]))
    elif interpolation >= ANTIALIASED:
        pillow_filter = Image.Resampling(interpolation - ANTIALIASED)
        if not (resampling.rounds_as_pillow() and resampling.resample(pixels, size, pillow_filter, out, corner)):
            out[:] = resampling.by_pillow(pixels, size, pillow_filter)[window]
    elif size == out.shape[:2]:
        cv2.resize(pixels, (width, height), dst=out, interpolation=interpolation)
    else:
        out[:] = cv2.resize(pixels, (width, height), interpolation=interpolation)[window]


def kernel_filters(interpolation: np.ndarray, sources: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """For each resize from N×2 `sources` to `sizes`, the filter with which `jpeg.render` gives what `resize` does."""
    filters = np.full(len(sizes), jpeg.NO_FILTER)
    if (interpolation >= ANTIALIASED).any() and resampling.rounds_as_pillow():
        filters[interpolation == ANTIALIASED_LINEAR] = jpeg.ANTIALIASED_BILINEAR
        filters[interpolation == ANTIALIASED_CUBIC] = jpeg.ANTIALIASED_BICUBIC
        filters[sizes[:, 0] * sizes[:, 1] > _MOST_RESIZED_PIXELS] = jpeg.NO_FILTER
    is_bilinear = (interpolation == cv2.INTER_LINEAR) & jpeg.resizes_as_opencv()
    filters[is_bilinear | (sources == sizes).all(axis=1)] = jpeg.BILINEAR
    return filters


def _taps(source: int, resized: int, first: int, count: int, *, is_column: bool) -> tuple[np.ndarray, np.ndarray]:
    """The two source samples of each output along one axis, and their weights. Both are 2×count."""
    centres = ((first + np.arange(count) + 0.5) * (1 / (resized / source)) - 0.5).astype(np.float32)
    before = np.floor(centres)
    shares = centres - before
    if is_column:
        shares[(before < 0) | (before >= source - 1)] = 0
    samples = np.clip(before.astype(np.int64) + np.arange(2)[:, None], 0, source - 1)
    return samples, np.rint(np.stack([1 - shares, shares]) * _WEIGHT_ONE).astype(np.int32)


def resized_window(pixels: np.ndarray, size: tuple[int, int], window: tuple[int, ...]) -> np.ndarray:
    """Only the top, left, height and width `window` of OpenCV's bilinear resize, as `kernel/src/resize.c` makes it."""
    top, left, height, width = window
    rows, row_weights = _taps(pixels.shape[0], size[0], top, height, is_column=False)
    columns, column_weights = _taps(pixels.shape[1], size[1], left, width, is_column=True)
    neighbours = pixels[rows[:, :, None, None], columns]  # 2×height×2×width×3
    along_rows = (neighbours * column_weights[:, :, None]).sum(axis=2) >> 4
    return (((along_rows * row_weights[:, :, None, None]) >> 16).sum(axis=0) + 2 >> 2).astype(np.uint8)
