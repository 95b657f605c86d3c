"""What an operation does to the geometry of each image, in one form that everything which follows an image can read."""

from dataclasses import dataclass

import numpy as np

Sizes = np.ndarray  # N×2: height, width
Regions = np.ndarray  # N×4: top, left, height, width


def whole(sizes: Sizes) -> Regions:
    return np.hstack([np.zeros_like(sizes), sizes])


@dataclass(frozen=True)
class Geometry:
    """For each of N images: take the region `source`, resize it to `resized`, flip it, and add `margins`."""

    source: Regions
    resized: Sizes
    flips: np.ndarray  # N×2 booleans: top to bottom, left to right
    margins: np.ndarray  # N×4: top, bottom, left, right

    @classmethod
    def of(cls, source: Regions, resized: Sizes | None = None) -> "Geometry":
        """A crop, and perhaps a resize."""
        resized = source[:, 2:] if resized is None else resized
        return cls(source, resized, np.zeros(resized.shape, bool), np.zeros_like(source))

    @property
    def sizes(self) -> Sizes:
        """The size of each result."""
        return self.resized + self.margins[:, ::2] + self.margins[:, 1::2]

    def move(self, points: np.ndarray) -> np.ndarray:
        """Returns where N×K×2 points (x, y) end up, inside the image or not. A pixel's corners are whole numbers."""
        pairs = self.source[:, :2], self.resized / self.source[:, 2:], self.resized, self.flips, self.margins[:, ::2]
        corner, scale, size, flips, margin = (own[:, None, ::-1] for own in pairs)  # as x and y
        points = (points - corner) * scale
        return np.where(flips, size - points, points) + margin
