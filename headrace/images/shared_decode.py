"""Makes several views of each image, each with transforms of its own, from one decode."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from headrace.images.augment import Augmenter, DrawnViews, runs
from headrace.images.codecs.decode import Box, Cell
from headrace.images.stored import StoredImages
from headrace.images.views import Views, shrunk
from headrace.kernel import jpeg
from headrace.order.draws import Keys, derive
from headrace.samples import buffers
from headrace.samples.stage_clock import timing

_HELD_PIXELS = 2**22  # of the decoded images that wait for their next view


class _DecodedRegion:
    """The region of an image that holds all its views, decoded at the scale of the most detailed one."""

    def __init__(self, images: StoredImages, number: int, region: list[int], shrink: int, small: list[int]) -> None:
        self._images, self._number, self._region, self._shrink, self._small = images, number, region, shrink, small
        self.height, self.width = images.sizes[number].tolist()

    @cached_property
    def _pixels(self) -> np.ndarray:
        files, number = self._images.files, self._number
        if files and files.lengths[number]:
            pixels = jpeg.decode_region(files[number : number + 1], self._small, self._shrink)
            if pixels is not None:
                return pixels
        return self._images[number].crop(self._region, shrink=self._shrink)

    def crop(self, box: Box, *, shrink: int = 1, out: np.ndarray | None = None) -> np.ndarray:
        pixels, (top, left, height, width) = self._pixels, box
        is_reduced = list(pixels.shape[:2]) == self._small[2:]  # only JPEGs are
        step, (first_row, first_column, *_) = (self._shrink, self._small) if is_reduced else (1, self._region)
        top, left = top + step // 2 - first_row * step, left + step // 2 - first_column * step
        return pixels[top // step : (top + height) // step, left // step : (left + width) // step]


def _regions(images: StoredImages, views: Sequence[Views], shrinks: np.ndarray) -> list[Any]:
    starts = np.min([view.source[:, :2] for view in views], axis=0)
    ends = np.max([view.source[:, :2] + view.source[:, 2:] for view in views], axis=0)
    regions = np.hstack([starts, ends - starts])
    jobs = zip(regions.tolist(), shrinks.tolist(), shrunk(regions, shrinks[:, None]).tolist(), strict=True)
    return [_DecodedRegion(images, number, *job) for number, job in enumerate(jobs)]


def _render_in_kernel(
    images: StoredImages, drawn: Sequence[DrawnViews], shrinks: np.ndarray, outs: Sequence[np.ndarray]
) -> np.ndarray:
    """Writes all the views of each image that the kernel takes, and returns a mask of those images."""
    if not images.files:
        return np.zeros(len(images), bool)
    fits = [(own.views.window[:, 2:] == out.shape[1:3]).all(axis=1) for own, out in zip(drawn, outs, strict=True)]
    views = np.hstack([own.views.for_kernel(slice(None), shrinks, own.flips()[0]) for own in drawn])
    with timing("decode"):
        return jpeg.render(images.files.only(np.all(fits, axis=0)), views, *outs, places=images.places)


def make_views(
    augmenters: Sequence[Augmenter], sizes: Sequence[tuple[int, int]], cells: Sequence[Cell], keys: Keys
) -> tuple[list[np.ndarray], dict[int, str]]:
    """As `Augmenter.batch` for each augmenter, with draws of its own. A row that is bad in one view is bad in all."""
    outs = [buffers.empty((len(cells), *size, 3), np.uint8) for size in sizes]
    images = augmenters[0].open(cells)
    bad = dict(images.bad)
    if images:
        drawn = [augmenter.draw(images, derive(keys, "view", n), None) for n, augmenter in enumerate(augmenters)]
        shrinks = np.min([own.views.shrinks for own in drawn], axis=0)
        is_rendered = _render_in_kernel(images, drawn, shrinks, outs)
        regions = _regions(images, [own.views for own in drawn], shrinks)
        most = np.where(is_rendered, len(images), _HELD_PIXELS // int(images.sizes.prod(axis=1).mean()))
        for part in runs(slice(0, len(images)), np.diff(is_rendered), most.item):
            rendered = is_rendered.item(part.start)
            for augmenter, own, out in zip(augmenters, drawn, outs, strict=True):
                augmenter.fill(out, own._replace(stored_images=regions), part, None, bad, is_rendered=rendered)
            regions[part] = [None] * (part.stop - part.start)
    for out in outs:
        out[list(bad)] = 0
    return outs, bad
