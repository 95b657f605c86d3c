"""Decodes stored images and runs a list of transforms on them."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np

from headrace.config.section import Target
from headrace.errors import BadRow
from headrace.images.annotations import Annotations
from headrace.images.codecs.decode import Cell
from headrace.images.codecs.depth import BitDepth
from headrace.images.fast_path import fast_ops
from headrace.images.ops import EXTREME_SIZES, BoxSafeCrop, Op, PadForCrop, Resize
from headrace.images.per_image import PerImageTransforms
from headrace.images.pixel_ops import PixelOp
from headrace.images.views import StoredImages, Views
from headrace.order.draws import Keys
from headrace.samples import buffers
from headrace.samples.base import RowFailure
from headrace.samples.global_random import generators_restored
from headrace.samples.stage_clock import timing

_CHUNK_BYTES = 2 * 2**20  # images pass through the operations while they are still in the CPU's cache
Chunk = tuple[list[int], np.ndarray]  # some places, and their finished pixels


class Augmenter:
    """Runs transforms on the fast path up to the first that it cannot take, and from there on the per-image path.

    The fast path's operations are `ops`. The first of them make up the view, and are applied in decoding.
    `setting` is the config key that errors quote. Without `fast`, every transform takes the per-image path. `entries`
    are those of the `Annotations` that will follow the images.
    """

    def __init__(
        self,
        transforms: Sequence[Target],
        setting: str,
        *,
        fast: bool,
        max_pixels: int,
        entries: tuple[str, ...] = (),
        depth: BitDepth | None = None,
    ) -> None:
        self.setting, self._max_pixels, self._entries = setting, max_pixels, entries
        self.open = partial(StoredImages, max_pixels=max_pixels, fast=fast, depth=depth)  # reads the headers of cells
        self.ops: list[Op] = []
        self.per_image_transforms = list(transforms)
        while fast and self.per_image_transforms:
            ops = fast_ops(self.per_image_transforms[0])
            if ops is None or not all(map(self._can_append, ops)):
                break
            self.ops += [op for op in ops if not self._is_idle(op)]
            del self.per_image_transforms[0]

    def _can_append(self, op: Op) -> bool:
        """Whether this operation can follow those in `self.ops` and still treat any annotations correctly."""
        if isinstance(op, BoxSafeCrop):  # it is given the boxes of the stored image, so it must come first
            return "bboxes" in self._entries and not self.ops
        return op.can_be_followed or not self._entries

    def _is_idle(self, op: Op) -> bool:
        """Padding that cannot act would still keep the crop after it out of the view."""
        if not (isinstance(op, PadForCrop) and self.ops and isinstance(resize := self.ops[-1], Resize)):
            return False
        return bool(np.greater_equal(resize.least_size, op.least).all())

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the built transforms out of a pickle: each process builds them for itself."""
        return {name: value for name, value in vars(self).items() if name != "per_image"}

    @cached_property
    def per_image(self) -> PerImageTransforms:
        return PerImageTransforms(self.per_image_transforms, self.setting, entries=self._entries)

    def known_size(self) -> tuple[int, int] | None:
        """The output's height and width, if they are known without running the transforms."""
        sizes = EXTREME_SIZES
        for op in self.ops:
            sizes = op.sizes(sizes)
        of_wide, of_tall = map(tuple, sizes.tolist())
        return of_wide if of_wide == of_tall and not self.per_image_transforms else None

    def batch(
        self, cells: Sequence[Cell], keys: Keys, size: tuple[int, int], annotations: Annotations | None = None
    ) -> tuple[np.ndarray, dict[int, str]]:
        """Returns uint8 N×H×W×3 pixels, zero on bad rows, and why each bad row is bad, by place.

        `annotations` are moved to match. Raises RowFailure if a transform fails or gives another `size`.
        """
        out, images = buffers.empty((len(cells), *size, 3), np.uint8), self.open(cells)
        if images:
            self.fill(out, self.draw(images, keys, annotations), slice(0, len(images)))
        out[list(images.bad)] = 0
        return out, images.bad

    def each(
        self, cells: Sequence[Cell], keys: Keys, annotations: Annotations | None = None
    ) -> Iterator[tuple[int, np.ndarray | BadRow]]:
        """Yields each place with its image, of whatever size that comes out. Bad rows come last."""
        if images := self.open(cells):
            for places, chunk in self._chunks(self.draw(images, keys, annotations), slice(0, len(images))):
                yield from (pair for pair in zip(places, chunk, strict=True) if pair[0] not in images.bad)
        yield from ((place, BadRow(reason)) for place, reason in images.bad.items())

    def draw(self, images: StoredImages, keys: Keys, annotations: Annotations | None = None) -> Views:
        """Draws the views of one image or more, and moves the annotations through the fast path."""
        sizes, ops = images.sizes, self.ops
        if annotations:
            annotations.start(images.places.tolist(), sizes)
            ops = [op.given(annotations) for op in ops]
        try:
            views = Views(images, ops, keys, annotations)
            for op, op_keys in views.keyed_ops:
                if annotations and (geometry := op.geometry(sizes, op_keys)):
                    annotations.follow(geometry)
                    sizes = geometry.sizes
        except RowFailure as error:
            raise RowFailure(images.places.item(error.place), self.setting, str(error)) from None
        return views

    def fill(self, out: np.ndarray, views: Views, part: slice) -> None:
        """Finishes a part of the drawn images, and writes them to their places in `out`."""
        for places, images in self._chunks(views, part, out):
            if images.shape[1:] != out.shape[1:]:
                sizes = f"{images.shape[2]}×{images.shape[1]} pixels, but other rows {out.shape[2]}×{out.shape[1]}"
                advice = "Add a resize or a crop that gives every image one size"
                raise RowFailure(places[0], self.setting, f"it comes out {sizes}. {advice}")
            if not np.may_share_memory(images, out):
                out[places] = images

    def _chunks(self, views: Views, within: slice, out: np.ndarray | None = None) -> Iterator[Chunk]:
        """Yields a few images of one size at a time.

        Views that have the size of `out` are decoded straight into it. Rows that fail join `views.images.bad`, though
        a chunk may still include them.
        """
        goes_by_image = all(isinstance(op, PixelOp) for op, _ in views.rest) and not self.per_image_transforms
        chunk_bytes = out.nbytes if out is not None and goes_by_image else _CHUNK_BYTES
        sizes, bad = views.window[:, 2:], views.images.bad  # a chunk has one size and consecutive places
        is_break = np.diff(sizes[within], axis=0).any(axis=1) | (np.diff(views.images.places[within]) != 1)
        for part in runs(within, is_break, lambda first: chunk_bytes // (3 * int(sizes[first].prod()))):
            places, (height, width) = views.images.places[part].tolist(), sizes[part.start].tolist()
            if height * width > max(self._max_pixels, 0 if out is None else out[0].size):
                reason = f"resizing gives it {width}×{height} pixels, more than data.max_pixels={self._max_pixels}"
                bad |= dict.fromkeys(places, reason)
                continue
            if out is not None and out.shape[1:3] == (height, width):
                images = out[places[0] : places[-1] + 1]
            else:
                images = np.empty((len(places), height, width, 3), np.uint8)
            with timing("decode"):
                views.render(part, images)
            try:
                for op, op_keys in views.rest:
                    images = op.apply(images, op_keys[part])
            except RowFailure as error:
                raise RowFailure(places[error.place], self.setting, str(error)) from None
            if self.per_image_transforms:
                yield from self._one_by_one(images, places, views.keys[part], views)
            else:
                yield places, images

    def _one_by_one(self, images: np.ndarray, places: list[int], keys: Keys, views: Views) -> list[Chunk]:
        """Takes the good rows of a chunk through the per-image path. Each comes out as a chunk of one."""
        transforms, annotations, bad, finished = self.per_image, views.annotations, views.images.bad, []
        with generators_restored():
            for place, image, key in zip(places, images, keys.tolist(), strict=True):
                if place in bad:
                    continue
                try:
                    sample = {"image": image.copy(), **(annotations.sample(place) if annotations else {})}
                    sample = transforms.apply(sample, key, annotations)
                    if annotations:
                        annotations.finish(place, sample)
                    finished.append(([place], sample["image"][None]))
                except BadRow as error:
                    bad[place] = str(error)
                except ValueError as error:
                    raise RowFailure(place, self.setting, str(error)) from error
        return finished


def runs(within: slice, is_break: np.ndarray, most: Callable[[int], int]) -> Iterator[slice]:
    """Splits a range after each entry that `is_break` marks, and further so that a run has at most `most(first)`."""
    for first, end in pairwise([within.start, *(within.start + np.flatnonzero(is_break) + 1).tolist(), within.stop]):
        length = max(1, most(first))
        yield from (slice(start, min(start + length, end)) for start in range(first, end, length))
