"""How many samples each source gives to each step, and has given before it. Both take arithmetic, not a replay.

A step's batch is a line of `batch_size` samples, cut where the sources' shares add up. The cuts are moved by a fraction
of a sample and then rounded down, so each source gets its share rounded one way or the other. From step to step that
fraction turns by the golden ratio, which spreads the extra samples as evenly as any rotation can.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import accumulate, pairwise

import numpy as np

from headrace.order.base import NEVER

_TURN, _PERIOD = 701_408_733, 1_134_903_170  # neighbouring Fibonacci numbers; a sample has `_PERIOD` parts


class Interleave:
    """`weights` has, for each source, its weight from each step on. Every source has one for step 0.

    If the batch is one of several lanes, each moves the cuts by another fraction of a sample. The lanes then round
    in turn, and together have each source's share to within one sample too.
    """

    def __init__(self, weights: Sequence[Mapping[int, float]], batch_size: int, lane: int = 0, lanes: int = 1) -> None:
        self.batch_size, moved = batch_size, lane * _PERIOD // lanes
        self.changes = sorted({step for schedule in weights for step in schedule})  # at which a weight changes
        self._cuts = []  # from each of those steps on, in parts of a sample
        for step in self.changes:
            current = (Fraction(schedule[max(at for at in schedule if at <= step)]) for schedule in weights)
            sums = [Fraction(), *accumulate(current)]
            self._cuts.append([moved + round(total / sums[-1] * batch_size * _PERIOD) for total in sums])
        self._totals = [[0] * len(self._cuts[0])]  # of each cut, before each of those steps
        for change, step in enumerate(self.changes[1:]):
            self._totals.append([self._total_since(change, cut, step) for cut in range(len(self._cuts[0]))])

    @property
    def shares(self) -> np.ndarray:
        """Each source's share of a batch, with a row for each of `changes`."""
        return np.diff(self._cuts) / (self.batch_size * _PERIOD)

    def counts(self, step: int) -> list[int]:
        """How many samples of a step's batch come from each source."""
        cuts, shift = self._cuts[bisect_right(self.changes, step) - 1], step * _TURN % _PERIOD
        return [end - start for start, end in pairwise((cut + shift) // _PERIOD for cut in cuts)]

    def counts_before(self, step: int) -> list[int]:
        """The sum of `counts` over all earlier steps."""
        totals = [self._cut_total(cut, step) for cut in range(len(self._cuts[0]))]
        return [end - start for start, end in pairwise(totals)]  # the whole turns, which `counts` drops, cancel out

    def count_before(self, source: int, step: int) -> int:
        """One source's entry of `counts_before`."""
        return self._cut_total(source + 1, step) - self._cut_total(source, step)

    def step_that_draws(self, source: int, number: int, earliest: int) -> int:
        """The step, from `earliest` on, that has a source's sample of this number. It is `NEVER` if none has."""
        start, end = earliest, earliest + 1
        while end < NEVER and self.count_before(source, end) <= number:
            start, end = end, min(NEVER, 2 * end - earliest)
        return bisect_left(range(NEVER), number + 1, start, end, key=lambda step: self.count_before(source, step + 1))

    def _cut_total(self, cut: int, step: int) -> int:
        """The sum of one cut's places over all earlier steps."""
        return self._total_since(bisect_right(self.changes, step) - 1, cut, step)

    def _total_since(self, change: int, cut: int, step: int) -> int:
        first = self.changes[change]
        return self._totals[change][cut] + _floor_sum(step - first, self._cuts[change][cut] + first * _TURN)


def _floor_sum(count: int, start: int, slope: int = _TURN, divisor: int = _PERIOD) -> int:
    """The sum of `(start + n * slope) // divisor` for n below `count`, by counting lattice points as Euclid would."""
    total = count * (start // divisor) + count * (count - 1) // 2 * (slope // divisor)
    start, slope = start % divisor, slope % divisor
    rows, rest = divmod(start + count * slope, divisor)
    return total + _floor_sum(rows, rest, divisor, slope) if rows else total


def spread(counts: Sequence[int]) -> np.ndarray:
    """The place in the batch of each source's samples, end to end, such that any rank's part has a fair share too."""
    middles = (numbers_within(counts) + 0.5) / np.repeat(counts, counts)
    return np.argsort(np.argsort(middles, kind="stable"))


def numbers_within(counts: Sequence[int]) -> np.ndarray:
    """For each source's samples, end to end, their numbers from 0."""
    ends = np.cumsum(counts)
    return np.arange(ends[-1]) - np.repeat(ends - counts, counts)
