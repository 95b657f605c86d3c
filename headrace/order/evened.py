"""Shares an epoch's short last step evenly among the ranks, repeating the epoch's first samples where it must.

positions, of 21 | 16 17 18 19 20 |
`Batcher`        | 16 17 18 19 | 20          |
"spread"         | 16 17 18    | 19 20       |    only a rank that would have none gets a repeat
"equal"          | 16 17 18    | 19 20  0    |    as from Torch's DistributedSampler
"full"           | 16 17 18 19 | 20  0  1  2 |    as from Accelerate
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from headrace.order.batcher import Batcher

LastStep = Literal["spread", "equal", "full"]


@dataclass(frozen=True, eq=False)
class Evened(Batcher):
    last_step: LastStep = "spread"

    def positions(self, *, step: int, steps: int, rank: int, world_size: int) -> tuple[int, np.ndarray]:
        epoch, positions = super().positions(step=step, steps=steps, rank=rank, world_size=world_size)
        if len(last := self._of_last_step(step + steps - 1, rank, world_size)):
            earlier = positions[: (steps - 1) * self.rank_batch_size(world_size)]
            positions = np.concatenate([earlier, last[last < self.order.num_samples]])
        return epoch, positions

    def repeats(self, *, step: int, rank: int, world_size: int) -> np.ndarray:
        last = self._of_last_step(step, rank, world_size)
        return np.sort(last[last >= self.order.num_samples] % self.order.num_samples)

    def _of_last_step(self, step: int, rank: int, world_size: int) -> np.ndarray:
        """A rank's positions if the step is short, which may go past the epoch's end. Any other step has none."""
        first = self.place_of(step)[1] * self.batch_size
        if (left := self.order.num_samples - first) >= self.batch_size:
            return np.empty(0, np.int64)
        sizes = {"spread": max(left, world_size), "equal": left + -left % world_size, "full": self.batch_size}
        return first + np.array_split(np.arange(sizes[self.last_step]), world_size)[rank]
