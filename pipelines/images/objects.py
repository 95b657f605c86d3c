"""The boxes of a ticket's images, on their way through the transforms."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

Format = Literal["coco", "voc", "yolo"]
NO_BOX = -1


def to_corners(stored: np.ndarray, sizes: np.ndarray, box_format: Format) -> np.ndarray:
    """N×M×4 in a stored format to xyxy pixels. `sizes` is N×2: height, width."""
    first, second = stored[..., :2], stored[..., 2:]
    if box_format == "coco":
        return np.concatenate([first, first + second], axis=-1)
    if box_format == "yolo":
        return np.concatenate([first - second / 2, first + second / 2], axis=-1) * extent(sizes)
    return stored


def extent(sizes: np.ndarray) -> np.ndarray:
    """Width, height, width, height: N×1×4, to scale or clip corners with."""
    return np.tile(sizes[:, None, ::-1], 2)


def clipped(corners: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Boxes cut to their images. One with nothing left becomes NaN."""
    inside = np.clip(corners, 0, extent(sizes))
    return np.where((inside[..., 2:] > inside[..., :2]).all(axis=-1, keepdims=True), inside, np.nan)


def implausible(corners: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Boxes that rounding cannot explain: empty, under a pixel, or a tenth outside their image."""
    inside = clipped(corners, sizes)
    whole, visible = (np.prod(box[..., 2:] - box[..., :2], axis=-1) for box in (corners, inside))
    return ~((visible >= 1) & (visible >= 0.9 * whole))


@dataclass
class Objects:
    """Rows are padded to one length. A box that is absent, or has been cut away, is NaN."""

    stored: np.ndarray  # N×M×4
    labels: np.ndarray  # N×M, NO_BOX on padding
    box_format: Format
    finished: dict[int, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)  # by the general path

    def __post_init__(self) -> None:
        self.corners = np.full_like(self.stored, np.nan)
        self.clipped, self.dropped = np.zeros((2, len(self.stored)), np.int64)

    def load(self, places: list[int], sizes: np.ndarray) -> np.ndarray:
        """The corners of these rows, cut to their images. Counts what that changes."""
        corners = to_corners(self.stored[places], sizes, self.box_format)
        inside = clipped(corners, sizes)
        self.dropped[places] = (np.isnan(inside[..., 0]) & (self.labels[places] != NO_BOX)).sum(axis=1)
        self.clipped[places] = (np.abs(inside - corners) > 1e-3).any(axis=-1).sum(axis=1)
        return inside

    def of(self, place: int) -> tuple[np.ndarray, np.ndarray]:
        """One row's corners and labels."""
        present = ~np.isnan(self.corners[place, :, 0])
        return self.finished.get(place) or (self.corners[place, present], self.labels[place, present])

    def packed(self) -> tuple[np.ndarray, np.ndarray]:
        """Corners and labels, each row's at its front."""
        rows = [self.of(place) for place in range(len(self.stored))]
        width = max(len(labels) for _, labels in rows)
        corners, labels = np.zeros((len(rows), width, 4), np.float32), np.full((len(rows), width), NO_BOX)
        for place, (own_corners, own_labels) in enumerate(rows):
            corners[place, : len(own_labels)], labels[place, : len(own_labels)] = own_corners, own_labels
        return corners, labels
