"""The rows of a table that a run has stopped reading. They keep their ids, so that all other rows keep theirs."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

_STARTS, _ENDS, _STEPS, _DELETED = range(4)


@dataclass(frozen=True, eq=False)
class LeftOut:
    """Disjoint runs of row ids, in ascending order. Each is left out from some step on."""

    # 4×N: each run's first id, its end, that step, and 1 if the table has deleted it or 0 if a filter refuses it.
    runs: np.ndarray = field(default_factory=lambda: np.empty((4, 0), np.int64))

    def __len__(self) -> int:
        """The number of rows."""
        return int(self._totals[-1])

    @cached_property
    def _totals(self) -> np.ndarray:
        """The rows in all runs before each, then in all."""
        return np.concatenate([[0], np.cumsum(self.runs[_ENDS] - self.runs[_STARTS])])

    def at(self, step: int) -> "LeftOut":
        """Those that are left out at a step."""
        return LeftOut(self.runs[:, self.runs[_STEPS] <= step])

    def deleted(self) -> "LeftOut":
        return LeftOut(self.runs[:, self.runs[_DELETED] > 0])

    def shifted(self, first_row_id: int) -> "LeftOut":
        """The same rows, in a split whose other tables come first."""
        return LeftOut(self.runs + np.array([[first_row_id], [first_row_id], [0], [0]]))

    def with_rows(self, row_ids: np.ndarray, step: int, *, deleted: bool) -> "LeftOut":
        """Also leaves out these ascending rows, from a step on. One that is left out already keeps its own step."""
        if not len(row_ids := row_ids[~self.has(row_ids)]):
            return self
        breaks = np.flatnonzero(np.diff(row_ids) > 1)
        starts, lasts = row_ids[np.append(0, breaks + 1)], row_ids[np.append(breaks, -1)]
        runs = np.hstack([self.runs, np.stack(np.broadcast_arrays(starts, lasts + 1, step, int(deleted)))])
        return LeftOut(runs[:, np.argsort(runs[_STARTS])])

    def rewound(self, step: int, *, keeps_deleted: bool) -> "LeftOut":
        """For a run that goes back to a step. Rows left out then or later are wanted again, unless deleted."""
        if not (is_later := self.runs[_STEPS] >= step).any():
            return self
        runs = self.runs[:, ~is_later | ((self.runs[_DELETED] > 0) & keeps_deleted)]
        runs[_STEPS] = np.minimum(runs[_STEPS], step)
        return LeftOut(runs)

    def moved(self, former_ids: np.ndarray) -> "LeftOut":
        """The same rows in a copy of the table in another order, given the id that each of its rows had here."""
        row_ids = np.flatnonzero(self.has(former_ids))
        runs = self.runs[:, self.runs[_ENDS].searchsorted(former_ids[row_ids], "right")]
        return LeftOut(np.vstack([row_ids, row_ids + 1, runs[_STEPS:]]))

    def has(self, row_ids: np.ndarray) -> np.ndarray:
        return self.runs[_STARTS].searchsorted(row_ids, "right") > self.runs[_ENDS].searchsorted(row_ids, "right")

    def between(self, edges: np.ndarray) -> np.ndarray:
        """How many rows are left out from each of some ascending ids up to the next."""
        begun = self.runs[_STARTS].searchsorted(edges)
        beyond = np.maximum(np.append(0, self.runs[_ENDS])[begun] - edges, 0)
        return np.diff(self._totals[begun] - beyond)

    @cached_property
    def _kept_before(self) -> np.ndarray:
        return self.runs[_STARTS] - self._totals[:-1]

    def ids_of(self, numbers: np.ndarray) -> np.ndarray:
        """The ids of rows, given their numbers among those that are not left out."""
        return numbers + self._totals[self._kept_before.searchsorted(numbers, "right")]

    def to_bytes(self) -> bytes:
        """The gaps and lengths of the runs, with their high bytes together, since those compress to nothing."""
        starts, ends, *others = self.runs
        values = np.stack([starts - np.append(0, ends)[:-1], ends - starts, *others]).astype("<i8")
        return values.view(np.uint8).reshape(-1, 8).T.tobytes()

    @classmethod
    def from_bytes(cls, content: bytes) -> "LeftOut":
        values = np.frombuffer(content, np.uint8).reshape(8, -1).T.copy().view("<i8")
        gaps, lengths, *others = values.reshape(4, -1).astype(np.int64)
        ends = np.cumsum(gaps + lengths)
        return cls(np.stack([ends - lengths, ends, *others]))
