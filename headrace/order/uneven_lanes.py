"""Lanes in the rest of an epoch, when one may have lost more rows than another.

They take turns as ever. Once a lane has run out, the others close up, so that every batch is full and no row is lost.
Only in that tail does a rank read other lanes' row groups.

    lanes of 2, 5 and 4 samples, in parts of 2   | a a  b b  c c | b b  c c  b |
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from headrace.order.base import NEVER
from headrace.order.lanes import Lanes


@dataclass(frozen=True, eq=False, kw_only=True)
class UnevenLanes(Lanes):
    """A *turn* is a part from each lane that still has samples."""

    @property
    def keeps_lanes_apart(self) -> bool:
        return False

    @cached_property
    def num_samples(self) -> int:
        return int(self._lane_samples.sum())

    def _before(self, turns: np.ndarray) -> np.ndarray:
        """How many samples each lane gives before each of some turns, as turns × lanes."""
        return np.minimum(turns[:, None] * self._part, self._lane_samples)

    @cached_property
    def _stretches(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Stretches of like turns: the first turn and position of each, and where each lane begins in one of them."""
        full = self._lane_samples // self._part
        turns = np.unique([0, *full, *(full + 1)])
        sizes = self._before(turns + 1) - self._before(turns)
        return turns, self._before(turns).sum(axis=1), np.pad(np.cumsum(sizes, axis=1), ((0, 0), (1, 0)))

    def _in_lanes(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        turns, firsts, edges = self._stretches
        stretch = firsts.searchsorted(positions, "right") - 1
        passed, slots = np.divmod(positions - firsts[stretch], edges[stretch, -1])
        lanes = (edges[stretch, 1:] <= slots[:, None]).sum(axis=1)
        return lanes, (turns[stretch] + passed) * self._part + slots - edges[stretch, lanes]

    def is_filler(self, positions: np.ndarray) -> None:
        return None

    def _reached(self, position: int) -> np.ndarray:
        if position >= self.num_samples:
            return self._lane_samples
        (lane,), (own,) = self._in_lanes(np.array([position]))
        before, after = self._before(own // self._part + np.arange(2))
        return np.concatenate([after[:lane], [own], before[lane + 1 :]])

    def groups_between(self, epoch: int, start: int, stop: int) -> np.ndarray:
        spans = zip(self.orders, self._reached(start).tolist(), self._reached(stop).tolist(), strict=True)
        return np.unique(np.concatenate([lane.groups_between(epoch, first, end) for lane, first, end in spans]))

    def next_use(self, group: int, epoch: int, position: int) -> tuple[int, int]:
        uses, reached = [(NEVER, 0)], self._reached(position).tolist()
        for lane in self._parts_that_read(group):
            next_epoch, own = self.orders[lane].next_use(group, epoch, reached[lane])
            uses.append(max((epoch, position), (next_epoch, int(self._before(np.array([own // self._part])).sum()))))
        return min(uses)
