"""Takes the masks of a ticket's images through the transforms. Their values are picked, never blended."""

from collections.abc import Callable, Iterator

import cv2
import numpy as np

from headrace.errors import BadRow
from headrace.images.annotations import Annotations, Sample
from headrace.images.geometry import Geometry, Sizes

_CLASS_0 = 2**17  # stands for class 0 inside a library, so that the 0 with which that pads can be told from it


class Masks(Annotations):
    """The masks of `count` rows. `read(place)` gives one's class numbers, and is called only when they are needed.

    Pixels that padding or a rotation adds get the class `ignore`.
    """

    entries = ("mask",)

    def __init__(self, count: int, read: Callable[[int], np.ndarray], ignore: int) -> None:
        self._count, self._read, self._ignore = count, read, ignore
        self._numbers: dict[int, int] = {}  # each place's offset in the geometries
        self._geometries: list[Geometry] = []
        self._finished: dict[int, np.ndarray] = {}

    def start(self, places: list[int], sizes: Sizes) -> None:
        self._numbers, self._sizes = {place: number for number, place in enumerate(places)}, sizes

    def follow(self, geometry: Geometry) -> None:
        self._geometries.append(geometry)

    def sample(self, place: int) -> Sample:
        mask, number = self._read(place), self._numbers[place]
        if mask.shape != (size := tuple(self._sizes[number])):
            turned = " once its EXIF orientation is applied" if mask.shape == size[::-1] else ""
            raise BadRow(f"its mask is {mask.shape[1]}×{mask.shape[0]}, but its image is {size[1]}×{size[0]}{turned}")
        for geometry in self._geometries:
            mask = self._placed(mask, geometry, number)
        return {"mask": np.array(mask)}

    def moved(self, sample: Sample, geometry: Geometry) -> Sample:
        return sample | {"mask": self._placed(np.asarray(sample["mask"]), geometry, 0)}

    def _placed(self, mask: np.ndarray, geometry: Geometry, number: int) -> np.ndarray:
        top, left, height, width = geometry.source[number].tolist()
        mask, size = mask[top : top + height, left : left + width], geometry.resized[number].tolist()
        if size != [height, width]:  # each output takes the pixel under its centre
            rows, columns = (
                np.arange(1, 2 * new, 2) * old // (2 * new) for old, new in zip(mask.shape, size, strict=True)
            )
            mask = mask.take(rows, axis=0).take(columns, axis=1)
        mask = np.flip(mask, tuple(np.flatnonzero(geometry.flips[number]).tolist()))
        if (margins := geometry.margins[number]).any():
            return cv2.copyMakeBorder(mask, *margins.tolist(), cv2.BORDER_CONSTANT, value=self._ignore)
        return mask

    def to_library(self, sample: Sample) -> Sample:
        mask = np.asarray(sample["mask"], np.float32)
        return sample | {"mask": np.where(mask == 0, np.float32(_CLASS_0), mask)}

    def from_library(self, sample: Sample) -> Sample:
        mask = sample["mask"]
        if (mask != np.floor(mask)).any():
            raise ValueError("it blended the mask's classes; leave mask_interpolation at its default")
        return sample | {"mask": np.select([mask == 0, mask == _CLASS_0], [self._ignore, 0], mask).astype(np.int32)}

    def finish(self, place: int, sample: Sample) -> None:
        mask = np.asarray(sample["mask"])
        if mask.shape != sample["image"].shape[:2] or mask.dtype.kind not in "iu":
            raise ValueError("the transforms must leave the mask as integers, of the image's size; return both")
        self._finished[place] = mask

    def each(self, bad: dict[int, str]) -> Iterator[tuple[int, np.ndarray]]:
        """Yields the place and the finished mask of each row that is not `bad`, and adds those that prove to be."""
        for place in range(self._count):
            try:
                if place not in bad:
                    yield place, self._finished[place] if place in self._finished else self.sample(place)["mask"]
            except BadRow as error:
                bad[place] = str(error)
