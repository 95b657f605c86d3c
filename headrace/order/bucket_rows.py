"""Gives the rows of each bucket of a table an order of their own, in each lane.

A bucket is shuffled and weighted as if it were a table. But most row groups hold rows of every bucket, so all buckets
deal them to lanes and windows as the whole table does. Each row group is then needed at one time, and on one node.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from headrace.order.arrangement import Arrangement
from headrace.order.base import NEVER, Order, Picks, RowGroups
from headrace.order.draws import derive
from headrace.order.lanes import FEWEST_LANE_SAMPLES
from headrace.order.memo import recent
from headrace.order.renumbered import Renumbered
from headrace.order.shuffled import Share, Shuffled


def in_buckets(rows: Arrangement, buckets: np.ndarray, count: int) -> list[Order]:
    """The order of each lane of the first bucket, then of the second, and so on. `buckets` has that of each row."""
    whole, guide = rows.shuffled, _Guide(replace(rows, weights=None))
    by_bucket = np.argsort(buckets, kind="stable").astype(np.min_scalar_type(whole.table.starts[-1]))
    each = np.split(by_bucket, np.cumsum(np.bincount(buckets, minlength=count))[:-1])
    weight = None if rows.weights is None else rows.weights.sum(dtype=np.float64)
    orders: list[Order] = []
    for bucket, offsets in enumerate(each):
        weights = None if rows.weights is None else rows.weights[offsets]
        share = 0 if weights is None else weights.sum(dtype=np.float64) / weight
        draws = len(offsets) if weights is None else max(int(share > 0), round(share * len(buckets)))
        lanes: list[Order] = [Empty(whole.table)] * rows.lanes
        if draws:
            others = _OtherRows(offsets + offsets.dtype.type(whole.first_row_id))
            own = replace(rows, shuffled=_of_bucket(whole, bucket, others, guide), weights=weights, draws=draws)
            if draws >= rows.lanes * (1 if weights is None else FEWEST_LANE_SAMPLES):
                lanes = [Renumbered(lane, whole.table, others) for lane in own.rows()]
            else:
                lanes[bucket % rows.lanes] = Renumbered(replace(own, lanes=1).rows()[0], whole.table, others)
        orders += lanes
    return orders


@dataclass(frozen=True, eq=False)
class Empty(Order):
    """A lane of a bucket that has no rows there."""

    all_rows: RowGroups

    @property
    def table(self) -> RowGroups:
        return self.all_rows

    @property
    def is_shuffled(self) -> bool:
        return False

    @property
    def num_samples(self) -> int:
        return 0

    @cached_property
    def groups(self) -> np.ndarray:
        return np.empty(0, np.int64)

    def picks(self, epoch: int, positions: np.ndarray) -> Picks:
        return Picks(self.groups, np.empty(0, np.uint64))

    def window_starts(self, epoch: int) -> np.ndarray:
        return np.zeros(2, np.int64)

    def groups_between(self, epoch: int, start: int, stop: int) -> np.ndarray:
        return self.groups

    def next_use(self, group: int, epoch: int, position: int) -> tuple[int, int]:
        return NEVER, 0


@dataclass(frozen=True, eq=False)
class _OtherRows:
    """The rows that a bucket's order leaves out."""

    kept: np.ndarray  # the ids of the bucket's own, ascending

    def has(self, row_ids: np.ndarray) -> np.ndarray:
        row_ids = row_ids.astype(self.kept.dtype)  # or NumPy would widen all of `kept`
        return self.kept.searchsorted(row_ids) == self.kept.searchsorted(row_ids, "right")

    def ids_of(self, numbers: np.ndarray) -> np.ndarray:
        return self.kept[numbers].astype(np.int64)


@dataclass(frozen=True, eq=False)
class _Guide:
    """How the whole table deals its row groups. Its arrays have an entry for each of those."""

    rows: Arrangement

    @property
    def groups(self) -> np.ndarray:
        return self.rows.shuffled.groups

    @cached_property
    def _lanes(self) -> Sequence[Shuffled]:
        rows = self.rows if self.rows.shuffled.num_samples >= self.rows.lanes else replace(self.rows, lanes=1)
        return [lane.shuffled for lane in rows.rows()]

    @cached_property
    def num_windows(self) -> int:
        return max(lane.num_windows for lane in self._lanes)

    @cached_property
    def places_in_lanes(self) -> np.ndarray:
        whole = self.rows.shuffled
        return np.argsort(whole.dealt_to_lanes(self.rows.lanes, whole.share.rows.astype(np.float64)))

    @recent(4)
    def window_of(self, epoch: int) -> np.ndarray:
        windows = np.empty(len(self.groups), np.int64)
        for lane in self._lanes:
            own = lane.layout(epoch).window_of
            windows[self.groups.searchsorted(lane.groups)] = own * self.num_windows // lane.num_windows
        return windows


@dataclass(frozen=True, eq=False, kw_only=True)
class _Guided(Shuffled):
    guide: _Guide

    @cached_property
    def num_windows(self) -> int:
        return self.guide.num_windows

    def dealt_to_lanes(self, count: int, sizes: np.ndarray) -> np.ndarray:
        return np.argsort(self.guide.places_in_lanes[self.guide.groups.searchsorted(self.groups)])

    def dealt_to_windows(self, epoch: int) -> np.ndarray:
        return self.guide.window_of(epoch)[self.guide.groups.searchsorted(self.groups)]


def _of_bucket(whole: Shuffled, bucket: int, others: _OtherRows, guide: _Guide) -> Shuffled:
    """The order of a table that has only a bucket's rows, in the same row groups."""
    rows = np.diff(others.kept.searchsorted(whole.table.starts.astype(others.kept.dtype)))
    seed = int(derive(whole.seed, "bucket", bucket)[0]) >> 1
    own = replace(whole, share=Share.of(replace(whole.table, rows=rows)), seed=seed, first_row_id=0)
    if not whole.enabled:  # then all buckets follow the table's order anyway
        return own
    return _Guided(guide=guide, **{field.name: getattr(own, field.name) for field in fields(own)})
