"""The interface of whatever follows an image through its transforms, such as boxes, masks and points."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from headrace.images.geometry import Geometry, Sizes

Sample = dict[str, Any]  # one row on the per-image path: `image`, and the `entries` of its annotations


class Annotations(ABC):
    """The annotations of the rows that are built together. `Image.make` moves them with the images.

    It calls `start`, and then `follow` for each operation of the fast path. If transforms are left for the per-image
    path, each row goes through those as `sample` gives it, and comes back to `finish`.
    """

    entries: tuple[str, ...]  # their keys in a sample, which are albumentations' names

    @abstractmethod
    def start(self, places: list[int], sizes: Sizes) -> None:
        """Is told the places and sizes of the stored images. Rows whose images have no usable header are left out."""

    @abstractmethod
    def follow(self, geometry: Geometry) -> None:
        """`geometry` has an entry for each of the places that `start` was given."""

    @abstractmethod
    def sample(self, place: int) -> Sample:
        """One row's entries, as they are by now. It may raise `BadRow`."""

    @abstractmethod
    def finish(self, place: int, sample: Sample) -> None:
        """Takes a row's entries back, beside its finished `image`. Raises ValueError if they make no sense."""

    @abstractmethod
    def moved(self, sample: Sample, geometry: Geometry) -> Sample:
        """As `follow`, for one row on the per-image path."""

    def to_library(self, sample: Sample) -> Sample:
        """Prepares a sample for a transform of albumentations or torchvision. `from_library` undoes that."""
        return sample

    def from_library(self, sample: Sample) -> Sample:
        return sample


class Points(Annotations):
    """K points for each row, as N×K×2 `points` (x, y). Those that leave the image are kept.

    With `relative`, they are given as shares of the stored image's width and height. They always come out in pixels.
    """

    entries = ("keypoints",)

    def __init__(self, points: np.ndarray, *, relative: bool = False) -> None:
        self.points, self._relative = points.astype(np.float64), relative
        self.stored_sizes = np.zeros((len(points), 2), np.int64)

    def start(self, places: list[int], sizes: Sizes) -> None:
        self._places, self.stored_sizes[places] = places, sizes
        if self._relative:
            self.points[places] *= sizes[:, None, ::-1]

    def follow(self, geometry: Geometry) -> None:
        self.points[self._places] = geometry.move(self.points[self._places])

    def moved(self, sample: Sample, geometry: Geometry) -> Sample:
        return sample | {"keypoints": geometry.move(np.asarray(sample["keypoints"])[None])[0]}

    def sample(self, place: int) -> Sample:
        return {"keypoints": self.points[place].copy()}

    def finish(self, place: int, sample: Sample) -> None:
        if np.shape(sample["keypoints"]) != self.points.shape[1:]:
            raise ValueError("the transforms changed the number of points")
        self.points[place] = sample["keypoints"]
