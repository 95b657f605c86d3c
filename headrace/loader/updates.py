"""Counts a framework's optimiser steps, across epochs that a change or deleted rows have made differ in length."""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import pairwise
from typing import Any


@dataclass(frozen=True)
class Updates:
    """An *update* is one optimiser step. It takes `accumulated` batches, or at an epoch's end those that are left."""

    pipe: Any
    accumulated: int

    def in_epoch(self, epoch: int) -> int:
        return -(-self.pipe.steps_in(epoch) // self.accumulated)

    def before(self, epoch: int) -> int:
        """The updates of all earlier epochs. Only a phase's first epoch, or the next, can have a new length."""
        changes = {phase.first_epoch + later for phase in self.pipe.timeline.phases for later in (0, 1)}
        bounds = sorted({0, epoch, *(own for own in changes if own < epoch)})
        return sum((stop - start) * self.in_epoch(start) for start, stop in pairwise(bounds))

    def epoch_of(self, update: int) -> int:
        return bisect_right(range(update + 1), update, key=self.before) - 1

    def first_step_of(self, update: int) -> int:
        """The step of an update's first batch, which is how many batches the earlier updates take."""
        epoch = self.epoch_of(update)
        return self.pipe.first_step_of(epoch) + (update - self.before(epoch)) * self.accumulated


def has_unlike_epochs(pipe: Any) -> bool:
    """Whether a change, planned or accepted, or deleted rows have given any epoch another number of steps."""
    return pipe.timeline.is_steered and not pipe.timeline.has_like_epochs()
