"""Tells which rows a step holds, and which steps hold a row. Both ask the order, and make no sample."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from headrace.batching.lengths import FetchedLengths
from headrace.batching.split import Split
from headrace.lake.source import Source
from headrace.lake.storage import Storage
from headrace.order.access_order import GroupKey
from headrace.order.base import Mark, Order
from headrace.order.batcher import Batcher
from headrace.samples.rows import WHOLE, Needed, Part

_POSITIONS_AT_ONCE = 2**18
_KEPT_GROUPS = 256
_FEWEST_EPOCH_STEPS = 64  # a source that comes round sooner is found faster by looking at every step


class _Row(NamedTuple):
    id: int
    group: int


class StepRows:
    """For the steps of one phase of a split. An order that packs or buckets rows also reads their lengths."""

    def __init__(self, split: Split, storage: Storage) -> None:
        self._batcher, self._index, self._source = split.batcher, split.index, Source(split.index, storage)
        self._is_bucketed = split.training and split.samples.is_bucketed  # then a row moves within its window
        self._counted, lengths_of = FetchedLengths(self._fetch, 0, split), lru_cache(_KEPT_GROUPS)(self._lengths_of)
        self._orders = {
            own.order: own.order.reading_lengths(lambda groups: np.concatenate([*map(lengths_of, groups.tolist())]))
            for own in split.batcher.buckets or [split.batcher]
        }

    def _fetch(self, wanted: Mapping[GroupKey, np.ndarray], visit: int, only: Needed = WHOLE) -> list[Part]:
        return [(self._source.read_compact(group), rows) for (_, group), rows in wanted.items()]

    def _lengths_of(self, group: int) -> np.ndarray:
        source, number = self._index.place_of(group)
        table = self._index.tables[source]
        cached = table.lengths.cached(table.group_identity(number)) if table.lengths else None
        return self._counted(np.array([group])) if cached is None else cached

    def rows(self, step: int) -> np.ndarray:
        """The row ids of a step, in the order of its global batch. A row that is packed is listed once."""
        ((_, batcher, own_step, _),) = self._batcher.by_bucket(step, 1)
        order = self._orders[batcher.order]
        _, row_ids = _drawn(order, *batcher.positions(step=own_step, steps=1, rank=0, world_size=1))
        return row_ids[np.sort(np.unique(row_ids, return_index=True)[1])] if order.sequence_length else row_ids

    def steps_of(self, row_id: int, steps: range) -> set[int]:
        """Those of some steps, all in one epoch, that draw a row or any of its tokens."""
        return {
            steps[places[step - first]]
            for _, batcher, first, places in self._batcher.by_bucket(steps.start, len(steps))
            for step in self._steps_in(batcher, row_id, range(first, first + len(places)))
        }

    def _steps_in(self, batcher: Batcher, row_id: int, steps: range) -> set[int]:
        order, size, (epoch, first) = self._orders[batcher.order], batcher.batch_size, batcher.place_of(steps.start)
        row = _Row(row_id, int(order.table.starts.searchsorted(row_id, "right")) - 1)
        part, in_epoch, found = size // len(order.lanes), range(first, first + len(steps)), set[int]()
        for number, lane in enumerate(order.lanes):
            if row.group not in lane.groups:
                continue
            stretches: Iterable[range] = _windows_that_read(order, row.group, epoch, in_epoch, size)
            if lane.source_shares() and order.keeps_lanes_apart:
                stretches = _turns_in_mixture(lane, row, epoch, in_epoch, part)
                if self._is_bucketed:
                    stretches = {_window_of(order, epoch, step, size) for own in stretches for step in own}
            slots = number * part + np.arange(part) if order.keeps_lanes_apart else np.arange(size)
            positions = _search(order, row, epoch, stretches, size, slots)
            found.update(steps.start + position // size - first for position in positions)
        return {step for step in found if step in steps}


def _drawn(order: Order, epoch: int, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row or piece of a row at some positions: its place among those, and its id."""
    if not len(positions):
        return positions, positions
    if order.sequence_length:
        row_ids, _, counts, targets = order.pieces(epoch, positions)
        in_order = np.argsort(targets, kind="stable")
        in_order = in_order[counts[in_order] > 0]
        return targets[in_order] // order.sequence_length, row_ids[in_order]
    is_filler = order.is_filler(positions)
    places = np.arange(len(positions)) if is_filler is None else np.flatnonzero(~is_filler)
    return places, order.picks(epoch, positions).row_ids[places]


def _search(
    order: Order, row: _Row, epoch: int, stretches: Iterable[range], size: int, slots: np.ndarray
) -> Iterator[int]:
    """The positions that hold a row, among some `slots` of each of some steps of `size` positions."""
    most = max(1, _POSITIONS_AT_ONCE // len(slots))
    for stretch in stretches:
        for first in stretch[::most]:
            positions = (np.arange(first, min(first + most, stretch.stop))[:, None] * size + slots).ravel()
            places, row_ids = _drawn(order, epoch, positions[positions < order.num_samples])
            yield from positions[places[row_ids == row.id]].tolist()


def _window_of(order: Order, epoch: int, step: int, size: int) -> range:
    """The steps that have a part of the window in which a step begins."""
    window = order.window_around(epoch, step * size)
    return range(window.start // size, -(-window.stop // size))


def _windows_that_read(order: Order, group: int, epoch: int, steps: range, size: int) -> Iterator[range]:
    """Those of an epoch's steps that may need a row group. It hops from window to window, as a cache does."""
    step = steps.start
    while step < steps.stop:
        next_epoch, position = order.next_use(group, epoch, step * size)
        if next_epoch != epoch or (step := position // size) >= steps.stop:
            return
        end = max(step + 1, min(-(-order.window_around(epoch, position).stop // size), steps.stop))
        yield range(step, end)
        step = end


def _turns_in_mixture(lane: Order, row: _Row, epoch: int, steps: range, size: int) -> Iterator[range]:
    """Those of an epoch's steps in which a mixture may draw a row.

    A source with a small share is spread over the whole epoch. So the row is found in each of the source's own epochs,
    and then the step at which the source passes that place.
    """

    @cache
    def marks(step: int) -> list[Mark]:
        return lane.marks(epoch, step * size, np.empty(0, np.int64))[0]

    def step_that_passes(source: int, own_epoch: int, position: int) -> int:
        def place_after(step: int) -> tuple[int, int]:
            return marks(step + 1)[source].progress.epoch, marks(step + 1)[source].progress.position

        return steps.start + bisect_right(steps, (own_epoch, position), key=place_after)

    for source, (first, last) in enumerate(zip(marks(steps.start), marks(steps.stop), strict=True)):
        if last.progress.epoch - first.progress.epoch > len(steps) // _FEWEST_EPOCH_STEPS + 1:
            if row.group in first.order.groups or row.group in last.order.groups or first.order is not last.order:
                yield steps
            continue
        step = steps.start
        while step < steps.stop:
            progress, order, _ = marks(step)[source]
            if row.group in order.groups:
                windows = _windows_that_read(order, row.group, progress.epoch, range(order.num_samples), 1)
                for position in _search(order, row, progress.epoch, windows, 1, np.zeros(1, np.int64)):
                    if (found := step_that_passes(source, progress.epoch, position)) < steps.stop:
                        yield range(found, found + 1)
            # The step that ends the source's epoch may hold the start of the next, or even all of it.
            if (step := step_that_passes(source, progress.epoch, order.num_samples) + 1) <= steps.stop:
                yield range(step - 1, step)
