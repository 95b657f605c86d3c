"""An order that gives each batch rows of like length."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from headrace.order.base import Mark, Order, Picks, ReadLengths
from headrace.order.draws import derive, permutation
from headrace.order.memo import recent


@dataclass(frozen=True, eq=False, kw_only=True)
class ByLength(Order):
    """Sorts the rows in each window of any order by length, cuts them into batches, and shuffles those.

    A row only trades places with others of its own lane, source and epoch. So every batch keeps each source's share,
    and takes the same rank of length from each. Rows that share a batch with another window stay as they were
    drawn. So do those of the epoch's tail, unless it `sorts_tail`.
    """

    order: Order
    batch_size: int
    seed: int | None  # None leaves the batches from shortest to longest
    sorts_tail: bool = False  # then the short last batch takes its window's longest rows
    read_lengths: ReadLengths | None = None

    @property
    def parts(self) -> list[Order]:
        return [self.order]

    @property
    def lanes(self) -> Sequence[Order]:
        return self.order.lanes

    @property
    def _part(self) -> int:
        return self.batch_size // len(self.lanes)

    def reading_lengths(self, read: ReadLengths) -> Self:
        return replace(self, order=self.order.reading_lengths(read), read_lengths=read)

    def is_filler(self, positions: np.ndarray) -> np.ndarray | None:
        return self.order.is_filler(positions)

    def _lengths(self, row_ids: np.ndarray) -> np.ndarray:
        assert self.read_lengths
        if not len(row_ids):
            return row_ids
        groups, of_row = np.unique(self.table.starts.searchsorted(row_ids, "right") - 1, return_inverse=True)
        shifts = self.table.starts[groups] - (np.cumsum(self.table.rows[groups]) - self.table.rows[groups])
        return self.read_lengths(groups)[row_ids - shifts[of_row]]

    @property
    def _full_steps(self) -> int:
        return min(lane.num_samples for lane in self.lanes) // self._part

    def _sorted_steps(self, epoch: int, window: int) -> range:
        """The steps of an epoch that lie wholly in a window, and have no filler unless they are its tail."""
        positions, size = self.window_range(epoch, window), self.batch_size
        has_tail = self.sorts_tail and self.keeps_lanes_apart and positions.stop == self.num_samples
        stop = -(-positions.stop // size) if has_tail else min(positions.stop // size, self._full_steps)
        return range(-(-positions.start // size), stop)

    @recent(lambda self: 2 * len(self.lanes))
    def _sorted(self, epoch: int, window: int, lane: int) -> Picks:
        return self._sorted_from(epoch, window, lane)[0]

    def _sorted_from(self, epoch: int, window: int, lane: int) -> tuple[Picks, np.ndarray]:
        """A lane's rows for those steps, and their positions in `order`, with a row of the arrays for each step."""
        steps = self._sorted_steps(epoch, window)
        positions = np.array(steps)[:, None] * self.batch_size + lane * self._part + np.arange(self._part)
        wanted = np.minimum(positions.ravel(), self.num_samples - 1)
        (row_ids, keys), passes = self.order.picks(epoch, wanted), self.order.passes(epoch, wanted)
        real = min(len(wanted), self.lanes[lane].num_samples - steps.start * self._part)  # any fillers come last
        passes = np.zeros(real, np.int8) if passes is None else passes[:real]
        ranks = np.arange(len(steps))  # of each step, from the shortest batch to the longest
        if self.seed is not None:
            count = min(steps.stop, self._full_steps) - steps.start
            ranks[:count] = permutation(derive(self.seed, "buckets", epoch, window), count)
        chosen = np.arange(len(wanted)).reshape(positions.shape)
        by_length = np.lexsort((self._lengths(row_ids[:real]), passes))
        chosen.flat[np.lexsort((np.repeat(ranks, self._part)[:real], passes))] = by_length
        return Picks(row_ids[chosen], keys[chosen]), positions.ravel()[chosen]

    def marks(self, epoch: int, position: int, later: np.ndarray) -> list[list[Mark]]:
        window, step = self.window_at(epoch, position), position // self.batch_size
        inside = self._sorted_steps(epoch, window)
        if not inside.start < step < inside.stop:
            return self.order.marks(epoch, position, later)
        taken = [self._sorted_from(epoch, window, lane)[1][: step - inside.start] for lane in range(len(self.lanes))]
        return self.order.marks(epoch, inside.start * self.batch_size, np.sort(taken, axis=None))

    def picks(self, epoch: int, positions: np.ndarray) -> Picks:
        row_ids, keys = np.empty(len(positions), np.int64), np.empty(len(positions), np.uint64)
        steps, slots = np.divmod(positions, self.batch_size)
        (lanes, slots), is_left = np.divmod(slots, self._part), np.ones(len(positions), bool)
        for window in range(self.window_at(epoch, positions[0]), self.window_at(epoch, positions[-1]) + 1):
            inside = self._sorted_steps(epoch, window)
            is_inside = (inside.start <= steps) & (steps < inside.stop)
            is_left &= ~is_inside
            for lane in np.unique(lanes[is_inside]).tolist():
                own = is_inside & (lanes == lane)
                cells = steps[own] - inside.start, slots[own]
                row_ids[own], keys[own] = (array[cells] for array in self._sorted(epoch, window, lane))
        if is_left.any():
            row_ids[is_left], keys[is_left] = self.order.picks(epoch, positions[is_left])
        return Picks(row_ids, keys)

    def following(self, epoch: int, position: int) -> Iterator[Picks]:
        """A bad row is replaced by one of like length, unless that might be another lane's or source's."""
        if self.order.passes(epoch, np.array([position])) is None:
            return super().following(epoch, position)
        (bad,) = self.picks(epoch, np.array([position])).row_ids
        return (pick for pick in self.order.following(epoch, position) if pick.row_ids[0] != bad)

    def window_starts(self, epoch: int) -> np.ndarray:
        return self.order.window_starts(epoch)

    def groups_between(self, epoch: int, start: int, stop: int) -> np.ndarray:
        first, last = self.window_around(epoch, start), self.window_around(epoch, stop - 1)
        return self.order.groups_between(epoch, first.start, last.stop)

    def next_use(self, group: int, epoch: int, position: int) -> tuple[int, int]:
        next_epoch, use = self.order.next_use(group, epoch, self.window_around(epoch, position).start)
        return max((epoch, position), (next_epoch, self.window_around(next_epoch, use).start))
