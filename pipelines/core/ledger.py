"""Counts bad rows against their cap."""

from collections.abc import Iterable
from typing import NamedTuple

from pipelines.core.errors import HeadraceError


class Fault(NamedTuple):
    """A bad row, and where it is stored."""

    split: str
    row_id: int
    file: str
    row: int
    reason: str


class Ledger:
    """The distinct bad rows that have been consumed."""

    def __init__(self, cap: int, faults: Iterable[Fault] = ()) -> None:
        self.cap = cap
        self.faults = {(fault.split, fault.row_id): fault for fault in faults}

    def add(self, faults: Iterable[Fault]) -> None:
        """Records the rows, and raises at the first that is past the cap."""
        for fault in faults:
            self.faults.setdefault((fault.split, fault.row_id), fault)
            if len(self.faults) > self.cap:
                raise HeadraceError(
                    f"Bad row {fault.row} of {fault.file}: {fault.reason}. That makes {len(self.faults)}, "
                    f"and data.max_bad_rows={self.cap}. Raise it to replace bad rows with good ones; "
                    "`python -m app.describe describe.scan=true` finds them all."
                )
