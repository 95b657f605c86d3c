"""What the values in a table's masks mean, and the survey that tells class numbers from pictures of classes."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
import pyarrow as pa

from headrace.errors import BadRow
from headrace.images.codecs.masks import MOST_VALUES
from headrace.lake.labels import Label, class_names

WHITE, WIDE_WHITE = 255, MOST_VALUES - 1
_VISIBLE_STEP = 16  # of 255: grey levels that were chosen for the eye differ by at least this much
_AROUND = np.ones((3, 3), np.uint8)
_NO_CLASS = -1
NOISE = 8  # how far from its class's level a pixel of a soft mask may be, if there are more than two classes


@dataclass(frozen=True)
class MaskClasses:
    """The fields are the arguments of `task.samples`, as a saved model gives them again."""

    names: list[Label]  # by class number
    ignore: int  # the stored value that is left out, unless it is white and one of `levels`
    white_is_one: bool = False  # the masks are black and white, so 255 stands for class 1
    levels: Sequence[int] | None = None  # the stored value of each class, if that is not its number
    soft_edges: bool = False  # a value between two levels is an edge, and no mistake
    is_white_open: bool = False  # no argument: there are two classes, and no mask or setting has said what 255 is

    @property
    def ignored(self) -> int:
        """The value that ignored pixels have in a batch."""
        if self.levels is None or self.ignore >= len(self.names):
            return self.ignore
        return WHITE if len(self.names) <= WHITE else WIDE_WHITE

    @property
    def dtype(self) -> np.dtype:
        return np.min_scalar_type(max(self.ignored, len(self.names) - 1))

    @cached_property
    def _number_of_value(self) -> np.ndarray:
        levels = np.array(self.levels or range(len(self.names)))
        numbers = np.full(MOST_VALUES, _NO_CLASS, np.int32)
        if self.soft_edges:
            distances = np.abs(np.arange(MOST_VALUES)[:, None] - levels)
            numbers[:] = distances.argmin(axis=1)
            if len(levels) > 2:  # an edge between the darkest and the lightest class passes the levels of the others
                numbers[distances.min(axis=1) > NOISE] = self.ignored
        numbers[levels] = np.arange(len(levels))
        is_a_level = abs(levels - self.ignore).min() <= (NOISE if self.soft_edges else 0)
        if not (is_a_level and self.ignore in (WHITE, WIDE_WHITE)):
            numbers[self.ignore] = self.ignored
        if self.white_is_one:
            numbers[WHITE] = 1
        return numbers

    def numbers(self, values: np.ndarray, renumbering: np.ndarray | None = None) -> np.ndarray:
        """The class numbers of a stored mask. Raises BadRow if it holds a value that is no class.

        `renumbering` is that of the mask's column, if it has one.
        """
        if renumbering is None and not self.levels and not self.white_is_one:  # the values are the numbers already
            is_stray = values.max() >= len(self.names) and (values >= len(self.names)) & (values != self.ignore)
            numbers = values
        else:
            numbers = (self._number_of_value if renumbering is None else renumbering).take(values)
            is_stray = numbers == _NO_CLASS
        if np.any(is_stray):
            raise BadRow(
                f"its mask holds {values[is_stray].max()}, but there are {len(self.names)} classes and {self.ignore} "
                "is ignored (see data.classes and task.samples.ignore; for soft edges, +task.samples.soft_edges=true)"
            )
        return numbers.astype(self.dtype, copy=False)

    def renumbering(self, field: pa.Field) -> np.ndarray | None:
        """The class number of each stored value, if a column names these classes too, but numbers them otherwise."""
        numbers: dict[Label, int] = {name: number for number, name in enumerate(self.names) if isinstance(name, str)}
        stored = stored_names(field)
        if all(numbers.get(name, value) == value or stored.count(name) > 1 for value, name in enumerate(stored)):
            return None
        renumbering = np.full(MOST_VALUES, _NO_CLASS, np.int32)
        renumbering[: len(stored)] = [numbers.get(name, _NO_CLASS) for name in stored]
        if self.ignore >= len(stored):
            renumbering[self.ignore] = self.ignored
        return renumbering


def stored_names(field: pa.Field) -> list[Label]:
    """The classes that a column's metadata names, if any."""
    with suppress(ValueError):
        names = class_names(field)
        if isinstance(names, list) and 1 < len(names) < MOST_VALUES:
            return list(map(str, names))
    return []


class MaskSurvey:
    """The values in some masks. `seen` lists them in ascending order. `are_lossy` says that they were JPEGs."""

    def __init__(self, masks: Iterable[np.ndarray], *, are_lossy: bool = False) -> None:
        self.are_lossy, has_one_beside_white = are_lossy, False
        self.moving_colour: str | None = None  # one that has different numbers in the palettes of different masks
        # By value: all its pixels, those that have a neighbour of another, and those between a lower and a higher one.
        self._pixels, self._edges, self._blends = totals = np.zeros((3, MOST_VALUES), np.int64)
        for mask in map(np.ascontiguousarray, masks):
            lowest, highest = cv2.erode(mask, _AROUND), cv2.dilate(mask, _AROUND)
            chosen = mask.ravel(), mask[lowest != highest], mask[(lowest < mask) & (mask < highest)]
            counts = list(map(np.bincount, chosen))
            for total, own in zip(totals, counts, strict=True):
                total[: len(own)] += own
            has_one_beside_white |= len(counts[0]) > WHITE and bool(counts[0][1])
        self.seen: list[int] = np.flatnonzero(self._pixels).tolist()
        # Whether some masks mark their objects with 1 and the others with 255.
        self.mixes_one_and_white = self.seen == [0, 1, WHITE] and not has_one_beside_white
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
