"""A worker's end of a row store, on either engine."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from headrace.order.access_order import AccessOrder, GroupKey
from headrace.samples.rows import WHOLE, Needed, Part


class StoreClient(ABC):
    """The `Fetch` of one worker's batch builder.

    It keeps the current window's row groups mapped, or all that it has met if their store will evict none.
    """

    def __init__(self, access_order: AccessOrder) -> None:
        self._access_order, self._visit, self._keeps_all = access_order, -1, False
        self._mapped: dict[GroupKey, pa.Table] = {}

    def __call__(self, wanted: Mapping[GroupKey, np.ndarray], visit: int, only: Needed = WHOLE) -> list[Part]:
        has_moved, self._visit = visit != self._visit, visit
        if has_moved and not self._keeps_all:
            self._mapped = {key: self._mapped[key] for key in self._access_order.groups(visit) if key in self._mapped}
        missing = {key: rows for key, rows in wanted.items() if key not in self._mapped}
        # A store hears of a new visit even if nothing is missing, since it reads ahead from where its clients are.
        copies = self._request(missing, only, has_moved) if missing or has_moved else {}
        return [copies.get(key) or (self._mapped[key], rows) for key, rows in wanted.items()]

    @abstractmethod
    def _request(self, missing: dict[GroupKey, np.ndarray], only: Needed, has_moved: bool) -> dict[GroupKey, Part]:
        """Adds each missing row group to `_mapped`, or returns a copy of its wanted rows. Updates `_keeps_all`."""
