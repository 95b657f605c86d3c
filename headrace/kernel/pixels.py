"""Arithmetic on uint8 pixels, mostly in place: in the kernel, or to the same levels in NumPy or Pillow."""

import zlib
from collections.abc import Sequence

import numpy as np
from PIL import Image

from headrace.kernel import library

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)  # the kinds of change in recolour.c

_FACTOR_BITS, _TURN_BITS = 10, 15
_FRACTION_BITS, _WEIGHT_BITS = 7, 16  # of a blur
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}  # Pillow's, by the number of channels


def _suits_kernel(image: np.ndarray) -> bool:
    assert image.dtype == np.uint8 and image.shape[2:] == (3,) and image.size and image.flags.writeable
    return bool(library.find()) and image.flags.c_contiguous


def recolour(images: Sequence[np.ndarray], kinds: np.ndarray, amounts: np.ndarray) -> None:
    """Makes K changes, in order, to each of N images of one size. `kinds` and `amounts` are N×K.

    The amount is a factor on each level's distance from black, from the image's mean grey or from its pixel's grey.
    For the hue, it is a share of the circle.
    """
    assert kinds.shape == amounts.shape == (len(images), kinds.shape[1])
    factors = np.minimum(np.rint(amounts * 2**_FACTOR_BITS), 2**15 - 1)
    fixed = np.where(kinds == HUE, np.rint(amounts * 2**_TURN_BITS) % 2**_TURN_BITS, factors)
    changes = np.dstack([kinds, fixed]).astype(np.int16, order="C")
    if all(_suits_kernel(image) and image.shape == images[0].shape for image in images):
        addresses = np.array([image.ctypes.data for image in images], np.uintp)
        library.call("recolour", len(images), addresses, images[0].size // 3, changes, kinds.shape[1])
        return
    for image, own in zip(images, changes.tolist(), strict=True):
        for kind, amount in own:
            if kind == HUE:
                _turn_hue(image, amount)
            else:
                base = _base(image, kind)
                image[:] = np.clip(base + ((image.astype(np.int32) - base) * amount >> _FACTOR_BITS), 0, 255)


def _base(image: np.ndarray, kind: int) -> np.ndarray | int:
    """The level that a change leaves as it is."""
    if kind == SATURATION:
        return (image @ np.array([[77], [150], [29]], np.int32) + 128) >> 8
    if kind == CONTRAST:
        count = image.size // 3
        return (int(image.sum(axis=(0, 1), dtype=np.int64) @ [299, 587, 114]) + 500 * count) // (1000 * count)
    return 0


def _turn_hue(image: np.ndarray, turn: int) -> None:
    red, green, blue = levels = np.moveaxis(image, -1, 0).astype(np.int32)
    top, chroma = levels.max(axis=0), np.ptp(levels, axis=0)
    hue = np.select([top == red, top == green], [green - blue, 2 * chroma + blue - red], 4 * chroma + red - green)
    hue += ((24 * chroma * turn >> 16) + 1) >> 1
    for channel in range(3):
        angle = (hue + (5 - 2 * channel) * chroma) % np.maximum(6 * chroma, 1)
        image[..., channel] = top - np.clip(np.minimum(angle, 4 * chroma - angle), 0, chroma)


def blur(image: np.ndarray, across: np.ndarray, down: np.ndarray) -> None:
    """Blurs with an odd number of symmetric weights in each direction, which sum to 1. The edges are mirrored."""
    across, down = map(_pair_weights, (across, down))
    if _suits_kernel(image):
        done = np.zeros(1, bool)
        library.call("blur", image, *image.shape[:2], len(across) - 1, across, len(down) - 1, down, done)
        if done[0]:
            return
    levels = _blur_down(image.transpose(1, 0, 2).astype(np.uint32) << _FRACTION_BITS, across)
    levels = _blur_down(levels.transpose(1, 0, 2), down)
    image[:] = np.minimum((levels + 2 ** (_FRACTION_BITS - 1)) >> _FRACTION_BITS, 255)


def _pair_weights(weights: np.ndarray) -> np.ndarray:
    """As `Weights` in blur.c. They are rounded as running sums, so that the total stays 1."""
    halves = weights[len(weights) // 2 :]
    totals = np.rint((np.cumsum(halves) - halves[0] / 2) * 2**_WEIGHT_BITS).astype(np.uint16)
    totals[1:] -= totals[:-1].copy()
    return totals


def _blur_down(levels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    radius, height = len(weights) - 1, len(levels)
    padded = np.pad(levels, [(radius, radius), (0, 0), (0, 0)], "reflect")
    sums = np.full(levels.shape, (radius + 1) // 2, np.uint32)
    for step, weight in enumerate(weights.tolist()):
        sums += (padded[radius - step :][:height] + padded[radius + step :][:height]) * weight >> _WEIGHT_BITS
    return sums


def unfilter(rows: np.ndarray, width: int, channels: int) -> np.ndarray:
    """Returns the first `width` pixels of a PNG's inflated rows, as H×W×`channels`. Each filter must be known."""
    count, stride = rows.shape
    assert rows.dtype == np.uint8 and 1 <= channels <= 4 and 0 < width * channels < stride
    if not library.find():  # Pillow undoes filters only as it inflates, so it gets the rows in a stream's wrapping
        mode, stream = _MODES[channels], zlib.compress(rows[:, : 1 + width * channels].tobytes(), level=0)
        return np.atleast_3d(np.asarray(Image.frombytes(mode, (width, count), stream, "zip", mode)))
    out = np.empty((1 + count, width + 3, channels), np.uint8)
    out[0] = 0
    library.call("unfilter", rows, count, stride, width, channels, out, out.strides[0])
    return out[1:, :width]


def normalize(images: np.ndarray, scales: np.ndarray, shifts: np.ndarray, out: np.ndarray) -> None:
    """Writes N×H×W×3 images to `out` as float32 N×3×H×W. This one needs the kernel."""
    count, height, width, _ = images.shape
    assert images.dtype == np.uint8 and images.shape[3] == 3 and out.shape == (count, 3, height, width)
    assert scales.dtype == shifts.dtype == out.dtype == np.float32
    library.call("normalize", images, count, height * width, scales, shifts, out)
