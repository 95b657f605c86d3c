"""Looks at a sample of masks, to tell class numbers from pictures of classes: grey levels, or edges that are soft."""

from collections.abc import Iterable, Mapping

import cv2
import numpy as np

from headrace.images.codecs.masks import MOST_VALUES

WHITE, WIDE_WHITE = 255, MOST_VALUES - 1
_VISIBLE_STEP = 16  # of 255: grey levels that were chosen for the eye differ by at least this much
_AROUND = np.ones((3, 3), np.uint8)


class MaskSurvey:
    """The values in some masks. `seen` lists them in ascending order. `are_lossy` says that they were JPEGs."""

    def __init__(self, masks: Iterable[np.ndarray], *, are_lossy: bool = False) -> None:
        self.are_lossy, self._has_one_beside_white = are_lossy, False
        self.moving_colour: str | None = None  # one that has different numbers in the palettes of different masks
        # By value: all its pixels, those that have a neighbour of another, and those between a lower and a higher one.
        self._pixels, self._edges, self._blends = totals = np.zeros((3, MOST_VALUES), np.int64)
        for mask in map(np.ascontiguousarray, masks):
            lowest, highest = cv2.erode(mask, _AROUND), cv2.dilate(mask, _AROUND)
            chosen = mask.ravel(), mask[lowest != highest], mask[(lowest < mask) & (mask < highest)]
            counts = list(map(np.bincount, chosen))
            for total, own in zip(totals, counts, strict=True):
                total[: len(own)] += own
            self._has_one_beside_white |= len(counts[0]) > WHITE and bool(counts[0][1])
        self.seen: list[int] = np.flatnonzero(self._pixels).tolist()
        self._greys = [value for value in self.seen if value not in (0, WHITE, WIDE_WHITE)]
        is_wide = max(self._greys, default=0) > WHITE or self.seen == [0, WIDE_WHITE]
        self._white = WIDE_WHITE if is_wide else WHITE
        self._step = _VISIBLE_STEP * self._white // WHITE

    def compare_palettes(self, palettes: Iterable[Mapping[str, int]]) -> None:
        """Sets `moving_colour`, given each mask's number for each of its colours."""
        first: dict[str, int] = {}
        pairs = (pair for palette in palettes for pair in palette.items())
        self.moving_colour = next((colour for colour, own in pairs if first.setdefault(colour, own) != own), None)

    @property
    def has_soft_edges(self) -> bool:
        """Whether most values are only the steps from one region to the next, as resizing or JPEG leaves them."""
        if self.are_lossy:
            return max(self.seen, default=0) >= 2 * _VISIBLE_STEP
        # A blend's pixels often lie between a lower and a higher neighbour. A region's seldom do.
        blends = [value for value in self._greys if self._blends[value] > self._pixels[value] / 4]
        if len(blends) <= len(self._greys) / 2 or max(blends) < 2 * _VISIBLE_STEP:
            return False
        extremes = self._pixels[: self._step].sum() + self._pixels[self._white - self._step : self._white + 1].sum()
        flat = self._pixels.sum() - self._edges.sum()
        return bool(max(2 * flat, extremes) > self._pixels.sum() / 2)  # unlike noise or a ramp

    @property
    def has_grey_levels(self) -> bool:
        """Whether the values are spread out for the eye, as 0, 85, 170 and 255 are, or are colours turned grey."""
        if len(self.seen) < 2 or not self._greys:
            return self.seen == [0, WIDE_WHITE]
        darkest, lightest = self._greys[0], self._greys[-1]
        # Class numbers begin low, and lie close together.
        least_steps = len(self._greys) if len(self._greys) > 1 else 4
        return darkest > self._step * 3 / 4 and lightest >= self._step * max(3, least_steps)

    @property
    def mixes_one_and_white(self) -> bool:
        """Whether some masks mark their objects with 1 and the others with 255."""
        return self.seen == [0, 1, WHITE] and not self._has_one_beside_white

    @property
    def levels(self) -> list[int]:
        """The values of the regions, without those of any soft edges between them."""
        if not self.has_soft_edges:
            return self.seen
        levels: list[int] = []
        for value in sorted(self.seen, key=lambda value: -self._pixels[value]):
            is_apart = all(abs(value - level) >= self._step for level in levels)
            if is_apart and self._edges[value] < 0.9 * self._pixels[value]:
                levels.append(value)
        lightest = self._white if self.seen[-1] > self._white / 2 else self.seen[-1]
        return sorted(levels) if len(levels) > 1 else [0, lightest]
