"""Decodes stored images and runs a list of transforms on them."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from headrace.config.section import Target
from headrace.errors import BadRow
from headrace.images.annotations import Annotations
from headrace.images.codecs.decode import Cell
from headrace.images.codecs.depth import BitDepth
from headrace.images.fast_path import fast_ops
from headrace.images.ops import BoxSafeCrop, Flip, Op, PadForCrop, TransformError
from headrace.images.per_image import PerImageTransforms
from headrace.images.pixel_ops import PixelOp
from headrace.images.stored import StoredImages
from headrace.images.views import Croppable, Views, count_leading
from headrace.order.draws import Keys, derive
from headrace.samples import buffers
from headrace.samples.global_random import generators_restored
from headrace.samples.stage_clock import timing

_CHUNK_BYTES = 2 * 2**20  # images pass through the operations while they are still in the CPU's cache


class DrawnViews(NamedTuple):
    """What is drawn before any image is decoded. It covers only the rows whose headers are good."""

    stored_images: Sequence[Croppable]
    places: np.ndarray  # the place of each image among all the rows
    views: Views
    rest: list[tuple[Op, Keys]]  # the operations after the view, each with a key for every image
    keys: Keys  # each image's own

    def flips(self) -> tuple[np.ndarray, list[tuple[Op, Keys]]]:
        """A mask of the views that are mirrored as they are decoded, which is free, and the operations after that."""
        if self.rest and isinstance(flip := self.rest[0][0], Flip) and flip.horizontal:
            return flip.chosen(self.rest[0][1]), self.rest[1:]
        return np.zeros(len(self.places), bool), self.rest


class Augmenter:
    """Runs transforms on the fast path up to the first that it cannot take, and from there on the per-image path.

    The fast path's operations are `ops`. The first `leading` of them make up the view, and are applied in decoding.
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
        self.leading = count_leading(self.ops)

    def _can_append(self, op: Op) -> bool:
        """Whether this operation can follow those in `self.ops` and still treat any annotations correctly."""
        if isinstance(op, BoxSafeCrop):  # it is given the boxes of the stored image, so it must come first
            return "bboxes" in self._entries and not self.ops
        return op.can_be_followed or not self._entries

    def _is_idle(self, op: Op) -> bool:
        """Padding that cannot act would still keep the crop after it out of the view."""
        return isinstance(op, PadForCrop) and bool(self.ops) and op.is_idle_after(self.ops[-1])

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the built transforms out of a pickle: each process builds them for itself."""
        return {name: value for name, value in vars(self).items() if name != "per_image"}

    @cached_property
    def per_image(self) -> PerImageTransforms:
        return PerImageTransforms(self.per_image_transforms, self.setting, entries=self._entries)

    @property
    def is_thread_safe(self) -> bool:
        """The per-image path seeds the global generators, and those that the libraries' objects hold."""
        return not self.per_image_transforms

    def known_size(self) -> tuple[int, int] | None:
        """The output's height and width, if they are known without running the transforms."""
        size = None
        for op in self.ops:
            size = op.size_after(size)
        return None if self.per_image_transforms else size

    def batch(
        self, cells: Sequence[Cell], keys: Keys, size: tuple[int, int], annotations: Annotations | None = None
    ) -> tuple[np.ndarray, dict[int, str]]:
        """Returns uint8 N×H×W×3 pixels, zero on bad rows, and why each bad row is bad, by place.

        `annotations` are moved to match. Raises TransformError if a transform fails or an image does not come out at
        `size`.
        """
        out, images = buffers.empty((len(cells), *size, 3), np.uint8), self.open(cells)
        bad = dict(images.bad)
        if images:
            self.fill(out, self.draw(images, keys, annotations), slice(0, len(images)), annotations, bad)
        out[list(bad)] = 0
        return out, bad

    def each(
        self, cells: Sequence[Cell], keys: Keys, annotations: Annotations | None = None
    ) -> Iterator[tuple[int, np.ndarray | BadRow]]:
        """Yields each place with its image, of whatever size that comes out. Bad rows come last."""
        stored_images = self.open(cells)
        bad = dict(stored_images.bad)
        if stored_images:
            drawn = self.draw(stored_images, keys, annotations)
            for places, images in self._chunks(drawn, slice(0, len(stored_images)), annotations, bad, None):
                yield from ((place, image) for place, image in zip(places, images, strict=True) if place not in bad)
        yield from ((place, BadRow(reason)) for place, reason in bad.items())

    def draw(self, images: StoredImages, keys: Keys, annotations: Annotations | None) -> DrawnViews:
        """Draws the views of one image or more, and moves the annotations through the fast path."""
        places, sizes, ops = images.places, images.sizes, self.ops
        if annotations:
            annotations.start(places.tolist(), sizes)
            ops = [op.given(annotations) for op in ops]
        keys = keys[places]
        keyed_ops = [(op, derive(keys, "op", number)) for number, op in enumerate(ops)]
        try:
            views = Views.draw(sizes, keyed_ops[: self.leading])
            for op, op_keys in keyed_ops:
                if annotations and (geometry := op.geometry(sizes, op_keys)):
                    annotations.follow(geometry)
                    sizes = geometry.sizes
        except TransformError as error:
            raise TransformError(int(places[error.place]), str(error)) from None
        return DrawnViews(images, places, views, keyed_ops[self.leading :], keys)

    def fill(
        self,
        out: np.ndarray,
        drawn: DrawnViews,
        part: slice,
        annotations: Annotations | None,
        bad: dict[int, str],
        *,
        is_rendered: bool = False,
    ) -> None:
        """Writes a part of the drawn images to their places in `out`, and adds bad rows to `bad`.

        If `is_rendered`, their views are there already, flipped as `drawn.flips` says.
        """
        for places, images in self._chunks(drawn, part, annotations, bad, out, is_rendered):
            if images.shape[1:] != out.shape[1:]:
                raise TransformError(
                    places[0],
                    f"it comes out {images.shape[2]}×{images.shape[1]} pixels, but other rows "
                    f"{out.shape[2]}×{out.shape[1]}. Add a resize or a crop that gives every image one size",
                )
            if not np.may_share_memory(images, out):
                out[places] = images

    def _chunks(
        self,
        drawn: DrawnViews,
        within: slice,
        annotations: Annotations | None,
        bad: dict[int, str],
        out: np.ndarray | None,
        is_rendered: bool = False,
    ) -> Iterator[tuple[list[int], np.ndarray]]:
        """Yields the places and finished pixels of a few images of one size at a time, and adds bad rows to `bad`.

        Views that have the size of `out` are decoded straight into it. A chunk may include rows that failed to decode.
        """
        stored_images, places, views, _, keys = drawn
        flips, later_ops = drawn.flips()
        goes_by_image = all(isinstance(op, PixelOp) for op, _ in later_ops) and not self.per_image_transforms
        chunk_bytes = out.nbytes if out is not None and goes_by_image else _CHUNK_BYTES
        sizes = views.window[:, 2:]  # a chunk has one size and consecutive places
        is_break = np.diff(sizes[within], axis=0).any(axis=1) | (np.diff(places[within]) != 1)
        for part in runs(within, is_break, lambda first: chunk_bytes // (3 * int(sizes[first].prod()))):
            chunk_places = places[part].tolist()
            shape = (len(chunk_places), *sizes[part.start].tolist(), 3)
            if shape[1] * shape[2] > max(self._max_pixels, 0 if out is None else out[0].size):
                reason = f"resizing gives it {shape[2]}×{shape[1]} pixels, more than data.max_pixels={self._max_pixels}"
                bad |= dict.fromkeys(chunk_places, reason)
                continue
            if out is not None and out.shape[1:] == shape[1:]:
                images = out[chunk_places[0] : chunk_places[-1] + 1]
            else:
                images = np.empty(shape, np.uint8)
            if not is_rendered:
                with timing("decode"):
                    failures = views.render(stored_images, part, images, flips[part])
                    bad |= {int(places[number]): reason for number, reason in failures.items()}
            try:
                for op, op_keys in later_ops:
                    images = op.apply(images, op_keys[part])
            except TransformError as error:
                raise TransformError(chunk_places[error.place], str(error)) from None
            if self.per_image_transforms:
                yield from self._one_by_one(images, chunk_places, keys[part], annotations, bad)
            else:
                yield chunk_places, images

    def _one_by_one(
        self, images: np.ndarray, places: list[int], keys: Keys, annotations: Annotations | None, bad: dict[int, str]
    ) -> list[tuple[list[int], np.ndarray]]:
        """Takes the good rows of a chunk through the per-image path. Each comes out as a chunk of one."""
        transforms, finished = self.per_image, []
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
                    raise TransformError(place, str(error)) from error
        return finished


def runs(within: slice, is_break: np.ndarray, most: Callable[[int], int]) -> Iterator[slice]:
    """Splits a range after each entry that `is_break` marks, and further so that a run has at most `most(first)`."""
    for first, end in pairwise([within.start, *(within.start + np.flatnonzero(is_break) + 1).tolist(), within.stop]):
        length = max(1, most(first))
        yield from (slice(start, min(start + length, end)) for start in range(first, end, length))
