"""Cuts an order into steps, and each step among the ranks.

windows    |        0        |        1        |       2       |
steps      |   0   |   1   |   2   |   3   |   4   |   5   | tail
ranks      | 0 | 1 | 0 | 1 | ...
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from headrace.errors import HeadraceError
from headrace.order.base import Order


def count_steps(samples: int, *, batch_size: int, drop_last: bool) -> int:
    return samples // batch_size if drop_last else -(-samples // batch_size)


class BucketSteps(NamedTuple):
    """Those of some steps that belong to one bucket. Its own batcher gives them one after another."""

    bucket: int | None  # None if there are no buckets
    batcher: "Batcher"
    step: int  # the first, as that counts them
    places: Sequence[int]  # among the steps that were asked for


@dataclass(frozen=True, eq=False)
class Batcher:
    """Maps a step to positions of its order. Steps count from 0, across epochs."""

    order: Order
    batch_size: int  # of the global batch
    drop_last: bool
    # It serves the epochs from this one on, which begins at this step. Earlier ones may have had other lengths.
    first_epoch: int = 0
    first_step: int = 0

    @cached_property
    def steps_per_epoch(self) -> int:
        return count_steps(self.order.num_samples, batch_size=self.batch_size, drop_last=self.drop_last)

    @property
    def num_samples(self) -> int:
        """Of an epoch, with its tail."""
        return self.order.num_samples

    @property
    def dropped_rows(self) -> int:
        """Samples left out at the tail of each epoch."""
        return self.order.num_samples % self.batch_size if self.drop_last else 0

    @property
    def step_shift(self) -> int:
        """What to add to a step, in order to count as if all epochs had the present length."""
        return self.first_epoch * self.steps_per_epoch - self.first_step

    def place_of(self, step: int) -> tuple[int, int]:
        """A step's epoch, and its number in that epoch."""
        return divmod(step + self.step_shift, self.steps_per_epoch)

    def rank_batch_size(self, world_size: int) -> int:
        """The size of one rank's part of the global batch. Raises if the ranks cannot have equal parts."""
        if world_size < 1:
            raise HeadraceError(f"world_size={world_size} must be at least 1.")
        size, rest = divmod(self.batch_size, world_size)
        if rest:
            choices = " or ".join(str(n * world_size) for n in (size, size + 1) if n)
            raise HeadraceError(
                f"loader.batch_size={self.batch_size} does not divide among {world_size} ranks; try {choices}."
            )
        return size

    def check_rank(self, rank: int, world_size: int) -> None:
        """Raises unless the batch divides among this many ranks, and this is one of them."""
        self.rank_batch_size(world_size)
        if not 0 <= rank < world_size:
            raise HeadraceError(f"There is no rank {rank} of {world_size}; ranks count from 0.")

    def check_step(self, step: int, rank: int, world_size: int) -> None:
        self.check_rank(rank, world_size)
        if step < 0:
            raise HeadraceError(f"There is no step {step}; steps count from 0.")

    def positions(self, *, step: int, steps: int, rank: int, world_size: int) -> tuple[int, np.ndarray]:
        """The epoch, and a rank's positions in it, for `steps` steps from `step` on.

        The steps must lie in one epoch. Positions past its last sample are left out, and the caller pads the batch.
        """
        self.check_step(step, rank, world_size)
        size, (epoch, first) = self.rank_batch_size(world_size), self.place_of(step)
        offsets = np.arange(first, first + steps) * self.batch_size + rank * size
        positions = (offsets[:, None] + np.arange(size)).ravel()
        return epoch, positions[positions < self.order.num_samples]

    def repeats(self, *, step: int, rank: int, world_size: int) -> np.ndarray:
        """The ascending positions of samples that follow a rank's own in this step, in place of padding."""
        return np.empty(0, np.int64)

    # With buckets, each has a batcher of its own. Without, this one stands for them.

    @property
    def buckets(self) -> Sequence["Batcher"]:
        return ()

    @property
    def mean_batch_size(self) -> int:
        return self.batch_size

    def by_bucket(self, step: int, steps: int) -> Iterator[BucketSteps]:
        """Passes on `steps` steps from `step` on, which must lie in one epoch."""
        yield BucketSteps(None, self, step, range(steps))

    def positions_of(self, bucket: int | None, epoch: int, own: np.ndarray) -> np.ndarray:
        """Where some positions of a bucket's order lie in `order`."""
        return own

    def changed(self, change: Callable[["Batcher"], "Batcher"]) -> "Batcher":
        """Applies a change to the batcher of each bucket."""
        return change(self)
