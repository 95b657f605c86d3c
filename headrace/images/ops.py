"""The fast path's operations on geometry: crops, resizes, flips and padding. `pixel_ops.py` has the others.

Each makes its random draws for many images at once, from one key for each image.
The draws have the distributions of the libraries' own, though not the same numbers.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import cv2
import numpy as np

from headrace.images.annotations import Annotations
from headrace.images.boxes import Boxes
from headrace.images.geometry import Geometry, Regions, Sizes, whole
from headrace.images.resize import resize
from headrace.order.draws import Keys, derive, uniform
from headrace.samples.base import RowFailure

Colour = tuple[int, int, int]

SHAPE_ATTEMPTS = 10
EXTREME_SIZES = np.array([[1, 2**20], [2**20, 1]])  # what becomes of these two bounds what becomes of any image
_SMALL_IMAGE_BYTES = 2**16


class Op(ABC):
    """One operation of the fast path. Given the same keys, `apply` and `geometry` make the same draws."""

    can_be_followed = True  # whether `geometry` says all that its transform would do to boxes and masks
    seconds = 0.0  # a guess at the cost for each pixel, beyond a copy

    @abstractmethod
    def apply(self, images: np.ndarray, keys: Keys) -> np.ndarray:
        """Turns N×H×W×3 images into N×H'×W'×3. An operation that keeps the size may work in place."""

    def sizes(self, sizes: Sizes) -> Sizes:
        """Returns the output size for each input size."""
        return sizes

    def geometry(self, sizes: Sizes, keys: Keys) -> Geometry | None:
        """Returns what becomes of images of these sizes, or None if nothing in them moves."""
        return None

    def given(self, annotations: Annotations) -> "Op":
        """The operation to run on images with these annotations, if its draws depend on them."""
        return self


def _sizes(images: np.ndarray) -> Sizes:
    return np.tile(images.shape[1:3], (len(images), 1))


def integers_up_to(largest: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Turns uniform draws in [0, 1) into uniform integers from 0 to `largest`, inclusive."""
    return ((largest + 1) * draws).astype(np.int64)


def drawn_shapes(sizes: Sizes, draws: np.ndarray, scale: tuple[float, float], ratio: tuple[float, float]) -> np.ndarray:
    """N×K×2 sides, from N×2K draws. `scale` bounds their share of an image, and `ratio` the second over the first."""
    areas = sizes.prod(axis=1, keepdims=True) * np.interp(draws[:, ::2], (0, 1), scale)
    ratios = np.exp(np.interp(draws[:, 1::2], (0, 1), np.log(ratio)))
    return np.rint(np.sqrt(np.stack([areas / ratios, areas * ratios], axis=2))).astype(np.int64)


@dataclass(frozen=True)
class Crop(Op):
    """Crops to a fixed size, at a random offset or in the centre."""

    height: int
    width: int
    random: bool
    rounds_to_even: bool = False  # an odd margin, as torchvision does. albumentations rounds it down

    def regions(self, sizes: Sizes, keys: Keys) -> Regions:
        """Returns the part of each image that is kept. Raises RowFailure if an image is too small."""
        room = sizes - (self.height, self.width)
        if (too_small := np.flatnonzero(room.min(axis=1) < 0)).size:
            height, width = sizes[place := too_small[0]]
            reason = f"a crop of {self.width}×{self.height} does not fit in {width}×{height} pixels"
            raise RowFailure(place, "A crop", reason)
        centred = np.rint(room / 2).astype(np.int64) if self.rounds_to_even else room // 2
        corners = integers_up_to(room, uniform(keys, 2)) if self.random else centred
        return np.hstack([corners, sizes - room])

    def apply(self, images: np.ndarray, keys: Keys) -> np.ndarray:
        regions = self.regions(_sizes(images), keys)
        count, height, width, _ = images.shape
        rows = images.reshape(count, height, width * 3)
        windows = np.lib.stride_tricks.sliding_window_view(rows, (self.height, self.width * 3), axis=(1, 2))
        return windows[np.arange(count), regions[:, 0], regions[:, 1] * 3].reshape(count, self.height, self.width, 3)

    def sizes(self, sizes: Sizes) -> Sizes:
        return np.tile((self.height, self.width), (len(sizes), 1))

    def geometry(self, sizes: Sizes, keys: Keys) -> Geometry:
        return Geometry.of(self.regions(sizes, keys))


@dataclass(frozen=True)
class Resize(Op):
    """Resizes to a fixed height and width. A subclass may read `size` in another way."""

    size: tuple[int, int] | int
    interpolation: int | tuple[int, ...]  # a filter of `resize.py`, or several to draw one from

    @property
    def least_size(self) -> tuple[int, int]:
        """A height and a width that every result reaches."""
        return tuple(self.sizes(EXTREME_SIZES).min(axis=0).tolist())

    def filters(self, keys: Keys) -> np.ndarray:
        if isinstance(self.interpolation, int):
            return np.full(len(keys), self.interpolation)
        draws = uniform(derive(keys, "filter"), 1)[:, 0]
        return np.array(self.interpolation)[(draws * len(self.interpolation)).astype(np.int64)]

    def regions(self, sizes: Sizes, keys: Keys) -> Regions:
        """Returns the part of each image that is resized: all of it, unless a subclass crops."""
        return whole(sizes)

    def sizes(self, sizes: Sizes) -> Sizes:
        return np.tile(self.size, (len(sizes), 1))

    def apply(self, images: np.ndarray, keys: Keys) -> np.ndarray:
        height, width = self.sizes(_sizes(images))[0].tolist()
        out = np.empty((len(images), height, width, 3), np.uint8)
        jobs = np.column_stack([self.regions(_sizes(images), keys), self.filters(keys)]).tolist()
        for image, target, (y, x, h, w, interpolation) in zip(images, out, jobs, strict=True):
            resize(image[y : y + h, x : x + w], (height, width), interpolation, target)
        return out

    def geometry(self, sizes: Sizes, keys: Keys) -> Geometry:
        regions = self.regions(sizes, keys)
        return Geometry.of(regions, self.sizes(regions[:, 2:]))


@dataclass(frozen=True)
class ResizeSides(Resize):
    """Brings the shorter side to `size`, unless the longer would pass `longest`. It rounds down, as torchvision does.

    With a `size` of 0, the longer side is brought to `longest`.
    """

    longest: int | None = None

    def sizes(self, sizes: Sizes) -> Sizes:
        if self.size:
            sizes = sizes * self.size // sizes.min(axis=1, keepdims=True)
        if self.longest:
            longer = sizes.max(axis=1, keepdims=True)
            sizes = np.where((longer > self.longest) | (not self.size), sizes * self.longest // longer, sizes)
        return np.maximum(sizes, 1)


@dataclass(frozen=True)
class ResizeToFrame(Resize):
    """Keeps the aspect ratio, and makes an image just fit inside a frame of `size`, or with `covers` just cover it."""

    covers: bool

    def sizes(self, sizes: Sizes) -> Sizes:
        scales = (np.max if self.covers else np.min)(np.divide(self.size, sizes), axis=1, keepdims=True)
        return np.maximum(np.rint(sizes * scales).astype(np.int64), 1)


@dataclass(frozen=True)
class BoxSafeCrop(Resize):
    """Resizes a random region that holds every box. It must be the first operation."""

    corners: np.ndarray | None = None  # the N×M×4 boxes of the images at hand

    def given(self, annotations: Annotations) -> "BoxSafeCrop":
        assert isinstance(annotations, Boxes)
        return replace(self, corners=annotations.corners[annotations.places])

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
        draws = uniform(keys, 2 + 2 * SHAPE_ATTEMPTS)
        shapes = drawn_shapes(sizes, draws[:, 2:], self.scale, self.ratio)
        fits = np.asarray(((shapes > 0) & (shapes <= sizes[:, None])).all(axis=2))
        drawn = shapes[np.arange(len(sizes)), fits.argmax(axis=1)]
        largest_allowed = np.stack([sizes[:, 1] / self.ratio[0], sizes[:, 0] * self.ratio[1]], axis=1)
        centred = np.clip(np.rint(largest_allowed).astype(np.int64), 1, sizes)
        return np.where(
            fits.any(axis=1, keepdims=True),
            np.hstack([integers_up_to(sizes - drawn, draws[:, :2]), drawn]),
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

    def geometry(self, sizes: Sizes, keys: Keys) -> Geometry:
        flips = self.chosen(keys)[:, None] & (not self.horizontal, self.horizontal)
        return replace(Geometry.of(whole(sizes)), flips=flips)


@dataclass(frozen=True)
class Pad(Op):
    """Adds fixed margins, and pads an image that is smaller than `least` evenly on both sides up to that size."""

    margins: tuple[int, int, int, int]  # top, bottom, left, right
    least: tuple[int, int]  # height, width
    border_mode: int
    fill: Colour
    centred: bool = True  # or else the image stays at the top left

    def margins_for(self, sizes: Sizes) -> np.ndarray:
        """Returns the top, bottom, left and right margins for images of these sizes, N×4."""
        missing = np.maximum(np.subtract(self.least, sizes), 0)
        before = missing // 2 if self.centred else np.zeros_like(missing)
        return np.dstack([before, missing - before]).reshape(-1, 4) + self.margins

    def sizes(self, sizes: Sizes) -> Sizes:
        return sizes + self.margins_for(sizes).reshape(-1, 2, 2).sum(axis=2)

    def apply(self, images: np.ndarray, keys: Keys) -> np.ndarray:
        count, height, width, _ = images.shape
        top, bottom, left, right = self.margins_for(np.array([[height, width]]))[0].tolist()
        out = np.empty((count, height + top + bottom, width + left + right, 3), np.uint8)
        for image, target in zip(images, out, strict=True):
            cv2.copyMakeBorder(image, top, bottom, left, right, self.border_mode, dst=target, value=self.fill)
        return out

    @property
    def can_be_followed(self) -> bool:  # type: ignore[override]
        return self.border_mode == cv2.BORDER_CONSTANT  # a mirrored border repeats boxes

    def geometry(self, sizes: Sizes, keys: Keys) -> Geometry:
        return replace(Geometry.of(whole(sizes)), margins=self.margins_for(sizes))


@dataclass(frozen=True)
class PadForCrop(Pad):
    """What torchvision's crops add to an image that is too small. For a `random` one, it doubles each margin."""

    random: bool = False

    def margins_for(self, sizes: Sizes) -> np.ndarray:
        margins = super().margins_for(sizes)
        return margins + margins[:, [1, 0, 3, 2]] if self.random else margins
