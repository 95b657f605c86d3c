"""The fast path's operations: crops, resizes, flips, padding and cutout.

Each makes its random draws for many images at once, from one key for each image.
The draws have the distributions of albumentations' own, though not the same numbers.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import cv2
import numpy as np

from headrace.images.boxes import clipped, extent
from headrace.order.draws import Keys, uniform

Sizes = np.ndarray  # N×2: height, width
Regions = np.ndarray  # N×4: top, left, height, width
Colour = tuple[int, int, int]

_CROP_ATTEMPTS = 10
_SMALL_IMAGE_BYTES = 2**16


class TransformError(Exception):
    """A transform failed on one image. `place` is its offset among the images that were passed in."""

    def __init__(self, place: int, reason: str) -> None:
        super().__init__(reason)
        self.place = place


class Op(ABC):
    """One operation of the fast path. Given the same keys, `apply` and `move` make the same draws."""

    @abstractmethod
    def apply(self, images: np.ndarray, keys: Keys) -> np.ndarray:
        """Turns N×H×W×3 images into N×H'×W'×3. An operation that keeps the size may work in place."""

    def size_after(self, size: tuple[int, int] | None) -> tuple[int, int] | None:
        """Returns the output's height and width, given the input's. None, for either, means unknown."""
        return size

    @property
    def moves_boxes(self) -> bool:
        """Whether `move` does to boxes what albumentations would."""
        return True

    def move(self, corners: np.ndarray, sizes: Sizes, keys: Keys) -> tuple[np.ndarray, Sizes]:
        """Returns where N×M×4 box corners (xyxy pixels) end up, and the images' new sizes."""
        raise NotImplementedError


def _crop_boxes(corners: np.ndarray, regions: Regions) -> np.ndarray:
    """Moves box corners into the coordinates of each image's region, and clips them to it."""
    return clipped(corners - extent(regions[:, :2]), regions[:, 2:])


def _sizes(images: np.ndarray) -> Sizes:
    return np.tile(images.shape[1:3], (len(images), 1))


def _integers_up_to(largest: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Turns uniform draws in [0, 1) into uniform integers from 0 to `largest`, inclusive."""
    return ((largest + 1) * draws).astype(np.int64)


@dataclass(frozen=True)
class Crop(Op):
    """Crops to a fixed size, at a random offset or in the centre."""

    height: int
    width: int
    random: bool

    def regions(self, sizes: Sizes, keys: Keys) -> Regions:
        """Returns the part of each image that is kept. Raises TransformError if an image is too small."""
        room = sizes - (self.height, self.width)
        if (too_small := np.flatnonzero(room.min(axis=1) < 0)).size:
            height, width = sizes[too_small[0]]
            raise TransformError(
                too_small[0], f"a crop of {self.width}×{self.height} does not fit in {width}×{height} pixels"
            )
        corners = _integers_up_to(room, uniform(keys, 2)) if self.random else room // 2
        return np.hstack([corners, sizes - room])

    def apply(self, images: np.ndarray, keys: Keys) -> np.ndarray:
        regions = self.regions(_sizes(images), keys)
        count, height, width, _ = images.shape
        rows = images.reshape(count, height, width * 3)
        windows = np.lib.stride_tricks.sliding_window_view(rows, (self.height, self.width * 3), axis=(1, 2))
        return windows[np.arange(count), regions[:, 0], regions[:, 1] * 3].reshape(count, self.height, self.width, 3)

    def size_after(self, size: tuple[int, int] | None) -> tuple[int, int]:
        return self.height, self.width

    def move(self, corners: np.ndarray, sizes: Sizes, keys: Keys) -> tuple[np.ndarray, Sizes]:
        regions = self.regions(sizes, keys)
        return _crop_boxes(corners, regions), regions[:, 2:]


@dataclass(frozen=True)
class Resize(Op):
    """Resizes to a fixed height and width or, if `size` is an integer, so that the shorter side has that length."""

    size: tuple[int, int] | int
    interpolation: int

    def regions(self, sizes: Sizes, keys: Keys) -> Regions:
        """Returns the part of each image that is resized: all of it, unless a subclass crops."""
        return np.hstack([np.zeros_like(sizes), sizes])

    def sizes(self, sizes: Sizes) -> Sizes:
        """Returns the output size for each input size."""
        if isinstance(self.size, int):
            return np.rint(sizes * (self.size / sizes.min(axis=1, keepdims=True))).astype(np.int64)
        return np.tile(self.size, (len(sizes), 1))

    def apply(self, images: np.ndarray, keys: Keys) -> np.ndarray:
        height, width = self.sizes(_sizes(images))[0].tolist()
        out = np.empty((len(images), height, width, 3), np.uint8)
        for image, target, (y, x, h, w) in zip(images, out, self.regions(_sizes(images), keys).tolist(), strict=True):
            cv2.resize(image[y : y + h, x : x + w], (width, height), dst=target, interpolation=self.interpolation)
        return out

    def size_after(self, size: tuple[int, int] | None) -> tuple[int, int] | None:
        if not isinstance(self.size, int):
            return self.size
        return tuple(self.sizes(np.array([size]))[0].tolist()) if size else None

    def move(self, corners: np.ndarray, sizes: Sizes, keys: Keys) -> tuple[np.ndarray, Sizes]:
        regions = self.regions(sizes, keys)
        resized = self.sizes(regions[:, 2:])
        return _crop_boxes(corners, regions) * extent(resized / regions[:, 2:]), resized


@dataclass(frozen=True)
class BoxSafeCrop(Resize):
    """Resizes a random region that holds every box. It must be the first operation."""

    corners: np.ndarray | None = None  # the N×M×4 boxes of the images at hand, which `Augmenter.draw` supplies

    def regions(self, sizes: Sizes, keys: Keys) -> Regions:
        assert self.corners is not None
        yx = self.corners[:, :, [1, 0, 3, 2]]
        has_boxes = ~np.isnan(yx[:, :, :1]).all(axis=1)
        top_left = np.where(has_boxes, np.fmin.reduce(yx[:, :, :2], axis=1, initial=np.inf), 0)
        bottom_right = np.where(has_boxes, np.fmax.reduce(yx[:, :, 2:], axis=1, initial=0), sizes)
        draws = uniform(keys, 4)
        starts = (top_left * draws[:, :2]).astype(np.int64)
        ends = (bottom_right + (sizes - bottom_right) * draws[:, 2:]).astype(np.int64)
        return np.hstack([starts, np.maximum(ends - starts, 1)])


@dataclass(frozen=True)
class RandomResizedCrop(Resize):
    """Resizes a random region. `scale` bounds its share of the image's area, and `ratio` its width over its height."""

    scale: tuple[float, float]
    ratio: tuple[float, float]

    def regions(self, sizes: Sizes, keys: Keys) -> Regions:
        """Places the first of ten drawn shapes that fits, or else takes the centre at the nearest allowed ratio."""
        draws = uniform(keys, 2 + 2 * _CROP_ATTEMPTS)
        areas = sizes.prod(axis=1, keepdims=True) * np.interp(draws[:, 2::2], (0, 1), self.scale)
        ratios = np.exp(np.interp(draws[:, 3::2], (0, 1), np.log(self.ratio)))
        shapes = np.rint(np.sqrt(np.stack([areas / ratios, areas * ratios], axis=2))).astype(np.int64)
        fits = ((shapes > 0) & (shapes <= sizes[:, None])).all(axis=2)
        drawn = shapes[np.arange(len(sizes)), fits.argmax(axis=1)]
        largest_allowed = np.stack([sizes[:, 1] / self.ratio[0], sizes[:, 0] * self.ratio[1]], axis=1)
        centred = np.clip(np.rint(largest_allowed).astype(np.int64), 1, sizes)
        return np.where(
            fits.any(axis=1, keepdims=True),
            np.hstack([_integers_up_to(sizes - drawn, draws[:, :2]), drawn]),
            np.hstack([(sizes - centred) // 2, centred]),
        )


def mirror(images: np.ndarray, places: np.ndarray, *, horizontal: bool) -> None:
    """Flips some of N×H×W×3 images in place."""
    if horizontal and len(places) > 16 and images[0].nbytes < _SMALL_IMAGE_BYTES:  # flip them as one tall image
        tall = images[places].reshape(-1, images.shape[2], 3)
        images[places] = cv2.flip(tall, 1).reshape(-1, *images.shape[1:])
    else:
        for place in places:
            cv2.flip(images[place], int(horizontal), dst=images[place])


@dataclass(frozen=True)
class Flip(Op):
    """Mirrors each image with probability `p`."""

    horizontal: bool
    p: float

    def chosen(self, keys: Keys) -> np.ndarray:
        """Returns a mask of the images that are flipped."""
        return uniform(keys, 1)[:, 0] < self.p

    def apply(self, images: np.ndarray, keys: Keys) -> np.ndarray:
        mirror(images, np.flatnonzero(self.chosen(keys)), horizontal=self.horizontal)
        return images

    def move(self, corners: np.ndarray, sizes: Sizes, keys: Keys) -> tuple[np.ndarray, Sizes]:
        axis = [0, 2] if self.horizontal else [1, 3]
        mirrored = corners.copy()
        mirrored[:, :, axis] = (extent(sizes) - corners)[:, :, axis[::-1]]
        return np.where(self.chosen(keys)[:, None, None], mirrored, corners), sizes


@dataclass(frozen=True)
class Pad(Op):
    """Adds fixed margins, and pads an image that is smaller than `least` evenly on both sides up to that size."""

    margins: tuple[int, int, int, int]  # top, bottom, left, right
    least: tuple[int, int]  # height, width
    border_mode: int
    fill: Colour

    def margins_for(self, height: int, width: int) -> list[int]:
        """Returns the top, bottom, left and right margins for an image of this size."""
        rows, columns = max(0, self.least[0] - height), max(0, self.least[1] - width)
        centring = (rows // 2, rows - rows // 2, columns // 2, columns - columns // 2)
        return np.add(self.margins, centring).tolist()

    def apply(self, images: np.ndarray, keys: Keys) -> np.ndarray:
        count, height, width, _ = images.shape
        top, bottom, left, right = self.margins_for(height, width)
        out = np.empty((count, height + top + bottom, width + left + right, 3), np.uint8)
        for image, target in zip(images, out, strict=True):
            cv2.copyMakeBorder(image, top, bottom, left, right, self.border_mode, dst=target, value=self.fill)
        return out

    def size_after(self, size: tuple[int, int] | None) -> tuple[int, int] | None:
        if not size:
            return None
        top, bottom, left, right = self.margins_for(*size)
        return size[0] + top + bottom, size[1] + left + right

    @property
    def moves_boxes(self) -> bool:
        return self.border_mode == cv2.BORDER_CONSTANT  # a mirrored border repeats boxes

    def move(self, corners: np.ndarray, sizes: Sizes, keys: Keys) -> tuple[np.ndarray, Sizes]:
        margins = np.array([self.margins_for(*size) for size in sizes.tolist()])
        return corners + extent(margins[:, ::2]), sizes + margins[:, ::2] + margins[:, 1::2]


@dataclass(frozen=True)
class Cutout(Op):
    """Paints random rectangles (holes) on each image with probability `p`.

    `holes`, `heights` and `widths` are ranges. Sides are in pixels if the heights reach 1, else shares of the image.
    """

    holes: tuple[int, int]
    heights: tuple[float, float]
    widths: tuple[float, float]
    fill: Colour
    p: float

    @property
    def moves_boxes(self) -> bool:
        return False  # albumentations drops the boxes that holes hide

    def apply(self, images: np.ndarray, keys: Keys) -> np.ndarray:
        fewest, most = self.holes
        size = np.array(images.shape[1:3])
        draws = uniform(keys, 2 + 4 * most)
        counts = np.where(draws[:, 0] < self.p, fewest + _integers_up_to(np.array(most - fewest), draws[:, 1]), 0)
        places, holes = np.nonzero(np.arange(most) < counts[:, None])
        draws = draws[:, 2:].reshape(len(keys), most, 4)[places, holes]
        smallest, largest = np.transpose([self.heights, self.widths])
        if self.heights[1] >= 1:
            smallest, largest = np.minimum(smallest, size).astype(np.int64), np.minimum(largest, size).astype(np.int64)
            shapes = smallest + _integers_up_to(largest - smallest, draws[:, :2])
        else:
            shapes = np.minimum((size * (smallest + (largest - smallest) * draws[:, :2])).astype(np.int64), size)
        corners = _integers_up_to(size - shapes, draws[:, 2:])
        fill = self.fill[0] if len(set(self.fill)) == 1 else np.array(self.fill, np.uint8)
        for place, top, left, bottom, right in np.column_stack([places, corners, corners + shapes]).tolist():
            images[place, top:bottom, left:right] = fill
        return images
