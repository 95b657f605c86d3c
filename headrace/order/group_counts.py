"""How often each class occurs in each row group, in three flat arrays, since there may be millions of row groups."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

_AT_ONCE = 2**20  # entries that are widened to 64 bits


def narrowed(numbers: np.ndarray) -> np.ndarray:
    """Integers of 0 or more, in the smallest type that holds them."""
    return numbers.astype(np.min_scalar_type(numbers.max(initial=0)), copy=False)


@dataclass(frozen=True, eq=False)
class GroupCounts:
    """Each row group has a run of *entries*: a class number and its count of rows. Both may be of any narrow type."""

    starts: np.ndarray  # each row group's first entry, then the number of entries
    classes: np.ndarray
    rows: np.ndarray

    @classmethod
    def of(cls, lengths: Sequence[int] | np.ndarray, classes: np.ndarray, rows: np.ndarray) -> Self:
        """`lengths` has each row group's number of entries."""
        starts = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=starts[1:])
        return cls(starts, classes, rows)

    def __len__(self) -> int:
        """The number of row groups."""
        return len(self.starts) - 1

    def take(self, groups: np.ndarray) -> "GroupCounts":
        lengths = self.starts[groups + 1] - self.starts[groups]
        entries = np.arange(lengths.sum()) + np.repeat(self.starts[groups] - (np.cumsum(lengths) - lengths), lengths)
        return self.of(lengths, self.classes[entries], self.rows[entries])

    def renumbered(self, numbers: np.ndarray) -> "GroupCounts":
        """The counts with `numbers[n]` in place of each class `n`, and without those for which that is −1."""
        classes = narrowed(np.maximum(numbers, 0))[self.classes]
        if (numbers >= 0).all():
            return replace(self, classes=classes)
        is_dropped = (numbers < 0)[self.classes]
        starts = self.starts - np.flatnonzero(is_dropped).searchsorted(self.starts)
        return GroupCounts(starts, classes[~is_dropped], self.rows[~is_dropped])

    def totals(self) -> np.ndarray:
        """The rows of each class in all row groups, as floats, up to the highest class that occurs."""
        totals = np.zeros(int(self.classes.max()) + 1 if len(self.classes) else 0)
        for first in range(0, len(self.classes), _AT_ONCE):
            part = slice(first, first + _AT_ONCE)
            np.add.at(totals, self.classes[part].astype(np.intp), self.rows[part].astype(np.float64))
        return totals

    def balanced(self) -> "GroupCounts":
        """The counts, scaled so that every class has the same total."""
        totals = self.totals()[self.classes]
        return replace(self, rows=np.divide(self.rows, totals, out=totals))

    def commonest(self) -> np.ndarray:
        """Each row group's commonest class: the first of several, and 0 if it has none."""
        result, lengths = np.zeros(len(self), np.int64), np.diff(self.starts)
        firsts = self.starts[:-1][lengths > 0]
        most = np.repeat(np.maximum.reduceat(self.rows, firsts), lengths[lengths > 0])
        highest = np.flatnonzero(self.rows == most)
        result[lengths > 0] = self.classes[highest[highest.searchsorted(firsts)]]
        return result


NO_COUNTS = GroupCounts.of([], np.empty(0, np.uint8), np.empty(0, np.uint8))
