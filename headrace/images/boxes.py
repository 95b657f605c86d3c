"""Tracks the bounding boxes of a ticket's images through the transforms."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from headrace.images.annotations import Annotations, Sample
from headrace.images.geometry import Geometry, Sizes, whole

Format = Literal["coco", "voc", "yolo", "coco_fractions", "voc_fractions", "yolo_pixels"]
Layout = Literal["corner and size", "corners", "centre and size"]
NO_BOX = -1


class Meaning(NamedTuple):
    layout: Layout
    in_fractions: bool  # of the image's width and height, and otherwise in pixels


FORMATS: dict[Format, Meaning] = {
    "coco": Meaning("corner and size", False),
    "voc": Meaning("corners", False),
    "yolo": Meaning("centre and size", True),
    "coco_fractions": Meaning("corner and size", True),
    "voc_fractions": Meaning("corners", True),
    "yolo_pixels": Meaning("centre and size", False),
}


def to_corners(stored: np.ndarray, sizes: np.ndarray, box_format: Format) -> np.ndarray:
    """Converts N×M×4 boxes from a stored format to xyxy pixels. `sizes` is N×2: each image's height and width."""
    (layout, in_fractions), first, second = FORMATS[box_format], stored[..., :2], stored[..., 2:]
    if layout == "corner and size":
        stored = np.concatenate([first, first + second], axis=-1)
    elif layout == "centre and size":
        stored = np.concatenate([first - second / 2, first + second / 2], axis=-1)
    return stored * extent(sizes) if in_fractions else stored


def extent(sizes: np.ndarray) -> np.ndarray:
    """Turns N×2 (height, width) into N×1×4 (width, height, width, height), to scale, shift or clip corners with."""
    return np.tile(sizes[:, None, ::-1], 2)


def clipped(corners: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Clips boxes to their images. A box with nothing left becomes NaN."""
    inside = np.clip(corners, 0, extent(sizes))
    return np.where((inside[..., 2:] > inside[..., :2]).all(axis=-1, keepdims=True), inside, np.nan)


def _moved(corners: np.ndarray, geometry: Geometry) -> np.ndarray:
    sizes = geometry.source[:, 2:]
    inside = clipped(corners - extent(geometry.source[:, :2]), sizes)
    first, second = map(replace(geometry, source=whole(sizes)).move, (inside[..., :2], inside[..., 2:]))
    moved = np.concatenate([np.minimum(first, second), np.maximum(first, second)], axis=2)  # a flip swaps them
    return clipped(moved, geometry.sizes)


def without_empty_boxes(sample: Sample, corners: np.ndarray) -> Sample:
    """The sample with new corners, as `clipped` gives them, less the boxes that have nothing left."""
    kept = ~np.isnan(corners[:, 0])
    return sample | {"bboxes": corners[kept], "labels": np.asarray(sample["labels"])[kept]}


class Boxes(Annotations):
    """The boxes of N rows, each padded to M. A box that is absent, or has been cut away, is NaN.

    `corners` holds the boxes after the fast path, in xyxy pixels. `finished` overrides that, by place, with the corners
    and labels after the per-image path. `clipped` and `dropped` count, for each row, the stored boxes that lay partly
    outside the image and those that had no area inside it.
    """

    entries = ("bboxes", "labels")

    def __init__(self, stored: np.ndarray, labels: np.ndarray, box_format: Format) -> None:
        self.stored, self.labels, self.box_format = stored, labels, box_format  # N×M×4, and N×M with NO_BOX on padding
        self.corners = np.full_like(stored, np.nan)
        self.clipped, self.dropped = np.zeros((2, len(stored)), np.int64)
        self.finished: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def start(self, places: list[int], sizes: Sizes) -> None:
        """Turns the stored boxes into corners clipped to their images, and counts the clipped and dropped."""
        corners = to_corners(self.stored[places], sizes, self.box_format)
        inside = clipped(corners, sizes)
        self.dropped[places] = (np.isnan(inside[..., 0]) & (self.labels[places] != NO_BOX)).sum(axis=1)
        self.clipped[places] = (np.abs(inside - corners) > 1e-3).any(axis=-1).sum(axis=1)
        self.places, self.corners[places] = places, inside

    def follow(self, geometry: Geometry) -> None:
        self.corners[self.places] = _moved(self.corners[self.places], geometry)

    def moved(self, sample: Sample, geometry: Geometry) -> Sample:
        return without_empty_boxes(sample, _moved(np.reshape(sample["bboxes"], (1, -1, 4)), geometry)[0])

    def sample(self, place: int) -> Sample:
        present = ~np.isnan(self.corners[place, :, 0])
        return {"bboxes": self.corners[place, present], "labels": self.labels[place, present]}

    def finish(self, place: int, sample: Sample) -> None:
        corners, labels = np.reshape(sample["bboxes"], (-1, 4)), np.asarray(sample["labels"], np.int64)
        if len(corners) != len(labels):
            raise ValueError("the transforms left boxes and labels out of step; return both")
        self.finished[place] = corners, labels

    def packed(self, chosen: Callable[[np.ndarray], np.ndarray] | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Returns all rows' corners and labels, padded at the end, with 0 and NO_BOX, to the longest row.

        `chosen` takes a row's labels, and marks the boxes to keep.
        """
        rows = [self.finished.get(place) or tuple(self.sample(place).values()) for place in range(len(self.stored))]
        if chosen:
            rows = [(corners[chosen(labels)], labels[chosen(labels)]) for corners, labels in rows]
        width = max(len(labels) for _, labels in rows)
        corners, labels = np.zeros((len(rows), width, 4), np.float32), np.full((len(rows), width), NO_BOX)
        for place, (row_corners, row_labels) in enumerate(rows):
            corners[place, : len(row_labels)], labels[place, : len(row_labels)] = row_corners, row_labels
        return corners, labels
