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
        self.bad_rows = {_keys(bad_row)[0]: bad_row for bad_row in bad_rows}
        self._known = {key for bad_row in self.bad_rows.values() for key in _keys(bad_row)}

    def add(self, bad_rows: Iterable[BadRowRecord]) -> list[BadRowRecord]:
        """Records the rows, and returns those that are new. Raises at the first that is past the cap."""
        new = []
        try:
            for bad_row in bad_rows:
                if self._known.isdisjoint(_keys(bad_row)):
                    self._known.update(_keys(bad_row))
                    self.bad_rows[_keys(bad_row)[0]] = bad_row
                    new.append(bad_row)
                if len(self.bad_rows) > self.cap:
                    raise HeadraceError(
                        f"Bad row {bad_row.row} of {bad_row.file}: {bad_row.reason}. That makes {len(self.bad_rows)}, "
                        f"and data.max_bad_rows={self.cap}. Raise it to go on without bad rows; "
                        "`headrace describe describe.scan=true` finds them all."
                    )
        finally:
            if self._report and new:
                self._report(list(self.bad_rows.values()))
        return new


def _keys(bad_row: BadRowRecord) -> list[tuple[object, ...]]:
    """Either tells a row again. Its id changes if `data.refresh` finds files, and its file's URL if the table moves."""
    split, row_id, file, row, _ = bad_row
    return [(split, file, row), (split, row_id, file.rpartition("/")[2], row)]
