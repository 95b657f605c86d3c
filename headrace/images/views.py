"""Draws each image's view (its leading crops and resize) from its size alone, and decodes only what that needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import cv2
import numpy as np

from headrace.errors import BadRow
from headrace.images.codecs.decode import Box
from headrace.images.geometry import Regions, Sizes, whole
from headrace.images.ops import Crop, Op, Resize, mirror
from headrace.images.resize import kernel_filters, resize
from headrace.images.stored import StoredImages
from headrace.kernel import jpeg
from headrace.order.draws import Keys

# A JPEG can be decoded at 1/2, 1/4 or 1/8 scale. Entry n is the divisor for a source n times the output's side.
_SHRINKS = np.array([1, 1, 2, 2, 4, 4, 4, 4, 8])


class Croppable(Protocol):
    """What a view needs of an image. `StoredImage` explains it."""

    height: int
    width: int

    def crop(self, box: Box, *, shrink: int = 1, out: np.ndarray | None = None) -> np.ndarray: ...


def count_leading(ops: Sequence[Op]) -> int:
    """Counts the first operations that a view can hold: crops, with at most one resize among them."""
    resized = False
    for count, op in enumerate(ops):
        if not isinstance(op, Crop | Resize) or (resized and isinstance(op, Resize)):
            return count
        resized |= isinstance(op, Resize)
    return len(ops)


def _within(outer: Regions, inner: Regions) -> Regions:
    """Converts regions that are relative to `outer` into the coordinates that `outer` is in."""
    return np.hstack([outer[:, :2] + inner[:, :2], inner[:, 2:]])


def shrunk(regions: Regions, shrinks: np.ndarray) -> Regions:
    """The regions in images decoded at 1/`shrinks` scale, with their edges rounded as in `StoredImage.crop`."""
    starts = regions[:, :2] + shrinks // 2
    first, end = starts // shrinks, (starts + regions[:, 2:]) // shrinks
    return np.hstack([first, end - first])


@dataclass(frozen=True)
class Views:
    """The views of N images. Each takes the region `source`, resizes it to `resized`, and keeps `window` of that."""

    source: Regions
    resized: Sizes
    window: Regions
    interpolation: np.ndarray  # the filter of each resize

    @classmethod
    def draw(cls, sizes: Sizes, transforms: Sequence[tuple[Op, Keys]]) -> "Views":
        """Folds the operations that `count_leading` counts, each with its keys, into one view for each image."""
        source = window = whole(sizes)
        resized, interpolation = None, np.full(len(sizes), cv2.INTER_LINEAR)
        for op, keys in transforms:
            assert isinstance(op, Crop | Resize)
            window = _within(window, op.regions(window[:, 2:], keys))
            if isinstance(op, Resize):
                source, resized, interpolation = window, op.sizes(window[:, 2:]), op.filters(keys)
                window = whole(resized)
        if resized is None:
            return cls(window, window[:, 2:], whole(window[:, 2:]), interpolation)
        return cls(source, resized, window, interpolation)

    @cached_property
    def shrinks(self) -> np.ndarray:
        """The divisor of the scale at which a JPEG is decoded. That never goes below the output's resolution."""
        return _SHRINKS[np.minimum(np.minimum(*(self.source[:, 2:] // self.resized).T), 8)]

    def for_kernel(self, part: slice, shrinks: np.ndarray, flips: np.ndarray) -> np.ndarray:
        """Some of the views as `jpeg.render` takes them, given the scale and the flip of each."""
        regions, resized = shrunk(self.source[part], shrinks[:, None]), self.resized[part]
        filters = kernel_filters(self.interpolation[part], regions[:, 2:], resized)
        return np.column_stack([regions, shrinks, resized, self.window[part, :2], flips, filters])

    def render(
        self, stored_images: Sequence[Croppable], part: slice, out: np.ndarray, flips: np.ndarray | None = None
    ) -> dict[int, str]:
        """Decodes the views of `stored_images[part]`, which must all have one size, into `out`.

        Those in the mask `flips` are mirrored left to right. Returns why any failed, by index in `stored_images`. Their
        pixels are zero.
        """
        source, resized, window = self.source[part], self.resized[part], self.window[part]
        flips = np.zeros(len(out), bool) if flips is None else flips
        shrinks, filters = self.shrinks[part], self.interpolation[part]
        files = stored_images.files if isinstance(stored_images, StoredImages) else None
        rest = np.arange(len(out))
        if files:
            views = self.for_kernel(part, shrinks, flips)
            rest = np.flatnonzero(~jpeg.render(files[part], views, out))
            files = files[part].only(views[:, -1] == jpeg.NO_FILTER)  # of these, the kernel can still decode the region

        size, bad = out.shape[1:3], {}
        jobs = np.column_stack([rest, shrinks[rest], filters[rest], resized[rest], window[rest, :2], source[rest]])
        for n, shrink, interpolation, height, width, top, left, *region in jobs.tolist():
            target, pixels, as_stored = out[n], None, False
            if files and files.lengths[n]:
                pixels = jpeg.decode_region(files[n : n + 1], views[n, :4].tolist(), shrink)
            try:
                if pixels is None:
                    image = stored_images[part.start + n]
                    as_stored = (image.height, image.width) == size == (region[2], region[3]) == (height, width)
                    pixels = image.crop(region, shrink=shrink, out=target if as_stored else None)
                if not as_stored:
                    resize(pixels, (height, width), interpolation, target, (top, left))
                elif not np.may_share_memory(pixels, target):
                    target[:] = pixels
            except BadRow as error:
                bad[part.start + n], target[:] = str(error), 0
        mirror(out, rest[flips[rest]], horizontal=True)
        return bad
