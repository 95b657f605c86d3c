"""Cuts a range of steps into tickets, the units of work of an engine."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

TRAINING, VALIDATION = 0, 1


class Ticket(NamedTuple):
    """One rank's share of consecutive steps, all in one epoch of one split."""

    split: int  # TRAINING or VALIDATION
    step: int  # the first one
    steps: int  # how many
    rank: int


@dataclass(frozen=True, kw_only=True)
class StepRange:
    """The training steps from `start_step` up to, but not including, `stop_step`, and the validation among them.

    If `val_steps` is set, a validation pass follows each epoch and the last step. If `validates_first` is set, one
    comes before the first step. A range that only validates has no training steps.

    Earlier epochs had other lengths if the table has changed between them. `step_shift` is then what to add to a step
    in order to count as if all had `steps_per_epoch`.
    """

    start_step: int
    stop_step: int
    steps_per_epoch: int
    val_steps: int = 0  # in one validation pass
    validates_first: bool = False
    step_shift: int = 0

    def epoch_of(self, step: int) -> int:
        return (step + self.step_shift) // self.steps_per_epoch

    def first_step_of(self, epoch: int) -> int:
        return epoch * self.steps_per_epoch - self.step_shift

    def ends_epoch(self, steps_done: int) -> bool:
        return steps_done > 0 and steps_done == self.first_step_of(self.epoch_of(steps_done))

    def phases(self) -> Iterator[tuple[int, range]]:
        """Yields the split and the steps of each unbroken stretch of training or validation, in order."""
        step = self.start_step
        if self.validates_first:
            yield VALIDATION, self._validation(self.epoch_of(max(0, step - 1)))
        while step < self.stop_step:
            epoch = self.epoch_of(step)
            end = min(self.first_step_of(epoch + 1), self.stop_step)
            yield TRAINING, range(step, end)
            if self.val_steps:
                yield VALIDATION, self._validation(epoch)
            step = end

    def _validation(self, epoch: int) -> range:
        return range(epoch * self.val_steps, (epoch + 1) * self.val_steps)

    def round_of(self, step: int, *, ticket_steps: int) -> int:
        """The number of the round that holds a training step. A step outside the range gives the number of rounds."""
        validation = -(-self.val_steps // ticket_steps)
        if self.stop_step <= self.start_step:
            return validation if self.validates_first else 0
        if not self.start_step <= step < self.stop_step:
            return self.round_of(self.stop_step - 1, ticket_steps=ticket_steps) + 1 + validation
        first, epoch = self.epoch_of(self.start_step), self.epoch_of(step)
        rounds = (self.validates_first + epoch - first) * validation
        if epoch > first:
            rounds += -(-(self.first_step_of(first + 1) - self.start_step) // ticket_steps)
            rounds += (epoch - first - 1) * -(-self.steps_per_epoch // ticket_steps)
        return rounds + (step - max(self.start_step, self.first_step_of(epoch))) // ticket_steps

    def tickets(
        self, *, ticket_steps: int, world_size: int, first_round: int = 0, ranks: range | None = None
    ) -> Iterator[Ticket]:
        """Yields the tickets in order, round by round. A round has one ticket for each rank, for the same steps.

        With `ranks`, only theirs are yielded. Seeking to `first_round` does not replay the epochs before it.
        """
        round_of, skipped, rest = partial(self.round_of, ticket_steps=ticket_steps), 0, self
        later = range(self.first_step_of(self.epoch_of(self.start_step) + 1), self.stop_step, self.steps_per_epoch)
        if epochs := bisect_right(later, first_round, key=round_of):
            rest = replace(self, start_step=later[epochs - 1], validates_first=False)
            skipped = round_of(rest.start_step)
        for split, steps in rest.phases():
            starts = steps[::ticket_steps]
            for step in starts[max(0, first_round - skipped) :]:
                for rank in ranks or range(world_size):
                    yield Ticket(split, step, min(ticket_steps, steps.stop - step), rank)
            skipped += len(starts)
