"""A plan whose global batch is equal parts, each drawn from row groups of its own, so that a node reads only a few.

The row groups are dealt to the lanes once, as to windows. The lanes are then laid end to end and cut to equal numbers
of rows, so two neighbours may share a row group. Each lane is shuffled like a table, in windows of its own.

    a global batch   |   lane 0    |   lane 1    |   lane 2    |   lane 3    |
    ranks            |  0   |  1   |  2   |  3   |  4   |  5   |  6   |  7   |
    nodes            |             0             |             1             |
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from headrace.order import windows
from headrace.order.base import BasePlan, Picks
from headrace.order.draws import derive
from headrace.order.memo import recent
from headrace.order.plan import Plan


class Lane(NamedTuple):
    """A lane's plan counts only its own row groups and rows."""

    plan: Plan
    groups: np.ndarray  # the table's number of each, ascending
    first_row_ids: np.ndarray  # the table's id of the first row that the lane has of each

    def row_ids(self, own_row_ids: np.ndarray) -> np.ndarray:
        groups = np.searchsorted(self.plan.group_starts, own_row_ids, side="right") - 1
        return own_row_ids - self.plan.group_starts[groups] + self.first_row_ids[groups]


def _deal(whole: Plan, count: int) -> Iterator[Lane]:
    lane_of = np.arange(len(whole.group_rows))
    if whole.shuffle:
        runs = windows.split_into_runs(whole.group_strata, count)
        lane_of = windows.deal(whole.group_rows.astype(float), runs, count, derive(whole.seed, "lanes"))
    order = np.argsort(lane_of, kind="stable")
    ends = np.cumsum(whole.group_rows[order])
    starts = ends - whole.group_rows[order]
    for number, (start, end) in enumerate(pairwise(np.arange(count + 1) * whole.num_rows // count)):
        own = np.arange(np.searchsorted(ends, start, side="right"), np.searchsorted(starts, end))
        own = own[np.argsort(order[own])]
        groups, firsts = order[own], np.maximum(starts[own], start)
        plan = replace(
            whole,
            group_rows=np.minimum(ends[own], end) - firsts,
            group_bytes=whole.group_bytes[groups],
            group_strata=whole.group_strata[groups],
            seed=int(derive(whole.seed, "lane", number)[0]) >> 1,
            batch_size=whole.batch_size // count,
        )
        yield Lane(plan, groups, whole.group_starts[groups] + firsts - starts[own])


@dataclass(frozen=True, eq=False, kw_only=True)
class Lanes(BasePlan):
    """A window here is a stretch of steps in which no lane moves on by over half a window of its own."""

    lanes: Sequence[Lane]
    seed: int

    @classmethod
    def of(cls, whole: Plan, count: int) -> Self:
        """`count` must divide the batch size, and be no more than the rows."""
        shared = {
            name: getattr(whole, name) for name in ("group_rows", "group_bytes", "batch_size", "drop_last", "seed")
        }
        return cls(lanes=list(_deal(whole, count)), **shared)

    @property
    def _part(self) -> int:
        return self.batch_size // len(self.lanes)

    @property
    def num_samples(self) -> int:
        """Without `drop_last`, each lane's part of the last batch is filled up by itself. See `is_filler`."""
        return self.num_rows if self.drop_last else self._steps_for(self.num_rows) * self.batch_size

    @cached_property
    def _lane_rows(self) -> np.ndarray:
        return np.array([lane.plan.num_rows for lane in self.lanes])

    def _in_lanes(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The lane of each position, and its position there."""
        steps, slots = np.divmod(positions, self.batch_size)
        return slots // self._part, steps * self._part + slots % self._part

    def is_filler(self, positions: np.ndarray) -> np.ndarray:
        lanes, own = self._in_lanes(positions)
        return own >= self._lane_rows[lanes]

    def groups_of(self, ranks: range, world_size: int) -> np.ndarray:
        count, used = len(self.lanes), np.zeros(len(self.group_rows), bool)
        for lane in self.lanes[ranks.start * count // world_size : -(-ranks.stop * count // world_size)]:
            used[lane.groups] = True
        return used

    @cached_property
    def groups_by_lane(self) -> np.ndarray:
        joined = np.concatenate([lane.groups for lane in self.lanes])
        return joined[np.sort(np.unique(joined, return_index=True)[1])]

    @cached_property
    def _window_steps(self) -> int:
        steps = [
            plan.num_rows // plan.num_windows // self._part // 2 for plan, *_ in self.lanes if plan.num_windows > 1
        ]
        return max(1, min([self.steps_per_epoch, *steps]))

    @cached_property
    def num_windows(self) -> int:
        return max(1, -(-self.steps_per_epoch // self._window_steps))

    @cached_property
    def largest_window_bytes(self) -> int:
        return sum(lane.plan.largest_window_bytes for lane in self.lanes)

    def window_at(self, epoch: int, position: int) -> int:
        return position // self.batch_size // self._window_steps

    def _picks(self, epoch: int, window: int, row_ids: np.ndarray) -> Picks:
        return Picks(window, row_ids, derive(self.seed, "sample", epoch, row_ids))

    def picks(self, epoch: int, positions: np.ndarray) -> list[Picks]:
        (numbers, own), row_ids = self._in_lanes(positions), np.empty(len(positions), np.int64)
        own = np.minimum(own, self._lane_rows[numbers] - 1)
        for number in np.unique(numbers).tolist():
            lane, is_own = self.lanes[number], numbers == number
            row_ids[is_own] = lane.row_ids(
                np.concatenate([pick.row_ids for pick in lane.plan.picks(epoch, own[is_own])])
            )
        of_window = positions // self.batch_size // self._window_steps
        runs = np.split(np.arange(len(positions)), np.flatnonzero(np.diff(of_window)) + 1)
        return [self._picks(epoch, int(of_window[run[0]]), row_ids[run]) for run in runs]

    def following(self, epoch: int, position: int) -> Iterator[Picks]:
        """A bad row is replaced from its own lane."""
        number, own = map(int, self._in_lanes(np.int64(position)))  # type: ignore[arg-type]
        for pick in self.lanes[number].plan.following(epoch, own):
            yield self._picks(epoch, self.window_at(epoch, position), self.lanes[number].row_ids(pick.row_ids))

    def _own_range(self, plan: Plan, window: int) -> tuple[int, int]:
        """The positions of a lane that a window here takes. That is never none, since a filler repeats the last."""
        start, stop = (min(n * self._window_steps, self.steps_per_epoch) * self._part for n in (window, window + 1))
        return min(start, plan.num_rows - 1), max(1, min(stop, plan.num_rows))

    @recent(4)
    def window_groups(self, epoch: int, window: int) -> np.ndarray:
        groups = [
            own_groups[plan.window_groups(epoch, own_window)]
            for plan, own_groups, _ in self.lanes
            for own_window in plan.windows_between(epoch, *self._own_range(plan, window))
        ]
        return np.unique(np.concatenate(groups))

    @cached_property
    def _lane_spans(self) -> np.ndarray:
        """For each row group: the first lane that has rows of it, and one past the last."""
        spans = np.tile([len(self.lanes), 0], (len(self.group_rows), 1))
        for number, lane in enumerate(self.lanes):
            spans[lane.groups, 0], spans[lane.groups, 1] = np.minimum(spans[lane.groups, 0], number), number + 1
        return spans

    def next_use(self, group: int, epoch: int, window: int) -> tuple[int, int]:
        uses = []
        for plan, groups, _ in self.lanes[slice(*self._lane_spans[group])]:
            own_window = plan.window_at(epoch, self._own_range(plan, window)[0])
            next_epoch, own_window = plan.next_use(int(np.searchsorted(groups, group)), epoch, own_window)
            first = plan.window_range(next_epoch, own_window).start // self._part // self._window_steps
            uses.append(max((epoch, window), (next_epoch, min(first, self.num_windows - 1))))
        return min(uses)
