"""The interface of a task whose samples are sequences of tokens, packed from several rows."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from headrace.order.draws import Keys
from headrace.samples.base import Batch, Made, Samples
from headrace.samples.rows import Rows

IGNORED = -100  # a label that no loss counts, as in Torch and transformers


class Runs(NamedTuple):
    """Runs of tokens to copy from rows into a ticket's sequences. All are int64."""

    places: np.ndarray  # of the run's row
    starts: np.ndarray  # in the row
    counts: np.ndarray
    targets: np.ndarray  # in the sequences, laid end to end

    def take(self, chosen: np.ndarray) -> "Runs":
        return Runs(*(values[chosen] for values in self))

    def expanded(self) -> tuple[np.ndarray, np.ndarray]:
        """For each token of the runs: its offset in its run, and its target."""
        offsets = np.arange(self.counts.sum()) - np.repeat(np.cumsum(self.counts) - self.counts, self.counts)
        return offsets, np.repeat(self.targets, self.counts) + offsets


class PackedSamples(Samples):
    """Makes `input_ids`, `labels` and `position_ids`. A subclass overrides `lengths` and `pack`.

    A bad row must have a length of at least 1, so that a batch meets it. It becomes padding, since another row in its
    place would move every later token.
    """

    padding: Mapping[str, Any] = {"input_ids": 0, "labels": IGNORED, "position_ids": 0}
    narrow = ("input_ids", "labels", "position_ids")
    packs_rows = True

    def pack(self, rows: Rows, runs: Runs, arrays: Batch) -> dict[int, str]:
        """Writes the runs into flat int32 arrays. Returns the reason why each bad run's row is bad, by run."""
        raise NotImplementedError

    def make(self, rows: Rows, keys: Keys) -> Made:
        """Makes no arrays, but finds the bad rows."""
        lengths = self.lengths(rows).astype(np.int64)
        runs = Runs(np.arange(len(rows)), np.zeros_like(lengths), lengths, np.cumsum(lengths) - lengths)
        return Made({}, self.pack(rows, runs, {name: np.empty(lengths.sum(), np.int32) for name in self.padding}))
