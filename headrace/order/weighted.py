"""An order in which each row comes as often as its weight says."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from headrace.order.draws import apportion, derive
from headrace.order.memo import recent
from headrace.order.shuffled import Layout, Shuffled, Windowed


@dataclass(frozen=True, eq=False)
class Weighted(Windowed):
    """An epoch is `draws` rows. Each comes its expected number of times, rounded up or down at random."""

    order: Shuffled
    weights: np.ndarray  # for each row of the table that `order` reads, from its `first_row_id` on
    draws: float

    @property
    def parts(self) -> list[Shuffled]:
        return [self.order]

    def _weights_of(self, member: int) -> np.ndarray:
        share = self.order.share
        start = share.first_row_ids[member] - self.order.first_row_id
        weights = self.weights[start : start + share.rows[member]]
        for offset, begin, end in share.partial_rows_of(member):
            weights = weights.astype(np.float64)
            weights[offset] *= end - begin
        return weights

    @cached_property
    def _member_weights(self) -> np.ndarray:
        each = map(self._weights_of, range(len(self.groups)))  # one at a time, since NumPy widens a copy
        return np.concatenate([np.add.reduceat(weights, [0], dtype=np.float64) for weights in each])

    @cached_property
    def total_weight(self) -> float:
        return float(self._member_weights.sum())

    def expected_draws(self, member: int) -> np.ndarray:
        return self._weights_of(member).astype(np.float64) * (self.draws / self.total_weight)

    @recent(4)
    def layout(self, epoch: int) -> Layout:
        layout, counts = self.order.layout(epoch), np.empty(len(self.groups), np.int64)
        by_window, key = np.concatenate(layout.members), derive(self.order.seed, "draws", epoch)
        counts[by_window] = apportion(self._member_weights[by_window], round(self.draws), key)
        return layout.resized(counts)

    def draw(self, epoch: int, window: int) -> tuple[np.ndarray, np.ndarray]:
        (offsets, _), length = self.order.draw(epoch, window), len(self.window_range(epoch, window))
        if not length:
            return offsets[:0], offsets[:0]
        weights = np.concatenate([self._weights_of(member) for member in self.layout(epoch).members[window]])
        key = derive(self.order.seed, "rows", epoch, window)
        counts = apportion(weights[offsets], length, derive(key, "draws"))
        order = self.order.permutation(derive(key, "repeats"), length)
        repeats = np.arange(length) - np.repeat(np.cumsum(counts) - counts, counts)
        return np.repeat(offsets, counts)[order], repeats[order]
