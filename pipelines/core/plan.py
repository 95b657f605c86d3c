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

from pipelines.core import windows
from pipelines.core.draws import Keys, apportion, derive, permutation
from pipelines.core.errors import HeadraceError
from pipelines.core.memo import recent


@dataclass(frozen=True)
class Layout:
    """One epoch's windows."""

    window_of: np.ndarray  # by row group
    groups: list[np.ndarray]  # by window, in table order
    starts: np.ndarray  # the first position of each window, then the epoch's length


@dataclass(frozen=True)
class Picks:
    """Rows of one window, each with the key of its random draws."""

    window: int
    row_ids: np.ndarray
    keys: Keys


@dataclass(frozen=True, eq=False, kw_only=True)
class Plan:
    """The order of a table's rows in every epoch. A row id is a row's place in the filtered table."""

    group_rows: np.ndarray
    group_bytes: np.ndarray
    group_strata: np.ndarray
    seed: int
    shuffle: bool
    window_bytes: int
    window_rows: int | None
    batch_size: int
    drop_last: bool
    same_every_epoch: bool = False
    weights: np.ndarray | None = None  # by row. With them an epoch is `num_rows` draws, and rows may repeat

    @cached_property
    def group_starts(self) -> np.ndarray:
        """The first row id of each row group, then the number of rows."""
        return np.concatenate([[0], np.cumsum(self.group_rows)])

    @property
    def num_rows(self) -> int:
        return int(self.group_starts[-1])

    @property
    def steps_per_epoch(self) -> int:
        whole, tail = divmod(self.num_rows, self.batch_size)
        return whole + (tail > 0 and not self.drop_last)

    @property
    def dropped_rows(self) -> int:
        """Rows left out at the tail of each epoch."""
        return self.num_rows % self.batch_size if self.drop_last else 0

    @cached_property
    def _shares(self) -> np.ndarray:
        by_bytes = np.maximum(self.group_bytes, 1) / self.window_bytes
        by_rows = self.group_rows / (self.window_rows or np.inf)
        return max(by_bytes, by_rows, key=np.sum)

    @cached_property
    def num_windows(self) -> int:
        count = windows.count_windows(self._shares)
        return count if self.shuffle else int(windows.cut(self._shares, count).max()) + 1

    @cached_property
    def _runs(self) -> list[slice]:
        return windows.hands(self.group_strata, self.num_windows)

    @property
    def largest_window_bytes(self) -> int:
        return int(np.bincount(self.layout(0).window_of, self.group_bytes).max())

    @recent(4)
    def layout(self, epoch: int) -> Layout:
        if self.shuffle:
            key = derive(self.seed, "deal", epoch)
            window_of = windows.deal(self._shares, self._runs, self.num_windows, key)
        else:
            window_of = windows.cut(self._shares, windows.count_windows(self._shares))
        by_window = np.argsort(window_of, kind="stable")
        edges = np.searchsorted(window_of[by_window], np.arange(self.num_windows + 1))
        lengths = self.group_rows[by_window]
        if self.weights is not None:
            group_weights = np.add.reduceat(self.weights, self.group_starts[:-1], dtype=np.float64)
            lengths = apportion(group_weights[by_window], self.num_rows, derive(self.seed, "draws", epoch))
        return Layout(window_of, np.split(by_window, edges[1:-1]), np.concatenate([[0], np.cumsum(lengths)])[edges])

    @recent(2)
    def _order(self, epoch: int, window: int) -> tuple[np.ndarray, np.ndarray | None]:
        """The row id at each position of a window and, with weights, which of that row's draws it is."""
        layout = self.layout(epoch)
        counts = self.group_rows[layout.groups[window]]
        shifts = self.group_starts[layout.groups[window]] - (np.cumsum(counts) - counts)
        row_ids = np.arange(counts.sum()) + np.repeat(shifts, counts)
        key = derive(self.seed, "rows", epoch, window)
        if self.shuffle:
            row_ids = row_ids[permutation(key, len(row_ids))]
        if self.weights is None:
            return row_ids, None
        length = int(layout.starts[window + 1] - layout.starts[window])
        times = apportion(self.weights[row_ids], length, derive(key, "draws"))
        order = permutation(derive(key, "repeats"), length) if self.shuffle else np.arange(length)
        repeats = np.arange(length) - np.repeat(np.cumsum(times) - times, times)
        return np.repeat(row_ids, times)[order], repeats[order]

    def rank_batch_size(self, world_size: int) -> int:
        if world_size < 1:
            raise HeadraceError(f"world_size={world_size} must be at least 1.")
        size, rest = divmod(self.batch_size, world_size)
        if rest:
            choices = " or ".join(str(n * world_size) for n in (size, size + 1) if n)
            raise HeadraceError(
                f"loader.batch_size={self.batch_size} does not divide among {world_size} ranks; try {choices}."
            )
        return size

    def positions(self, *, step: int, steps: int, rank: int, world_size: int) -> tuple[int, np.ndarray]:
        """The epoch and the positions of a rank in `steps` steps of one epoch. Tail padding is left off."""
        size = self.rank_batch_size(world_size)
        if step < 0 or not 0 <= rank < world_size:
            raise HeadraceError(f"There is no step {step} for rank {rank} of {world_size}; both count from 0.")
        epoch, first = divmod(step, self.steps_per_epoch)
        offsets = np.arange(first, first + steps) * self.batch_size + rank * size
        positions = (offsets[:, None] + np.arange(size)).ravel()
        return epoch, positions[positions < self.num_rows]

    def picks(self, epoch: int, positions: np.ndarray) -> list[Picks]:
        """The rows at these ascending positions, window by window."""
        starts = self.layout(epoch).starts
        window_of = np.searchsorted(starts, positions, side="right") - 1
        return [
            self._picks(epoch, window, positions[window_of == window] - starts[window])
            for window in np.unique(window_of).tolist()
        ]

    def window_at(self, epoch: int, position: int) -> int:
        return int(np.searchsorted(self.layout(epoch).starts, position, side="right")) - 1

    def following(self, epoch: int, position: int) -> Iterator[Picks]:
        """The other rows of a position's window, each once: those after it, then those before."""
        window = self.window_at(epoch, position)
        row_ids, own = self._order(epoch, window)[0], position - self.layout(epoch).starts[window]
        seen = {row_ids[own]}
        for ahead in range(1, len(row_ids)):
            place = (own + ahead) % len(row_ids)
            if row_ids[place] not in seen:
                seen.add(row_ids[place])
                yield self._picks(epoch, window, np.array([place]))

    def _picks(self, epoch: int, window: int, places: np.ndarray) -> Picks:
        row_ids, repeats = self._order(epoch, window)
        keys = derive(self.seed, "sample", 0 if self.same_every_epoch else epoch, row_ids[places])
        return Picks(window, row_ids[places], keys if repeats is None else derive(keys, repeats[places]))
