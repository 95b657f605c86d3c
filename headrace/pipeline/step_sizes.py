"""How much each step of a run holds. The batch size and the length of a sequence may change from phase to phase."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import NamedTuple


class Stretch(NamedTuple):
    """Steps of one size, which last until the next stretch begins."""

    first_step: int
    batch_size: int
    sequence_length: int = 0  # if rows are packed

    @property
    def size(self) -> int:
        return self.batch_size * (self.sequence_length or 1)


class StepSizes:
    """A step's *size* is its tokens if rows are packed, and otherwise its samples. Both count any padding."""

    def __init__(self, stretches: Iterable[Stretch] = (Stretch(0, 1),)) -> None:
        self.stretches = list(stretches)
        self._first_steps = [stretch.first_step for stretch in self.stretches]
        lengths = (own.size * (after.first_step - own.first_step) for own, after in pairwise(self.stretches))
        self._totals = [0, *accumulate(lengths)]  # before each stretch

    def at(self, step: int) -> int:
        return self.stretches[bisect_right(self._first_steps, step) - 1].size

    def total(self, steps: int) -> int:
        """The size of the run's first so many steps together."""
        number = bisect_right(self._first_steps, steps) - 1
        return self._totals[number] + (steps - self._first_steps[number]) * self.stretches[number].size

    def tokens(self, steps: int) -> int:
        """As `total` if rows are packed, and otherwise 0."""
        return self.total(steps) if self.stretches[0].sequence_length else 0
