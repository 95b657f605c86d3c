"""Changes to the colours or the pose of one uint8 H×W×3 image, in place, from which RandAugment and its like choose.

Each takes the image and an amount, and means what the function of that name means in torchvision or timm. The results
differ from theirs only by rounding.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from headrace.kernel import pixels

Adjustment = Callable[[np.ndarray, float], object]

_LEVELS = np.arange(256)
_SMOOTHING = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]]) / 13
_UNCHANGED = np.pad([[1]], 1)
_ROUND_DOWN = -0.499  # as the libraries do, whereas OpenCV rounds to the nearest
_BLUR_REACH = 3.5  # in standard deviations; taps further out change no level


def _look_up(image: np.ndarray, table: np.ndarray) -> None:
    """`table` has 256 levels, or 256×3 with a column for each channel."""
    cv2.LUT(image, np.ascontiguousarray(table, np.uint8).reshape(1, 256, -1), dst=image)


def identity(image: np.ndarray, amount: float) -> None:
    pass


def invert(image: np.ndarray, amount: float) -> None:
    np.invert(image, out=image)


@dataclass(frozen=True)
class Recolour:
    """An adjustment that `pixels.recolour` makes. That can make several, to many images, in one call."""

    kind: int

    def __call__(self, image: np.ndarray, amount: float) -> None:
        pixels.recolour([image], np.array([[self.kind]]), np.array([[amount]]))


brightness, contrast = Recolour(pixels.BRIGHTNESS), Recolour(pixels.CONTRAST)
saturation, hue = Recolour(pixels.SATURATION), Recolour(pixels.HUE)


def sharpness(image: np.ndarray, factor: float) -> None:
    kernel = (factor * _UNCHANGED + (1 - factor) * _SMOOTHING).astype(np.float32)
    image[1:-1, 1:-1] = cv2.filter2D(image, -1, kernel, delta=_ROUND_DOWN)[1:-1, 1:-1]


def posterize(image: np.ndarray, bits: float) -> None:
    image &= np.uint8(0xFF00 >> min(8, max(0, int(bits))) & 0xFF)


def solarize(image: np.ndarray, threshold: float) -> None:
    if threshold <= 255:
        image ^= cv2.threshold(image, math.ceil(threshold) - 1, 255, cv2.THRESH_BINARY)[1]


def solarize_add(image: np.ndarray, added: float) -> None:
    _look_up(image, np.where(_LEVELS < 128, np.minimum(_LEVELS + int(added), 255), _LEVELS))


def autocontrast(image: np.ndarray, amount: float) -> None:
    lowest, highest = (extreme(extreme(image, axis=0), axis=0).astype(np.int64) for extreme in (np.min, np.max))
    stretched = (_LEVELS[:, None] - lowest) * 255 // np.maximum(highest - lowest, 1)
    _look_up(image, np.where(highest > lowest, np.clip(stretched, 0, 255), _LEVELS[:, None]))


def equalize(image: np.ndarray, amount: float) -> None:
    histograms = [cv2.calcHist([image], [channel], None, [256], [0, 256]).ravel() for channel in range(3)]
    counts = np.stack(histograms, axis=1).astype(np.int64)
    below = np.cumsum(counts, axis=0) - counts
    step = (below * (counts > 0)).max(axis=0) // 255  # the brightest level's own pixels do not count
    levelled = np.minimum((below + step // 2) // np.maximum(step, 1), 255)
    _look_up(image, np.where(step > 0, levelled, _LEVELS[:, None]))


def gaussian_blur(image: np.ndarray, sigma: float, most_taps: tuple[int, int]) -> None:
    """`most_taps` is the kernel's size across and down."""
    taps = [min(most, 2 * int(_BLUR_REACH * sigma + 0.5) + 1) for most in most_taps]
    pixels.blur(image, *(cv2.getGaussianKernel(count, sigma).ravel() for count in taps))


# A pose maps an output's (x, y) to the input's, given an amount and the image's height and width.
Pose = Callable[[float, int, int], list[list[float]]]


def shear_x(slope: float, height: int, width: int) -> list[list[float]]:
    return [[1, slope, slope / 2], [0, 1, 0]]


def shear_y(slope: float, height: int, width: int) -> list[list[float]]:
    return [[1, 0, 0], [slope, 1, slope / 2]]


def shift_x(pixels: float, height: int, width: int) -> list[list[float]]:
    return [[1, 0, pixels], [0, 1, 0]]


def shift_y(pixels: float, height: int, width: int) -> list[list[float]]:
    return [[1, 0, 0], [0, 1, pixels]]


def rotate(degrees: float, height: int, width: int) -> list[list[float]]:
    return cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), -degrees, 1)


@dataclass(frozen=True)
class Warp:
    """The adjustment that takes an image to a pose."""

    pose: Pose
    interpolation: int  # cv2.INTER_*
    fill: tuple[int, int, int]

    def __call__(self, image: np.ndarray, amount: float) -> None:
        height, width, _ = image.shape
        matrix, flags = np.array(self.pose(amount, height, width), float), self.interpolation | cv2.WARP_INVERSE_MAP
        cv2.warpAffine(image.copy(), matrix, (width, height), image, flags, cv2.BORDER_CONSTANT, self.fill)
