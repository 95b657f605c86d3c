"""Nests the orders that one table needs: its lanes, and in each the shuffle, the weights and the packing."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from headrace.order.draws import derive
from headrace.order.lanes import cut_into_lanes
from headrace.order.packed import CountLengths, WholeExamples
from headrace.order.shuffled import Shuffled, Windowed
from headrace.order.weighted import Weighted


@dataclass(frozen=True, eq=False, kw_only=True)
class Arrangement:
    """How one table's rows are drawn. Each method returns an order for each lane."""

    shuffled: Shuffled  # of the whole table
    batch_size: int
    weights: np.ndarray | None = None  # for each of its rows
    lanes: int = 1
    draws: int | None = None  # in an epoch, under `weights`; by default, as many as it has rows

    def rows(self, count: CountLengths | None = None) -> list[Windowed]:
        """With `count`, the lanes get equal numbers of tokens, and otherwise of rows."""
        lanes = [self.shuffled] if self.lanes == 1 else self._lanes(count)
        if self.weights is None:
            return list(lanes)
        num_rows = self.draws or self.shuffled.num_samples
        draws = np.diff(np.arange(self.lanes + 1) * num_rows // self.lanes).tolist()
        weighted = [Weighted(lane, self.weights, own) for lane, own in zip(lanes, draws, strict=True)]
        if count:
            total = sum(lane.total_weight for lane in weighted)
            weighted = [replace(lane, draws=num_rows * lane.total_weight / total) for lane in weighted]
        return list(weighted)

    def whole_examples(self, count: CountLengths, *, width: int) -> list[WholeExamples]:
        """Lanes with equal tokens fill slightly different numbers of sequences, so all take as many as the longest."""

        def count_fitting(groups: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
            return ((group, np.where(lengths > width, 0, lengths)) for group, lengths in count(groups))

        drawn = replace(self, shuffled=replace(self.shuffled, keeps_windows=True)).rows(count_fitting)
        lanes = [WholeExamples.of(lane, count, width=width) for lane in drawn]
        most = max(lane.num_samples for lane in lanes)
        return [lane.loosened(most) for lane in lanes]

    def _lanes(self, count: CountLengths | None) -> list[Shuffled]:
        whole = self.shuffled
        shares = cut_into_lanes(whole, self.lanes, count if self.weights is None else partial(self._weighed, count))
        # Two lanes may draw one row by weight, and must not give it the same keys.
        key_seed = whole.seed if self.weights is None else None
        return [
            replace(whole, share=share, seed=int(derive(whole.seed, "lane", number)[0]) >> 1, key_seed=key_seed)
            for number, share in enumerate(shares)
        ]

    def _weighed(self, count: CountLengths | None, groups: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """The `RowSizes` under weights: each row's weight, times its length if that counts."""
        assert self.weights is not None
        for group, lengths in count(groups) if count else ((group, 1) for group in groups.tolist()):
            first, end = self.shuffled.table.starts[group : group + 2] - self.shuffled.first_row_id
            yield group, self.weights[first:end].astype(np.float64) * lengths
