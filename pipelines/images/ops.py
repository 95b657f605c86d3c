"""The fast path's operations. Each draws for a whole batch at once, one key for each image.

Their draws have the distributions of albumentations' own, though not the same numbers.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import cv2
import numpy as np

from pipelines.core.draws import Keys, uniform
from pipelines.images.objects import clipped, extent

Sizes = np.ndarray  # N×2: height, width
Regions = np.ndarray  # N×4: top, left, height, width
Colour = tuple[int, int, int]

_CROP_ATTEMPTS = 10


class Misfit(Exception):
    """An operation cannot be applied to the image at this place of its batch."""

    def __init__(self, place: int, reason: str) -> None:
        super().__init__(reason)
        self.place = place


class Op(ABC):
    @abstractmethod
    def apply(self, images: np.ndarray, keys: Keys) -> np.ndarray:
        """N×H×W×3 to N×H'×W'×3, in place where the size stays."""

    def size_after(self, size: tuple[int, int] | None) -> tuple[int, int] | None:
        """The output's height and width, if those of the input (None: unknown) settle them."""
        return size

    @property
    def moves_boxes(self) -> bool:
        """Whether `move` does to boxes what albumentations would."""
        return True

    def move(self, corners: np.ndarray, sizes: Sizes, keys: Keys) -> tuple[np.ndarray, Sizes]:
        """Where N×M×4 box corners end up, and the images' new sizes."""
        raise NotImplementedError


def _cropped(corners: np.ndarray, regions: Regions) -> np.ndarray:
    return clipped(corners - extent(regions[:, :2]), regions[:, 2:])


def _sizes(images: np.ndarray) -> Sizes:
    return np.tile(images.shape[1:3], (len(images), 1))


def _corners(room: Sizes, draws: np.ndarray) -> np.ndarray:
    """Offsets uniform in 0..room."""
    return ((room + 1) * draws).astype(np.int64)


@dataclass(frozen=True)
class Crop(Op):
    height: int
    width: int
    random: bool

    def regions(self, sizes: Sizes, keys: Keys) -> Regions:
        room = sizes - (self.height, self.width)
        if (small := np.flatnonzero(room.min(axis=1) < 0)).size:
            height, width = sizes[small[0]]
            raise Misfit(small[0], f"a crop of {self.width}×{self.height} does not fit in {width}×{height} pixels")
        corners = _corners(room, uniform(keys, 2)) if self.random else room // 2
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
        return _cropped(corners, regions), regions[:, 2:]


@dataclass(frozen=True)
class Resize(Op):
    """To a fixed size, or with `size` an integer, so that the shorter side has that length."""

    size: tuple[int, int] | int
    interpolation: int

    def regions(self, sizes: Sizes, keys: Keys) -> Regions:
        """The part of each image that is resized."""
        return np.hstack([np.zeros_like(sizes), sizes])

    def sizes(self, sizes: Sizes) -> Sizes:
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
        return size and tuple(self.sizes(np.array([size]))[0].tolist())

    def move(self, corners: np.ndarray, sizes: Sizes, keys: Keys) -> tuple[np.ndarray, Sizes]:
        regions = self.regions(sizes, keys)
        resized = self.sizes(regions[:, 2:])
        return _cropped(corners, regions) * extent(resized / regions[:, 2:]), resized


@dataclass(frozen=True)
class BoxSafeCrop(Resize):
    """Resizes a random region that holds every box. It is first in its list, and is given the ticket's boxes."""

    corners: np.ndarray | None = None

    def regions(self, sizes: Sizes, keys: Keys) -> Regions:
        assert self.corners is not None
        yx = self.corners[:, :, [1, 0, 3, 2]]
        has_boxes = ~np.isnan(yx[:, :, :1]).all(axis=1)
        near = np.where(has_boxes, np.fmin.reduce(yx[:, :, :2], axis=1, initial=np.inf), 0)
        far = np.where(has_boxes, np.fmax.reduce(yx[:, :, 2:], axis=1, initial=0), sizes)
        draws = uniform(keys, 4)
        starts, ends = (near * draws[:, :2]).astype(np.int64), (far + (sizes - far) * draws[:, 2:]).astype(np.int64)
        return np.hstack([starts, np.maximum(ends - starts, 1)])


@dataclass(frozen=True)
class RandomResizedCrop(Resize):
    scale: tuple[float, float]
    ratio: tuple[float, float]

    def regions(self, sizes: Sizes, keys: Keys) -> Regions:
        """The first of ten drawn shapes that fits, or else the centre at the nearest allowed ratio."""
        draws = uniform(keys, 2 + 2 * _CROP_ATTEMPTS)
        areas = sizes.prod(axis=1, keepdims=True) * np.interp(draws[:, 2::2], (0, 1), self.scale)
        ratios = np.exp(np.interp(draws[:, 3::2], (0, 1), np.log(self.ratio)))
        shapes = np.rint(np.sqrt(np.stack([areas / ratios, areas * ratios], axis=2))).astype(np.int64)
        fits = ((shapes > 0) & (shapes <= sizes[:, None])).all(axis=2)
        drawn = shapes[np.arange(len(sizes)), fits.argmax(axis=1)]
        widest = np.stack([sizes[:, 1] / self.ratio[0], sizes[:, 0] * self.ratio[1]], axis=1)
        centred = np.clip(np.rint(widest).astype(np.int64), 1, sizes)
        return np.where(
            fits.any(axis=1, keepdims=True),
            np.hstack([_corners(sizes - drawn, draws[:, :2]), drawn]),
            np.hstack([(sizes - centred) // 2, centred]),
        )


@dataclass(frozen=True)
class Flip(Op):
    horizontal: bool
    p: float

    def chosen(self, keys: Keys) -> np.ndarray:
        return uniform(keys, 1)[:, 0] < self.p

    def apply(self, images: np.ndarray, keys: Keys) -> np.ndarray:
        places = np.flatnonzero(self.chosen(keys))
        if self.horizontal and len(places) > 16:  # many small images: flip them as one tall one
            tall = images[places].reshape(-1, images.shape[2], 3)
            images[places] = cv2.flip(tall, 1).reshape(-1, *images.shape[1:])
        else:
            for place in places:
                cv2.flip(images[place], int(self.horizontal), dst=images[place])
        return images

    def move(self, corners: np.ndarray, sizes: Sizes, keys: Keys) -> tuple[np.ndarray, Sizes]:
        axis = [0, 2] if self.horizontal else [1, 3]
        mirrored = corners.copy()
        mirrored[:, :, axis] = (extent(sizes) - corners)[:, :, axis[::-1]]
        return np.where(self.chosen(keys)[:, None, None], mirrored, corners), sizes


@dataclass(frozen=True)
class Pad(Op):
    """Adds fixed margins, then centres the image in at least `least` pixels."""

    margins: tuple[int, int, int, int]  # top, bottom, left, right
    least: tuple[int, int]
    border_mode: int
    fill: Colour

    def margins_for(self, height: int, width: int) -> list[int]:
        tall, wide = max(0, self.least[0] - height), max(0, self.least[1] - width)
        return np.add(self.margins, (tall // 2, tall - tall // 2, wide // 2, wide - wide // 2)).tolist()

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
    """Fills rectangles. Their sides are in pixels if the heights reach 1, and otherwise shares of the image."""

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
        counts = (draws[:, 0] < self.p) * (fewest + _corners(np.array(most - fewest), draws[:, 1]))
        places, holes = np.nonzero(np.arange(most) < counts[:, None])
        draws = draws[:, 2:].reshape(len(keys), most, 4)[places, holes]
        least, largest = np.transpose([self.heights, self.widths])
        if self.heights[1] >= 1:
            least, largest = (np.minimum(least, size).astype(np.int64), np.minimum(largest, size).astype(np.int64))
            shapes = least + _corners(largest - least, draws[:, :2])
        else:
            shapes = np.minimum((size * (least + (largest - least) * draws[:, :2])).astype(np.int64), size)
        corners = _corners(size - shapes, draws[:, 2:])
        fill = self.fill[0] if len(set(self.fill)) == 1 else np.array(self.fill, np.uint8)
        for place, top, left, bottom, right in np.column_stack([places, corners, corners + shapes]).tolist():
            images[place, top:bottom, left:right] = fill
        return images
