"""Runs of tokens that have yet to be packed, and how they are cut into the pieces of sequences."""

from typing import NamedTuple

import numpy as np


class TokenRuns(NamedTuple):
    """All are int64."""

    row_ids: np.ndarray
    starts: np.ndarray  # in the row
    counts: np.ndarray
    places: np.ndarray  # on a line on which the neighbouring parts of a row touch, and no runs overlap

    def take(self, chosen: np.ndarray) -> "TokenRuns":
        return TokenRuns(*(values[chosen] for values in self))

    def cut(self, begins: np.ndarray, width: int) -> tuple["TokenRuns", np.ndarray]:
        """Given where each run begins on a line of sequences, returns their pieces and where each of those begins."""
        ends, firsts = begins + self.counts, begins // width
        pieces = (ends - 1) // width - firsts + 1  # of each run
        runs = np.repeat(np.arange(len(begins)), pieces)
        lefts = (firsts[runs] + np.arange(len(runs)) - (np.cumsum(pieces) - pieces)[runs]) * width
        targets = np.maximum(begins[runs], lefts)
        skipped, counts = targets - begins[runs], np.minimum(ends[runs], lefts + width) - targets
        return TokenRuns(self.row_ids[runs], self.starts[runs] + skipped, counts, self.places[runs] + skipped), targets

    def joined(self) -> "TokenRuns":
        """The runs in the order of their places, with the pieces of a row that touch made one again."""
        row_ids, starts, counts, places = runs = self.take(np.argsort(self.places, kind="stable"))
        goes_on = (np.diff(row_ids) == 0) & (np.diff(starts) == counts[:-1]) & (np.diff(places) == counts[:-1])
        firsts = np.flatnonzero(np.append(True, ~goes_on)[: len(row_ids)])
        return runs.take(firsts)._replace(counts=np.add.reduceat(counts, firsts))

    def from_place(self, place: int) -> "TokenRuns":
        skipped = np.clip(place - self.places, 0, self.counts)
        runs = TokenRuns(self.row_ids, self.starts + skipped, self.counts - skipped, self.places + skipped)
        return runs.take(runs.counts > 0)
