"""What the values in a table's masks mean: the class of each, and which value is ignored."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from headrace.errors import BadRow
from headrace.images.codecs.masks import MOST_VALUES
from headrace.images.mask_survey import WHITE, WIDE_WHITE
from headrace.lake.labels import Label, class_names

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
