"""Counts bad rows against their cap."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from headrace.errors import HeadraceError


class BadRowRecord(NamedTuple):
    """A bad row, and where it is stored."""

    split: str  # "training" or "validation"
    row_id: int
    file: str
    row: int  # its number in the file
    reason: str


class BadRowLog:
    """The distinct bad rows met so far. `cap` is how many are allowed, which is `data.max_bad_rows`.

    `report` is given all of them whenever there is a new one, before `add` returns or raises.
    """

    def __init__(
        self,
        cap: int,
        bad_rows: Iterable[BadRowRecord] = (),
        report: Callable[[list[BadRowRecord]], object] | None = None,
    ) -> None:
        self.cap, self._report = cap, report
        self.bad_rows = {(bad_row.split, bad_row.row_id): bad_row for bad_row in bad_rows}

    def add(self, bad_rows: Iterable[BadRowRecord]) -> None:
        """Records the rows, and raises at the first that is past the cap."""
        count_before = len(self.bad_rows)
        try:
            for bad_row in bad_rows:
                self.bad_rows.setdefault((bad_row.split, bad_row.row_id), bad_row)
                if len(self.bad_rows) > self.cap:
                    raise HeadraceError(
                        f"Bad row {bad_row.row} of {bad_row.file}: {bad_row.reason}. That makes {len(self.bad_rows)}, "
                        f"and data.max_bad_rows={self.cap}. Raise it to go on without bad rows; "
                        "`headrace describe describe.scan=true` finds them all."
                    )
        finally:
            if self._report and len(self.bad_rows) > count_before:
                self._report(list(self.bad_rows.values()))
