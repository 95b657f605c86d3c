"""The samples of a ticket before they are cut into batches, and what makes them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from headrace.batching.bad_rows import BadRowRecord
from headrace.batching.split import Split
from headrace.order.base import Order
from headrace.order.draws import Keys
from headrace.samples.base import Batch
from headrace.samples.rows import Rows


class TicketSamples(NamedTuple):
    arrays: Batch  # of all steps end to end, padded to whole batches
    keys: Keys
    kept: list[Batch]  # this and the next have an entry for each step
    bad_rows: list[list[BadRowRecord]]


class SampleMaker(ABC):
    """Makes one split's samples. `order` can read its rows' lengths, and `gather` is `rows.gather` for this split."""

    def __init__(self, split: Split, order: Order, gather: Callable[..., Rows]) -> None:
        self._split, self._order, self._gather = split, order, gather

    @abstractmethod
    def make(self, epoch: int, positions: np.ndarray, *, steps: int, size: int, isolate_crashes: bool) -> TicketSamples:
        """The samples at these positions, for so many batches of this size."""
