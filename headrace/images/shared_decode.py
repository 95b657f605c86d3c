"""Makes several views of each image, each with transforms of its own, from one decode."""

from collections.abc import Sequence

import numpy as np

from headrace.images.augment import Augmenter, runs
from headrace.images.codecs.decode import Box, Cell, cut, shrunk
from headrace.images.views import Decoder, Views
from headrace.kernel import jpeg
from headrace.order.draws import Keys, derive
from headrace.samples import buffers
from headrace.samples.stage_clock import timing

_HELD_PIXELS = 2**22  # of the decoded images that wait for their next view


class _SharedDecoder(Decoder):
    """Decodes the region of an image that holds all its views, once, at the scale of the most detailed one.

    The kernel writes all the views that it can to `outs` straight away. The other images wait in `held`.
    """

    def __init__(self, drawn: Sequence[Views], outs: Sequence[np.ndarray]) -> None:
        super().__init__(images := drawn[0].images)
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

    def render(self, views: Views, part: slice, out: np.ndarray) -> np.ndarray:
        return self.is_rendered[part]

    def crop(self, number: int, box: Box, shrink: int, out: np.ndarray | None = None) -> np.ndarray:
        outer, shrink = self._boxes[number].tolist(), self._shrinks.item(number)
        if number not in self.held:
            self.held[number] = super().crop(number, outer, shrink)
        if self.held[number].shape[:2] != shrunk(outer, shrink)[2:]:  # only JPEGs are reduced
            shrink = 1
        (top, left, height, width), (first_row, first_column, _, _) = shrunk(box, shrink), shrunk(outer, shrink)
        return cut(self.held[number], (top - first_row, left - first_column, height, width))


def make_views(
    augmenters: Sequence[Augmenter], sizes: Sequence[tuple[int, int]], cells: Sequence[Cell], keys: Keys
) -> tuple[list[np.ndarray], dict[int, str]]:
    """As `Augmenter.batch` for each augmenter, with draws of its own. A row that is bad in one view is bad in all."""
    outs = [buffers.empty((len(cells), *size, 3), np.uint8) for size in sizes]
    if images := augmenters[0].open(cells):
        drawn = [augmenter.draw(images, derive(keys, "view", n)) for n, augmenter in enumerate(augmenters)]
        decoder = _SharedDecoder(drawn, outs)
        most = np.where(decoder.is_rendered, len(images), _HELD_PIXELS // int(images.sizes.prod(axis=1).mean()))
        for part in runs(slice(0, len(images)), np.diff(decoder.is_rendered), most.item):
            for augmenter, views, out in zip(augmenters, drawn, outs, strict=True):
                views.decoder = decoder
                augmenter.fill(out, views, part)
            decoder.held.clear()
    for out in outs:
        out[list(images.bad)] = 0
    return outs, images.bad
