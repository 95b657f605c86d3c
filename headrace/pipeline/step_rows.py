"""Tells which rows a step holds, and which steps hold a row. Both ask the order, and make no sample."""

from collections.abc import Iterator, Mapping
from functools import lru_cache

import numpy as np

from headrace.batching.lengths import FetchedLengths
from headrace.batching.split import Split
from headrace.lake.source import Source
from headrace.lake.storage import Storage
from headrace.order.access_order import GroupKey
from headrace.samples.rows import WHOLE, Needed, Part

_POSITIONS_AT_ONCE = 2**18
_KEPT_GROUPS = 256


class StepRows:
    """For the steps of one phase of a split. An order that packs or buckets rows also reads their lengths."""

    def __init__(self, split: Split, storage: Storage) -> None:
        self._batcher, self._index, self._source = split.batcher, split.index, Source(split.index, storage)
        self._counted, lengths_of = FetchedLengths(self._fetch, 0, split), lru_cache(_KEPT_GROUPS)(self._lengths_of)
        self._order = split.order.reading_lengths(lambda groups: np.concatenate([*map(lengths_of, groups.tolist())]))

    def _fetch(self, wanted: Mapping[GroupKey, np.ndarray], visit: int, only: Needed = WHOLE) -> list[Part]:
        return [(self._source.read_compact(group), rows) for (_, group), rows in wanted.items()]

    def _lengths_of(self, group: int) -> np.ndarray:
        source, number = self._index.place_of(group)
        table = self._index.tables[source]
        cached = table.lengths.cached(table.group_identity(number)) if table.lengths else None
        return self._counted(np.array([group])) if cached is None else cached

    def rows(self, step: int) -> np.ndarray:
        """The row ids of a step, in the order of its global batch. A row that is packed is listed once."""
        _, row_ids = self._drawn(*self._batcher.positions(step=step, steps=1, rank=0, world_size=1))
        return row_ids[np.sort(np.unique(row_ids, return_index=True)[1])] if self._order.sequence_length else row_ids

    def steps_of(self, row_id: int, steps: range) -> set[int]:
        """Those of some steps, all in one epoch, that draw a row or any of its tokens."""
        (epoch, first), size = self._batcher.place_of(steps.start), self._batcher.batch_size
        group = int(self._order.table.starts.searchsorted(row_id, "right")) - 1
        slots, found = self._slots_that_read(group), set[int]()
        if not len(slots):
            return found
        for stretch in self._stretches_that_read(group, epoch, range(first, first + len(steps))):
            positions = (np.array(stretch)[:, None] * size + slots).ravel()
            places, row_ids = self._drawn(epoch, positions[positions < self._order.num_samples])
            found.update((positions[places[row_ids == row_id]] // size - first + steps.start).tolist())
        return found

    def _slots_that_read(self, group: int) -> np.ndarray:
        """The places in a global batch of the lanes that draw from a row group."""
        reads = [group in lane.groups for lane in self._order.lanes]
        return np.flatnonzero(np.repeat(reads, self._batcher.batch_size // len(reads)))

    def _stretches_that_read(self, group: int, epoch: int, steps: range) -> Iterator[range]:
        """Those of an epoch's steps that may need a row group. It hops from window to window, as a cache does."""
        size, step = self._batcher.batch_size, steps.start
        while step < steps.stop:
            next_epoch, position = self._order.next_use(group, epoch, step * size)
            if next_epoch != epoch or (step := position // size) >= steps.stop:
                return
            window_end = -(-self._order.window_around(epoch, position).stop // size)
            end = max(step + 1, min(window_end, steps.stop, step + _POSITIONS_AT_ONCE // size))
            yield range(step, end)
            step = end

    def _drawn(self, epoch: int, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row or piece of a row at some positions: its place among those, and its id."""
        order = self._order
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
