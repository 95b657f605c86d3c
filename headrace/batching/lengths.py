"""Gets the lengths of a split's rows in a worker, for an order that packs or buckets them."""

import os
from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np
import pyarrow as pa

from headrace.batching.split import Split
from headrace.lake.index import Index
from headrace.lake.row_lengths import LENGTHS
from headrace.samples.base import RowFailure
from headrace.samples.rows import Fetch, Needed
from headrace.samples.stage_clock import timing

_KEPT_GROUPS = 256


def prepared_lengths(index: Index, group: int, read: Callable[[], pa.Table]) -> np.ndarray:
    """The lengths in a row group of one prepared table. Unless they are cached, it prepares what `read` gives, here."""
    assert index.lengths
    if (lengths := index.lengths.cached(identity := index.group_identity(group))) is not None:
        return lengths
    try:
        return index.lengths.of(identity, read())
    except RowFailure as error:
        raise error.located(index, index.first_row_id(group) + np.arange(error.place + 1)) from None


class FetchedLengths:
    """Fetches them under the visit of the ticket that is being built.

    A row store has them beside the rows, unless it holds rows that have yet to be prepared.
    """

    def __init__(self, fetch: Fetch, number: int, split: Split) -> None:
        self._fetch, self._number, self._index, self.visit = fetch, number, split.index, 0
        self._group_rows, self._prepared = split.order.table.rows, lru_cache(_KEPT_GROUPS)(self._count)
        self._workers_prepare = split.workers_prepare

    def __call__(self, groups: np.ndarray) -> np.ndarray:
        if self._workers_prepare:
            # Workers want the same groups at once. Each takes them in its own order, and finds the others' on disk.
            in_own_order = np.random.default_rng(os.getpid()).permutation(groups).tolist()
            by_group = {group: self._prepared(group) for group in in_own_order}
            return np.concatenate([by_group[group] for group in groups.tolist()])
        wanted = {(self._number, group): np.arange(self._group_rows[group]) for group in groups.tolist()}
        with timing("store"):
            parts = self._fetch(wanted, self.visit, Needed(LENGTHS))
        return np.concatenate([table[LENGTHS].to_numpy() for table, _ in parts])

    def _count(self, group: int) -> np.ndarray:
        firsts = np.cumsum([0, *(table.groups.num_rows for table in self._index.tables)])
        source = int(firsts.searchsorted(group, "right")) - 1
        return prepared_lengths(self._index.tables[source], group - int(firsts[source]), partial(self._whole, group))

    def _whole(self, group: int) -> pa.Table:
        with timing("store"):
            ((table, _),) = self._fetch({(self._number, group): np.arange(self._group_rows[group])}, self.visit)
        return table
