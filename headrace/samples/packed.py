"""The runs of tokens from which a task packs its sequences."""

from typing import NamedTuple

import numpy as np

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
