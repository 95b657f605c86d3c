"""Decodes stored images and runs a list of transforms on them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from headrace.config.pipeline_settings import Target
from headrace.errors import BadRow
from headrace.images.boxes import Boxes, clipped
from headrace.images.codecs.decode import Cell
from headrace.images.codecs.depth import BitDepth
from headrace.images.fast_path import fast_ops
from headrace.images.ops import BoxSafeCrop, Flip, Op, TransformError
from headrace.images.per_image import PerImageTransforms
from headrace.images.stored import StoredImages
from headrace.images.views import Views, count_leading
from headrace.order.draws import Keys, derive
from headrace.samples import buffers
from headrace.samples.global_random import generators_restored
from headrace.samples.stage_clock import timing

_CHUNK_BYTES = 2 * 2**20  # images pass through the operations while they are still in the CPU's cache


class DrawnViews(NamedTuple):
    """What is drawn before any image is decoded. It covers only the rows whose headers are good."""

    stored_images: StoredImages
    places: list[int]  # the place of each image among all the rows
    views: Views
    rest: list[tuple[Op, Keys]]  # the operations after the view, each with a key for every image


class Augmenter:
    """Runs transforms on the fast path up to the first that it cannot take, and from there on the per-image path.

    The fast path's operations are `ops`. The first `leading` of them make up the view, and are applied in decoding.
    `setting` is the config key that errors quote. Without `fast`, every transform takes the per-image path.
    """

    def __init__(
        self,
        transforms: Sequence[Target],
        setting: str,
        *,
        fast: bool,
        max_pixels: int,
        with_boxes: bool = False,
        depth: BitDepth | None = None,
    ) -> None:
        self._setting, self._fast, self._max_pixels, self._with_boxes = setting, fast, max_pixels, with_boxes
        self._depth = depth
        self.ops: list[Op] = []
        self.per_image_transforms = list(transforms)
        while fast and self.per_image_transforms:
            ops = fast_ops(self.per_image_transforms[0])
            if not ops or not all(map(self._can_append, ops)):
                break
            self.ops += ops
            del self.per_image_transforms[0]
        self.leading = count_leading(self.ops)

    def _can_append(self, op: Op) -> bool:
        """Whether this operation can follow those in `self.ops` and still treat any boxes correctly."""
        if isinstance(op, BoxSafeCrop):  # it is given the boxes of the stored image, so it must come first
            return self._with_boxes and not self.ops
        return op.moves_boxes or not self._with_boxes

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the built transforms out of a pickle: each process builds them for itself."""
        return {name: value for name, value in vars(self).items() if name != "_per_image"}

    @cached_property
    def _per_image(self) -> PerImageTransforms:
        return PerImageTransforms(self.per_image_transforms, self._setting, with_boxes=self._with_boxes)

    def known_size(self) -> tuple[int, int] | None:
        """The output's height and width, if they are known without running the transforms."""
        size = None
        for op in self.ops:
            size = op.size_after(size)
        return None if self.per_image_transforms else size

    def batch(
        self, cells: Sequence[Cell], keys: Keys, size: tuple[int, int], boxes: Boxes | None = None
    ) -> tuple[np.ndarray, dict[int, str]]:
        """Returns uint8 N×H×W×3 pixels, zero on bad rows, and why each bad row is bad, by place.

        `boxes` is updated to match. Raises TransformError if a transform fails or an image does not come out at `size`.
        """
        out = buffers.empty((len(cells), *size, 3), np.uint8)
        bad: dict[int, str] = {}
        for places, images in self._chunks(cells, keys, boxes, bad, out):
            if images.shape[1:3] != size:
                raise TransformError(
                    places[0],
                    f"it comes out {images.shape[2]}×{images.shape[1]} pixels, but other rows {size[1]}×{size[0]}. "
                    "Add a resize or a crop that gives every image one size",
                )
            if not np.may_share_memory(images, out):
                out[places] = images
        out[list(bad)] = 0
        return out, bad

    def each(
        self, cells: Sequence[Cell], keys: Keys, boxes: Boxes | None = None
    ) -> Iterator[tuple[int, np.ndarray | BadRow]]:
        """Yields each place with its image, of whatever size that comes out. Bad rows come last."""
        bad: dict[int, str] = {}
        for places, images in self._chunks(cells, keys, boxes, bad, None):
            yield from ((place, image) for place, image in zip(places, images, strict=True) if place not in bad)
        yield from ((place, BadRow(reason)) for place, reason in bad.items())

    def draw(self, cells: Sequence[Cell], keys: Keys, boxes: Boxes | None, bad: dict[int, str]) -> DrawnViews | None:
        """Reads the headers, draws the views and moves the boxes through the fast path.

        Rows that have no usable header are added to `bad`. Returns None if that is all of them.
        """
        stored_images = StoredImages(cells, max_pixels=self._max_pixels, fast=self._fast, depth=self._depth)
        bad |= stored_images.bad
        if not stored_images:
            return None
        places, sizes, ops = stored_images.places.tolist(), stored_images.sizes, self.ops
        if boxes:
            corners = boxes.load(places, sizes)
            ops = [replace(op, corners=corners) if isinstance(op, BoxSafeCrop) else op for op in ops]
        good_keys = keys[stored_images.places]
        keyed_ops = [(op, derive(good_keys, "op", number)) for number, op in enumerate(ops)]
        try:
            views = Views.draw(sizes, keyed_ops[: self.leading])
            if boxes:
                for op, op_keys in keyed_ops:
                    corners, sizes = op.move(corners, sizes, op_keys)
                boxes.corners[places] = clipped(corners, sizes)
        except TransformError as error:
            raise TransformError(places[error.place], str(error)) from None
        return DrawnViews(stored_images, places, views, keyed_ops[self.leading :])

    def _chunks(
        self, cells: Sequence[Cell], keys: Keys, boxes: Boxes | None, bad: dict[int, str], out: np.ndarray | None
    ) -> Iterator[tuple[list[int], np.ndarray]]:
        """Yields the places and finished pixels of a few images of one size at a time, and adds bad rows to `bad`.

        Views that have the size of `out` are decoded straight into it. A chunk may include rows that failed to decode.
        """
        if not (drawn := self.draw(cells, keys, boxes, bad)):
            return
        stored_images, places, views, later_ops = drawn
        flips = np.zeros(len(places), bool)
        if later_ops and isinstance(flip := later_ops[0][0], Flip) and flip.horizontal:  # decoding does this for free
            flips = flip.chosen(later_ops.pop(0)[1])
        only_decodes = not later_ops and not self.per_image_transforms
        chunk_bytes = out.nbytes if out is not None and only_decodes else _CHUNK_BYTES
        for part in _chunk_slices(views.window[:, 2:], stored_images.places, chunk_bytes):
            chunk_places = places[part]
            shape = (len(chunk_places), *views.window[part.start, 2:].tolist(), 3)
            if shape[1] * shape[2] > max(self._max_pixels, 0 if out is None else out[0].size):
                reason = f"resizing gives it {shape[2]}×{shape[1]} pixels, more than data.max_pixels={self._max_pixels}"
                bad |= dict.fromkeys(chunk_places, reason)
                continue
            if out is not None and out.shape[1:] == shape[1:]:
                images = out[chunk_places[0] : chunk_places[-1] + 1]
            else:
                images = np.empty(shape, np.uint8)
            with timing("decode"):
                failures = views.render(stored_images, part, images, flips[part])
                bad |= {places[number]: reason for number, reason in failures.items()}
            try:
                for op, op_keys in later_ops:
                    images = op.apply(images, op_keys[part])
            except TransformError as error:
                raise TransformError(chunk_places[error.place], str(error)) from None
            if not self.per_image_transforms:
                yield chunk_places, images
                continue
            transforms = self._per_image
            with generators_restored():
                finished = [
                    ([place], _apply_per_image(transforms, image, place, keys, boxes))
                    for place, image in zip(chunk_places, images, strict=True)
                    if place not in bad
                ]
            yield from finished


def _apply_per_image(
    transforms: PerImageTransforms, image: np.ndarray, place: int, keys: Keys, boxes: Boxes | None
) -> np.ndarray:
    """Takes one row through the per-image path. Returns 1×H×W×3 pixels, and puts its boxes in `boxes.finished`."""
    sample = {"image": image.copy()}
    if boxes:
        sample["bboxes"], sample["labels"] = boxes.of(place)
    try:
        sample = transforms.apply(sample, int(keys[place]))
        if boxes:
            corners, labels = np.reshape(sample["bboxes"], (-1, 4)), np.asarray(sample["labels"], np.int64)
            if len(corners) != len(labels):
                raise ValueError("the transforms left boxes and labels out of step; return both")
            boxes.finished[place] = corners, labels
    except ValueError as error:
        raise TransformError(place, str(error)) from error
    return sample["image"][None]


def _chunk_slices(sizes: np.ndarray, places: np.ndarray, chunk_bytes: int) -> Iterator[slice]:
    """Splits images into runs of one size and consecutive places, each at most `chunk_bytes` or one image."""
    size_changes = np.diff(sizes, axis=0).any(axis=1)
    skips_a_place = np.diff(places) != 1
    breaks = np.flatnonzero(size_changes | skips_a_place) + 1
    for first, end in pairwise([0, *breaks.tolist(), len(places)]):
        length = max(1, chunk_bytes // (3 * int(sizes[first].prod())))
        yield from (slice(start, min(start + length, end)) for start in range(first, end, length))
