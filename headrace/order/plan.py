"""Which rows make the batch of any step.

An epoch is a sequence of *positions*. Row groups are dealt into windows, the rows of each window are
permuted, and the windows are laid end to end. Step s takes the next `batch_size` positions and cuts
them among the ranks:

    windows    |        0        |        1        |       2       |
    steps      |   0   |   1   |   2   |   3   |   4   |   5   | tail
    ranks      | 0 | 1 | 0 | 1 | ...
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from headrace.order import windows
from headrace.order.base import BasePlan, Picks
from headrace.order.draws import apportion, derive, permutation
from headrace.order.memo import recent


@dataclass(frozen=True)
class Layout:
    """How one epoch's row groups are divided into windows."""

    window_of: np.ndarray  # the window of each row group
    groups: list[np.ndarray]  # the row groups of each window, in table order
    starts: np.ndarray  # the first position of each window, then the epoch's length


@dataclass(frozen=True, eq=False, kw_only=True)
class Plan(BasePlan):
    """The order of one table's rows in every epoch, as a function of the seed."""

    group_strata: np.ndarray  # an entry for each row group
    seed: int
    shuffle: bool
    window_bytes: int
    window_rows: int | None
    same_every_epoch: bool = False  # whether a sample's key ignores the epoch, as in validation
    weights: np.ndarray | None = None  # one for each row. If given, an epoch is `num_rows` draws, and rows may repeat

    @cached_property
    def _window_shares(self) -> np.ndarray:
        """Each row group's size as a share of one window, by bytes or by rows, whichever gives more windows."""
        by_bytes = np.maximum(self.group_bytes, 1) / self.window_bytes
        by_rows = self.group_rows / (self.window_rows or np.inf)
        return max(by_bytes, by_rows, key=np.sum)

    @cached_property
    def num_windows(self) -> int:
        count = windows.count_windows(self._window_shares)
        return count if self.shuffle else int(windows.cut(self._window_shares, count).max()) + 1

    @cached_property
    def _runs(self) -> list[slice]:
        return windows.split_into_runs(self.group_strata, self.num_windows)

    @property
    def largest_window_bytes(self) -> int:
        """The size of the first epoch's largest window."""
        return int(np.bincount(self.layout(0).window_of, self.group_bytes).max())

    @cached_property
    def _group_weights(self) -> np.ndarray:
        assert self.weights is not None
        groups = np.split(self.weights, self.group_starts[1:-1])  # one at a time, since NumPy widens a copy
        return np.concatenate([np.add.reduceat(weights, [0], dtype=np.float64) for weights in groups])

    @recent(4)
    def layout(self, epoch: int) -> Layout:
        """Divides the row groups into this epoch's windows."""
        if self.shuffle:
            key = derive(self.seed, "deal", epoch)
            window_of = windows.deal(self._window_shares, self._runs, self.num_windows, key)
        else:
            window_of = windows.cut(self._window_shares, windows.count_windows(self._window_shares))
        by_window = np.argsort(window_of, kind="stable")
        edges = np.searchsorted(window_of[by_window], np.arange(self.num_windows + 1))
        lengths = self.group_rows[by_window]
        if self.weights is not None:
            lengths = apportion(self._group_weights[by_window], self.num_rows, derive(self.seed, "draws", epoch))
        return Layout(window_of, np.split(by_window, edges[1:-1]), np.concatenate([[0], np.cumsum(lengths)])[edges])

    def _row_ids(self, groups: np.ndarray) -> np.ndarray:
        counts = self.group_rows[groups]
        return np.arange(counts.sum()) + np.repeat(self.group_starts[groups] - (np.cumsum(counts) - counts), counts)

    @recent(2)
    def _row_order(self, epoch: int, window: int) -> tuple[np.ndarray, np.ndarray | None]:
        """The row id at each position of a window and, with weights, which of that row's draws it is."""
        layout = self.layout(epoch)
        row_ids = self._row_ids(layout.groups[window])
        key = derive(self.seed, "rows", epoch, window)
        if self.shuffle:
            row_ids = row_ids[permutation(key, len(row_ids))]
        if self.weights is None:
            return row_ids, None
        length = int(layout.starts[window + 1] - layout.starts[window])
        draw_counts = apportion(self.weights[row_ids], length, derive(key, "draws"))
        order = permutation(derive(key, "repeats"), length) if self.shuffle else np.arange(length)
        repeats = np.arange(length) - np.repeat(np.cumsum(draw_counts) - draw_counts, draw_counts)
        return np.repeat(row_ids, draw_counts)[order], repeats[order]

    def picks(self, epoch: int, positions: np.ndarray) -> list[Picks]:
        starts = self.layout(epoch).starts
        edges = np.searchsorted(positions, starts)
        return [
            self._picks(epoch, window, positions[edges[window] : edges[window + 1]] - starts[window])
            for window in np.flatnonzero(np.diff(edges)).tolist()
        ]

    def window_at(self, epoch: int, position: int) -> int:
        return int(np.searchsorted(self.layout(epoch).starts, position, side="right")) - 1

    def window_range(self, epoch: int, window: int) -> range:
        """The positions whose samples need a window."""
        return range(*self.layout(epoch).starts[window : window + 2].tolist())

    def windows_between(self, epoch: int, start: int, stop: int) -> range:
        """The windows that the positions from `start` up to `stop` need."""
        return range(self.window_at(epoch, start), self.window_at(epoch, stop - 1) + 1)

    def window_groups(self, epoch: int, window: int) -> np.ndarray:
        return self.layout(epoch).groups[window]

    def next_use(self, group: int, epoch: int, window: int) -> tuple[int, int]:
        epoch += int(self.layout(epoch).window_of[group] < window)
        return epoch, int(self.layout(epoch).window_of[group])

    def end_of_run(self, epoch: int, position: int) -> int:
        if self.weights is not None:  # `following` then passes over the repeats of a row
            return position + 1
        return self.window_range(epoch, self.window_at(epoch, position)).stop

    def following(self, epoch: int, position: int) -> Iterator[Picks]:
        """Yields the other rows of a position's window: those after it, then those before."""
        window = self.window_at(epoch, position)
        row_ids, _ = self._row_order(epoch, window)
        start = position - self.layout(epoch).starts[window]
        seen = {row_ids[start]}
        for ahead in range(1, len(row_ids)):
            offset = (start + ahead) % len(row_ids)
            if row_ids[offset] not in seen:
                seen.add(row_ids[offset])
                yield self._picks(epoch, window, np.array([offset]))

    def _picks(self, epoch: int, window: int, offsets: np.ndarray) -> Picks:
        """The rows at these offsets in a window's order. Each repeat of a row gets a key of its own."""
        row_ids, repeats = self._row_order(epoch, window)
        row_ids = row_ids[offsets]
        keys = derive(self.seed, "sample", 0 if self.same_every_epoch else epoch, row_ids)
        return Picks(window, row_ids, keys if repeats is None else derive(keys, repeats[offsets]))
