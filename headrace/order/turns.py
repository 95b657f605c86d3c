"""Mixes sources sample by sample, so that an epoch may have any length, as that of a bucket must.

The sources are halved again and again, and two halves take turns as the pixels of a line do. So if each weight is a
whole number of samples, an epoch of their sum has exactly so many of each.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

from headrace.order.base import NEVER
from headrace.order.interleave import Interleave
from headrace.order.mixture import Mixture

_WEIGHT_BITS = 38  # which leaves room in an int64 for the samples that are asked for at once


class Turns(Interleave):
    """An interleave whose every step is one sample. The weights never change, and may all be 0."""

    def __init__(self, weights: Sequence[Fraction]) -> None:
        self.batch_size, self.changes = 1, [0]
        scale = 2 ** max(0, _WEIGHT_BITS - int(sum(weights)).bit_length())
        self._sums = np.cumsum([0, *(round(weight * scale) for weight in weights)]).tolist()
        self._sources = range(len(weights))

    @property
    def shares(self) -> np.ndarray:
        return np.diff(self._sums)[None] / max(1, self._sums[-1])

    def _halves(self, sources: range) -> tuple[range, range, int, int]:
        """The two halves of some sources, the weight of the first, and that of both."""
        first, second, start = sources[: len(sources) // 2], sources[len(sources) // 2 :], self._sums[sources.start]
        return first, second, self._sums[first.stop] - start, max(1, self._sums[sources.stop] - start)

    def count_before(self, source: int, step: int) -> int:
        sources = self._sources
        while len(sources) > 1:
            first, second, part, whole = self._halves(sources)
            of_first = (step * part + whole // 2) // whole
            sources, step = (first, of_first) if source in first else (second, step - of_first)
        return step

    def counts_before(self, step: int) -> list[int]:
        return [self.count_before(source, step) for source in self._sources]

    def counts(self, step: int) -> list[int]:
        return np.subtract(self.counts_before(step + 1), self.counts_before(step)).tolist()

    def step_that_draws(self, source: int, number: int, earliest: int) -> int:
        if self._sums[source] == self._sums[source + 1]:
            return NEVER
        return bisect_left(range(NEVER), number + 1, earliest, key=lambda step: self.count_before(source, step + 1))

    def drawn(self, steps: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yields each source that some ascending steps draw from, with the numbers of its samples and their places."""
        waiting = [(self._sources, steps, np.arange(len(steps)))]
        while waiting:
            sources, numbers, places = waiting.pop()
            if len(places) and len(sources) == 1:
                yield sources.start, numbers, places
            elif len(places):
                first, second, part, whole = self._halves(sources)
                base, rest = divmod(int(numbers[0]) * part + whole // 2, whole)
                since, rest = np.divmod((numbers - numbers[0]) * part + rest, whole)
                is_first, of_first = rest + part >= whole, base + since
                waiting.append((second, (numbers - of_first)[~is_first], places[~is_first]))
                waiting.append((first, of_first[is_first], places[is_first]))


@dataclass(frozen=True, eq=False, kw_only=True)
class MixtureInTurns(Mixture):
    """Its steps are samples, which count from its first epoch."""

    interleave: Turns

    def _in_sources(self, epoch: int, positions: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        for source, numbers, places in self.interleave.drawn(self._step(epoch, 0) + positions):
            yield source, self._offsets[source] + numbers, places

    @cached_property
    def _window_starts(self) -> np.ndarray:
        return super()._window_starts if self.num_samples else np.zeros(2, np.int64)

    def next_use(self, group: int, epoch: int, position: int) -> tuple[int, int]:
        return super().next_use(group, epoch, position) if self.num_samples else (NEVER, 0)
