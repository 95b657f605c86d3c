"""Arithmetic on the colours of contiguous uint8 RGB pixels, in place: in the kernel, or to the same levels in NumPy."""

import numpy as np

from headrace.kernel import library

_FACTOR_BITS, _TURN_BITS = 10, 15


def _fixed(factor: float) -> int:
    return min(round(factor * 2**_FACTOR_BITS), 2**15 - 1)


def _move(image: np.ndarray, base: np.ndarray | int, factor: float) -> None:
    image[:] = np.clip(base + ((image.astype(np.int32) - base) * _fixed(factor) >> _FACTOR_BITS), 0, 255)


def _in_kernel(name: str, image: np.ndarray, *arguments: int) -> bool:
    if takes := bool(library.find()) and image.flags.c_contiguous:
        assert image.dtype == np.uint8 and image.shape[-1] == 3 and image.flags.writeable
        library.call(name, image, image.size // 3, *arguments)
    return takes


def stretch(image: np.ndarray, base: int, factor: float) -> None:
    """Multiplies each level's distance from `base`."""
    if not _in_kernel("stretch", image, base, _fixed(factor)):
        _move(image, base, factor)


def saturate(image: np.ndarray, factor: float) -> None:
    """Multiplies each level's distance from its pixel's grey."""
    if not _in_kernel("saturate", image, _fixed(factor)):
        _move(image, (image @ np.array([[77], [150], [29]], np.int32) + 128) >> 8, factor)


def turn_hue(image: np.ndarray, turns: float) -> None:
    turn = round(turns * 2**_TURN_BITS) % 2**_TURN_BITS
    if _in_kernel("turn_hue", image, turn):
        return
    red, green, blue = levels = np.moveaxis(image, -1, 0).astype(np.int32)
    top, chroma = levels.max(axis=0), np.ptp(levels, axis=0)
    hue = np.select([top == red, top == green], [green - blue, 2 * chroma + blue - red], 4 * chroma + red - green)
    hue += ((24 * chroma * turn >> 16) + 1) >> 1
    for channel in range(3):
        angle = (hue + (5 - 2 * channel) * chroma) % np.maximum(6 * chroma, 1)
        image[..., channel] = top - np.clip(np.minimum(angle, 4 * chroma - angle), 0, chroma)


def normalize(images: np.ndarray, scales: np.ndarray, shifts: np.ndarray, out: np.ndarray) -> None:
    """Writes N×H×W×3 images to `out` as float32 N×3×H×W. This one needs the kernel."""
    count, height, width, _ = images.shape
    assert images.dtype == np.uint8 and images.shape[3] == 3 and out.shape == (count, 3, height, width)
    assert scales.dtype == shifts.dtype == out.dtype == np.float32
    library.call("normalize", images, count, height * width, scales, shifts, out)
