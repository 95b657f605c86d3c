"""The samples of a ticket before they are cut into batches, and what makes them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from headrace.batching.bad_rows import BadRowRecord
from headrace.batching.sample_map import SampleMap
from headrace.batching.split import Split
from headrace.order.base import Order
from headrace.order.draws import Keys
from headrace.samples.base import Batch, Made, RowFailure
from headrace.samples.rows import Rows


class TicketSamples(NamedTuple):
    arrays: Batch  # of all steps end to end, padded to whole batches
    keys: Keys
    kept: list[Batch]  # this and the next have an entry for each step
    bad_rows: list[list[BadRowRecord]]
    stand_in: Callable[[], Batch] | None = None  # gives a real sample, to put where padding will not do


class SampleMaker(ABC):
    """Makes one split's samples. `order` can read its rows' lengths, and `gather` is `rows.gather` for this split."""

    def __init__(self, split: Split, order: Order, gather: Callable[..., Rows]) -> None:
        self._split, self._order, self._gather = split, order, gather

    @abstractmethod
    def make(self, epoch: int, positions: np.ndarray, *, steps: int, size: int, isolate_crashes: bool) -> TicketSamples:
        """The samples at these positions, for so many batches of this size."""

    def stored_rows(self, epoch: int, positions: np.ndarray) -> Rows:
        return self._gather(self._order.picks(epoch, positions).row_ids, positions, epoch=epoch)

    def _mapped_whole(self, sample_map: SampleMap, arrays: Batch, rows: Rows | None, keys: Keys) -> Batch:
        """Maps samples that are each made of several rows, padding and all. No other can replace one of those."""
        own = {name: arrays.pop(name) for name in ("row_id", "valid")}
        try:
            mapped, bad = sample_map(Made(arrays, {}), rows, keys)
            for place, reason in bad.items():
                cause = f"{reason}. A sample that is packed or mixed from several rows cannot be left out"
                raise RowFailure(place, sample_map.functions.setting, cause)
        except RowFailure as error:
            raise error.located(self._split.index, np.maximum(own["row_id"], 0)) from error
        return own | mapped
