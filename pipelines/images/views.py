"""Settles the leading crops and resize of each image from its size alone, and then decodes only for that."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from pipelines.core.draws import Keys
from pipelines.core.errors import BadRow
from pipelines.images.decode import Picture
from pipelines.images.ops import Crop, Op, Regions, Resize, Sizes

_SHRINKS = np.array([1, 1, 2, 2, 4, 4, 4, 4, 8])


def count_leading(ops: Sequence[Op]) -> int:
    """How many of the first operations a view can hold: crops, with at most one resize among them."""
    resized = False
    for place, op in enumerate(ops):
        if not isinstance(op, Crop | Resize) or (resized and isinstance(op, Resize)):
            return place
        resized |= isinstance(op, Resize)
    return len(ops)


def _whole(sizes: Sizes) -> Regions:
    return np.hstack([np.zeros_like(sizes), sizes])


def _within(outer: Regions, inner: Regions) -> Regions:
    return np.hstack([outer[:, :2] + inner[:, :2], inner[:, 2:]])


@dataclass(frozen=True)
class Views:
    """For each picture: take `source`, resize it to `resized`, and keep `window` of that."""

    source: Regions
    resized: Sizes
    window: Regions
    interpolation: int

    @classmethod
    def draw(cls, sizes: Sizes, steps: Sequence[tuple[Op, Keys]]) -> "Views":
        source = window = _whole(sizes)
        resized, interpolation = None, cv2.INTER_LINEAR
        for op, keys in steps:
            assert isinstance(op, Crop | Resize)
            window = _within(window, op.regions(window[:, 2:], keys))
            if isinstance(op, Resize):
                source, resized, interpolation = window, op.sizes(window[:, 2:]), op.interpolation
                window = _whole(resized)
        if resized is None:
            return cls(window, window[:, 2:], _whole(window[:, 2:]), interpolation)
        return cls(source, resized, window, interpolation)

    def render(self, pictures: Sequence[Picture], part: slice, out: np.ndarray) -> dict[int, str]:
        """Writes the views of `pictures[part]` into `out`, and returns why any failed, by place."""
        source, resized, window = self.source[part], self.resized[part], self.window[part]
        # Decoding at 1/2, 1/4 or 1/8 scale never goes below the output's resolution.
        spare = (source[:, 2:] // resized).min(axis=1)
        shrinks = _SHRINKS[np.minimum(spare, 8)].tolist()
        size, bad = out.shape[1:3], {}
        plans = zip(pictures[part], out, source.tolist(), resized.tolist(), window.tolist(), shrinks, strict=True)
        for place, (picture, target, box, (height, width), (top, left, _, _), shrink) in enumerate(plans, part.start):
            as_stored = (picture.height, picture.width) == size == (box[2], box[3]) == (height, width)
            try:
                pixels = picture.crop(box, shrink=shrink, out=target if as_stored else None)
            except BadRow as error:
                bad[place], target[:] = str(error), 0
                continue
            if as_stored:
                if not np.may_share_memory(pixels, target):
                    target[:] = pixels
            elif (height, width) == size:
                cv2.resize(pixels, (width, height), dst=target, interpolation=self.interpolation)
            else:
                pixels = cv2.resize(pixels, (width, height), interpolation=self.interpolation)
                target[:] = pixels[top : top + size[0], left : left + size[1]]
        return bad
