"""Calls the kernel's antialiased resize, which gives Pillow's pixels in a fraction of its time."""

from functools import cache

import numpy as np
from PIL import Image

from headrace.kernel import library

_FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC)


def by_pillow(pixels: np.ndarray, size: tuple[int, int], pillow_filter: int) -> np.ndarray:
    """Along the rows first. Left to itself, Pillow orders its two passes differently in each version."""
    narrow = Image.fromarray(pixels).resize((size[1], len(pixels)), pillow_filter)
    return np.asarray(narrow.resize(size[::-1], pillow_filter))


def resample(
    pixels: np.ndarray, size: tuple[int, int], pillow_filter: int, out: np.ndarray, corner: tuple[int, int]
) -> bool:
    """Does what `images.resize.resize` does, and returns True, unless it declines. Ask `rounds_as_pillow` first."""
    if pillow_filter not in _FILTERS or pixels.strides[1:] != (3, 1):
        return False
    assert pixels.dtype == out.dtype == np.uint8 and pixels.shape[2] == out.shape[2] == 3 and pixels.size
    assert all(0 <= start < start + kept <= side for start, kept, side in zip(corner, out.shape, size, strict=False))
    axes, done = np.array([pixels.shape[:2], size, corner, out.shape[:2]], np.int32).T.copy(), np.zeros(1, bool)
    is_cubic = pillow_filter == Image.Resampling.BICUBIC
    library.call("resample", pixels.ctypes.data, pixels.strides[0], axes, is_cubic, out, done)
    return bool(done[0])


@cache
def rounds_as_pillow() -> bool:
    """Whether there is a kernel, and this machine's Pillow rounds as it does. Pillow-SIMD does not."""
    if not library.find():
        return False
    noise, out = np.random.default_rng(0).integers(0, 256, (40, 96, 3), np.uint8), np.empty((61, 37, 3), np.uint8)
    return all(
        resample(noise, (61, 37), kind, out, (0, 0)) and np.array_equal(out, by_pillow(noise, (61, 37), kind))
        for kind in _FILTERS
    )
