"""An order whose global batch is equal parts, each drawn from row groups of its own, so that a node reads only a few.

The row groups are dealt to the lanes once, as to windows. The lanes are then laid end to end and cut to equal sizes, so
two neighbours may share a row group. Each lane has an order of its own, of any kind.

    a global batch   |   lane 0    |   lane 1    |   lane 2    |   lane 3    |
    ranks            |  0   |  1   |  2   |  3   |  4   |  5   |  6   |  7   |
    nodes            |             0             |             1             |
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from headrace.order.base import NEVER, Mark, Order
from headrace.order.combined import Combined, Route, windows_of_steps
from headrace.order.shuffled import Share, Shuffled

# Given some row groups, yields each with the size of each of its rows, in any order.
RowSizes = Callable[[np.ndarray], Iterator[tuple[int, np.ndarray]]]
FEWEST_LANE_SAMPLES = 8  # a source with fewer for each lane is not cut; see `EveryNth`


def cut_into_lanes(whole: Shuffled, count: int, row_sizes: RowSizes | None = None) -> list[Share]:
    """Cuts a table into shares with equal numbers of rows, or with `row_sizes`, such as weights or tokens, equal sums.

    Where such a sum is reached inside a row, both lanes have a part of that row.
    """
    table, groups = whole.table, whole.groups
    sizes = table.rows[groups].astype(np.float64)
    for group, of_rows in row_sizes(groups) if row_sizes else ():
        sizes[groups.searchsorted(group)] = of_rows.sum(dtype=np.float64)
    dealt = whole.dealt_to_lanes(count, sizes)
    groups, sizes = groups[dealt], sizes[dealt]
    ends = np.cumsum(table.rows[groups])
    starts = ends - table.rows[groups]
    # Each cut is a row's number in the dealt table, and the part of that row which lies before the cut.
    cuts = [(int(ends[-1]) * lane // count, 0.0) for lane in range(count + 1)]
    if row_sizes:
        cuts[1:-1] = _equal_cuts(groups, starts, sizes, count, row_sizes)

    def row_id(number: int) -> int:
        member = ends.searchsorted(number, "right")
        return int(table.starts[groups[member]] + number - starts[member])

    shares = []
    for (first, part_before), (last, part_of_last) in pairwise(cuts):
        end, partial_rows = last + (part_of_last > 0), {}
        if part_before:
            partial_rows[row_id(first)] = (part_before, 1.0)
        if part_of_last:
            partial_rows[row_id(last)] = (part_before if first == last else 0.0, part_of_last)
        own = np.arange(ends.searchsorted(first, "right"), starts.searchsorted(end))
        own = own[np.argsort(groups[own])]
        firsts = np.maximum(starts[own], first)
        row_ids, rows = table.starts[groups[own]] + firsts - starts[own], np.minimum(ends[own], end) - firsts
        shares.append(Share(table, groups[own], first_row_ids=row_ids, rows=rows, partial_rows=partial_rows))
    return shares


def _equal_cuts(
    groups: np.ndarray, first_rows: np.ndarray, sizes: np.ndarray, count: int, row_sizes: RowSizes
) -> Iterator[tuple[int, float]]:
    ends = np.cumsum(sizes)
    wanted = ends[-1] * np.arange(1, count) / count
    members = ends.searchsorted(wanted)
    of_rows = dict(row_sizes(np.unique(groups[members])))
    for member, size in zip(members, wanted, strict=True):
        row_ends = np.concatenate([[0], np.cumsum(of_rows[groups[member]], dtype=np.float64)])
        within = min(size - (ends[member - 1] if member else 0), row_ends[-1])
        row = int(row_ends.searchsorted(within)) - 1
        whole_rows, part = divmod((within - row_ends[row]) / (row_ends[row + 1] - row_ends[row]), 1)
        yield int(first_rows[member] + row + whole_rows), float(part)


@dataclass(frozen=True, eq=False, kw_only=True)
class Lanes(Combined):
    """The numbers of samples in its `orders` may differ by one, or without `drop_last` by a few."""

    batch_size: int
    drop_last: bool

    @property
    def lanes(self) -> Sequence[Order]:
        return self.orders

    @property
    def _part(self) -> int:
        return self.batch_size // len(self.orders)

    @cached_property
    def _lane_samples(self) -> np.ndarray:
        return np.array([lane.num_samples for lane in self.orders])

    @cached_property
    def num_samples(self) -> int:
        """Without `drop_last`, each lane's part of the last batch is filled up by itself. See `is_filler`."""
        steps = -(-int(self._lane_samples.max()) // self._part)
        return int(self._lane_samples.sum()) if self.drop_last else steps * self.batch_size

    def _in_lanes(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The lane of each position, and its position there."""
        steps, slots = np.divmod(positions, self.batch_size)
        return slots // self._part, steps * self._part + slots % self._part

    def is_filler(self, positions: np.ndarray) -> np.ndarray | None:
        lanes, own = self._in_lanes(positions)
        return own >= self._lane_samples[lanes]

    def _routes(self, epoch: int, positions: np.ndarray) -> Iterator[Route]:
        """A filler repeats its lane's last sample."""
        lanes, own = self._in_lanes(positions)
        own = np.minimum(own, self._lane_samples[lanes] - 1)
        for lane in np.unique(lanes).tolist():
            places = np.flatnonzero(lanes == lane)
            yield Route(self.orders[lane], epoch, own[places], places)

    def _reached(self, position: int) -> np.ndarray:
        """How many samples each lane has given before the first position of a step."""
        return np.minimum(position // len(self.orders), self._lane_samples)

    def marks(self, epoch: int, position: int, later: np.ndarray) -> list[list[Mark]]:
        (lanes, own), reached = self._in_lanes(later), self._reached(position).tolist()
        return [lane.marks(epoch, reached[n], own[lanes == n])[0] for n, lane in enumerate(self.orders)]

    @cached_property
    def _window_starts(self) -> np.ndarray:
        drawn = [self._part] * len(self.orders)
        return windows_of_steps(self.orders, drawn, samples=self.num_samples, batch_size=self.batch_size)

    def _own_position(self, lane: Order, position: int) -> int:
        """A lane's first position in the step that holds a position."""
        return min(position // self.batch_size * self._part, lane.num_samples - 1)

    def groups_between(self, epoch: int, start: int, stop: int) -> np.ndarray:
        own_stop = -(-stop // self.batch_size) * self._part
        each = [
            lane.groups_between(epoch, self._own_position(lane, start), min(own_stop, lane.num_samples))
            for lane in self.orders
        ]
        return np.unique(np.concatenate(each))

    def next_use(self, group: int, epoch: int, position: int) -> tuple[int, int]:
        uses = [(NEVER, 0)]
        for lane in (self.orders[number] for number in self._parts_that_read(group)):
            next_epoch, own = lane.next_use(group, epoch, self._own_position(lane, position))
            uses.append(max((epoch, position), (next_epoch, own // self._part * self.batch_size)))
        return min(uses)


@dataclass(frozen=True, eq=False, kw_only=True)
class EveryNth(Combined):
    """One lane's turns at a source that is too small to cut. Together, the lanes take its samples one after another.

    `orders` has just that source's. An epoch here spans as many of its epochs as there are lanes.
    """

    lane: int
    count: int  # of lanes

    @property
    def own_samples(self) -> float:
        return self.num_samples / self.count

    def _routes(self, epoch: int, positions: np.ndarray) -> Iterator[Route]:
        epochs, own = np.divmod(positions * self.count + self.lane, self.num_samples)
        for number in np.unique(epochs).tolist():
            places = np.flatnonzero(epochs == number)
            yield Route(self.orders[0], epoch * self.count + number, own[places], places)

    def packing_totals(self) -> Counter[str]:
        return Counter() if self.lane else super().packing_totals()
