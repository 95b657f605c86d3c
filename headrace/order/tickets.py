"""Cuts a range of steps into tickets, the units of work of an engine."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from headrace.imports.aliases import formerly

TRAINING, VALIDATION = 0, 1


class Ticket(NamedTuple):
    """One rank's share of consecutive steps, all in one epoch of one split."""

    split: int  # TRAINING or VALIDATION
    step: int  # the first one
    steps: int  # how many
    rank: int


@formerly(legs="phases")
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
        rounds = 0
        for split, steps in self.phases():
            if split == TRAINING and step in steps:
                return rounds + (step - steps.start) // ticket_steps
            rounds += len(steps[::ticket_steps])
        return rounds

    def tickets(self, *, ticket_steps: int, world_size: int) -> Iterator[Ticket]:
        """Yields the tickets in order, round by round. A round has one ticket for each rank, for the same steps."""
        for split, steps in self.phases():
            for step in steps[::ticket_steps]:
                for rank in range(world_size):
                    yield Ticket(split, step, min(ticket_steps, steps.stop - step), rank)
