"""Draws each image's view (its leading crops and resize) from its size alone, and decodes only what that needs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import cv2
import numpy as np

from headrace.errors import BadRow
from headrace.images.annotations import Annotations
from headrace.images.cells import EmbeddedCells
from headrace.images.codecs.decode import Box, Cell, StoredImage, cut, shrunk
from headrace.images.codecs.depth import BitDepth
from headrace.images.codecs.jpeg import decodes_without_warning
from headrace.images.geometry import whole
from headrace.images.ops import Crop, Flip, Op, Resize, mirror
from headrace.images.resize import kernel_filters, resize
from headrace.kernel import jpeg, library
from headrace.order.draws import Keys, derive
from headrace.samples.stage_clock import timing

# A JPEG can be decoded at 1/2, 1/4 or 1/8 scale. Entry n is the divisor for a source n times the output's side.
_SHRINKS = np.array([1, 1, 2, 2, 4, 4, 4, 4, 8])


def leading(ops: Sequence[Op]) -> list[Crop | Resize]:
    """The first operations, which a view can hold: crops, with at most one resize among them."""
    held: list[Crop | Resize] = []
    for op in ops:
        if not (isinstance(op, Crop) or (isinstance(op, Resize) and all(isinstance(own, Crop) for own in held))):
            break
        held.append(op)
    return held


class StoredImages(Sequence[StoredImage]):
    """The images of those cells whose headers are good. Without `fast`, the kernel takes none of them.

    `places` has each image's offset among the cells, and `sizes` its upright height and width. `bad` says why each
    other cell is bad, by place. `files` is None if the kernel takes no image.
    """

    def __init__(self, cells: Sequence[Cell], *, max_pixels: int, fast: bool, depth: BitDepth | None = None) -> None:
        self._cells, self._open = cells, partial(StoredImage, max_pixels=max_pixels, fast=fast, depth=depth)
        files, sizes = None, np.zeros((len(cells), 2), np.int64)
        if fast and library.find():
            files = cells.files if isinstance(cells, EmbeddedCells) else jpeg.Files.of(list(cells))
            sizes = jpeg.read_sizes(files)
        pixels = sizes[:, 0] * sizes[:, 1]
        is_taken = (pixels > 0) & (pixels <= max_pixels)

        self.bad: dict[int, str] = {}
        self._opened: dict[int, StoredImage] = {}
        for place in np.flatnonzero(~is_taken).tolist():
            try:
                image = self._opened[place] = self._open(cells[place])
                sizes[place] = image.height, image.width
            except BadRow as error:
                self.bad[place] = str(error)
        self.places = np.delete(np.arange(len(cells)), list(self.bad))
        self.sizes = sizes[self.places]
        self._all_files = files
        self.files = files.only(is_taken)[self.places] if files and is_taken.any() else None

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, number: Any) -> Any:
        place = self.places.item(number)
        return self._opened.get(place) or self._open(self._cells[place])

    def whole_jpegs(self) -> np.ndarray:
        """A mask of the JPEGs whose data can be followed to their last pixel, with no damage that must be patched."""
        if not self.files:
            files = (image.upright_jpeg for image in self)
            return np.array([bool(data and decodes_without_warning(data)) for data in files])
        last_pixels = np.array([[0, 0, 1, 1, 1, 1, 1, 0, 0, 0, jpeg.BILINEAR]] * len(self))
        last_pixels[:, :2] = self.sizes - 1
        return jpeg.render(self.files, last_pixels, np.empty((len(self), 1, 1, 3), np.uint8))

    def crop(self, number: int, box: Box, shrink: int, out: np.ndarray | None = None) -> np.ndarray:
        """As `StoredImage.crop`, for one of the images: in the kernel if that takes it, and otherwise in the codecs."""
        pixels = None
        if self.files and self.files.lengths[number]:
            pixels = jpeg.decode_region(self.files[number : number + 1], shrunk(box, shrink), shrink)
        if pixels is not None:
            return pixels
        image = self[number]
        if not self._all_files:
            return image.crop(box, shrink=shrink, out=out)
        soundness = self._all_files.soundness(self.places.item(number))
        image.is_sound = soundness.value
        pixels = image.crop(box, shrink=shrink, out=out)
        soundness.value = image.is_sound
        return pixels


class Views:
    """The views of the images whose headers are good, as some operations draw them from a key for each row.

    Each takes the region `source`, resizes it to `resized` with the filter `interpolation`, and keeps `window` of that.
    Those in the mask `flips` are mirrored as they are decoded, which is free. `rest` has the operations that are left.
    """

    def __init__(self, images: StoredImages, ops: Sequence[Op], keys: Keys, annotations: Annotations | None) -> None:
        self.images, self.keys, self.annotations = images, keys[images.places], annotations
        self.shared: SharedDecoder | None = None  # if other views come from the same decode
        self.keyed_ops = [(op, derive(self.keys, "op", number)) for number, op in enumerate(ops)]
        held, window = leading(ops), whole(images.sizes)
        source, resized, self.interpolation = window, None, np.full(len(images), cv2.INTER_LINEAR)
        for op, (_, op_keys) in zip(held, self.keyed_ops, strict=False):
            region = op.regions(window[:, 2:], op_keys)
            window = np.hstack([window[:, :2] + region[:, :2], region[:, 2:]])
            if isinstance(op, Resize):
                source, resized, self.interpolation = window, op.sizes(window[:, 2:]), op.filters(op_keys)
                window = whole(resized)
        if resized is None:
            source, resized, window = window, window[:, 2:], whole(window[:, 2:])
        self.source, self.resized, self.window = source, resized, window
        # The divisor of the scale at which a JPEG is decoded. That never goes below the output's resolution.
        self.shrinks = _SHRINKS[np.minimum(np.minimum(*(source[:, 2:] // resized).T), 8)]
        self.flips, self.rest = np.zeros(len(images), bool), self.keyed_ops[len(held) :]
        if self.rest and isinstance(flip := self.rest[0][0], Flip) and flip.horizontal:
            self.flips = flip.chosen(self.rest.pop(0)[1])

    def for_kernel(self, part: slice, shrinks: np.ndarray) -> np.ndarray:
        """Some of the views as `jpeg.render` takes them, given the scale of each."""
        regions, resized = np.column_stack(shrunk(self.source[part].T, shrinks)), self.resized[part]
        filters = kernel_filters(self.interpolation[part], regions[:, 2:], resized)
        return np.column_stack([regions, shrinks, resized, self.window[part, :2], self.flips[part], filters])

    def render(self, part: slice, out: np.ndarray) -> None:
        """Decodes some views, all of one size, into `out`. Any that fails is zero, and joins `images.bad`."""
        is_rendered = self.shared.is_rendered[part] if self.shared else np.zeros(len(out), bool)
        if self.images.files and not self.shared:
            is_rendered = jpeg.render(self.images.files[part], self.for_kernel(part, self.shrinks[part]), out)
        rest, crop = np.flatnonzero(~is_rendered), self.shared.crop if self.shared else self.images.crop
        columns = self.shrinks, self.interpolation, self.resized, self.window[:, :2], self.source
        jobs = np.column_stack([rest, *(column[part][rest] for column in columns)])
        for n, shrink, interpolation, height, width, top, left, *box in jobs.tolist():
            target, is_unscaled = out[n], out.shape[1:3] == (height, width) == (box[2], box[3])
            try:
                pixels = crop(part.start + n, box, shrink, target if is_unscaled else None)
                if not is_unscaled:
                    resize(pixels, (height, width), interpolation, target, (top, left))
                elif not np.may_share_memory(pixels, target):
                    target[:] = pixels
            except BadRow as error:
                self.images.bad[self.images.places.item(part.start + n)], target[:] = str(error), 0
        mirror(out, rest[self.flips[part][rest]], horizontal=True)


class SharedDecoder:
    """Decodes the region of an image that holds all its views, once, at the scale of the most detailed one.

    The kernel writes all the views that it can to `outs` straight away. The other images wait in `held`.
    """

    def __init__(self, drawn: Sequence[Views], outs: Sequence[np.ndarray]) -> None:
        self._images = images = drawn[0].images
        starts = np.min([views.source[:, :2] for views in drawn], axis=0)
        ends = np.max([views.source[:, :2] + views.source[:, 2:] for views in drawn], axis=0)
        self._boxes, self._shrinks = np.hstack([starts, ends - starts]), np.min([own.shrinks for own in drawn], axis=0)
        self.held: dict[int, np.ndarray] = {}
        self.is_rendered = np.zeros(len(images), bool)
        if images.files:
            fits = [(views.window[:, 2:] == out.shape[1:3]).all(axis=1) for views, out in zip(drawn, outs, strict=True)]
            table = np.hstack([views.for_kernel(slice(None), self._shrinks) for views in drawn])
            files = images.files.only(np.all(fits, axis=0))
            with timing("decode"):
                self.is_rendered = jpeg.render(files, table, *outs, places=images.places)

    def crop(self, number: int, box: Box, shrink: int, out: np.ndarray | None = None) -> np.ndarray:
        outer, shrink = self._boxes[number].tolist(), self._shrinks.item(number)
        if number not in self.held:
            self.held[number] = self._images.crop(number, outer, shrink)
        if self.held[number].shape[:2] != shrunk(outer, shrink)[2:]:  # only JPEGs are reduced
            shrink = 1
        (top, left, height, width), (first_row, first_column, _, _) = shrunk(box, shrink), shrunk(outer, shrink)
        return cut(self.held[number], (top - first_row, left - first_column, height, width))
