"""Cuts a range of steps into tickets, the units of work of an engine."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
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

    def _rounds_of_epochs(self, ticket_steps: int) -> tuple[int, int]:
        """The rounds before the range's second epoch, and those of a whole epoch, each with their validation."""
        validation = -(-self.val_steps // ticket_steps)
        first_steps = min(self.first_step_of(self.epoch_of(self.start_step) + 1), self.stop_step) - self.start_step
        first = -(-first_steps // ticket_steps) + validation * (1 + self.validates_first)
        return first, -(-self.steps_per_epoch // ticket_steps) + validation

    def _skipping(self, epochs: int, ticket_steps: int) -> tuple[int, "StepRange"]:
        """The number of rounds in the range's first so many epochs, and the range without them."""
        epochs = min(epochs, self.epoch_of(self.stop_step - 1) - self.epoch_of(self.start_step))
        if epochs <= 0:
            return 0, self
        first, whole = self._rounds_of_epochs(ticket_steps)
        start_step = self.first_step_of(self.epoch_of(self.start_step) + epochs)
        return first + (epochs - 1) * whole, replace(self, start_step=start_step, validates_first=False)

    def round_of(self, step: int, *, ticket_steps: int) -> int:
        """The number of the round that holds a training step. A step outside the range gives the number of rounds."""
        target = step if step >= self.start_step else self.stop_step
        rounds, rest = self._skipping(self.epoch_of(target) - self.epoch_of(self.start_step), ticket_steps)
        for split, steps in rest.phases():
            if split == TRAINING and step in steps:
                return rounds + (step - steps.start) // ticket_steps
            rounds += len(steps[::ticket_steps])
        return rounds

    def tickets(
        self, *, ticket_steps: int, world_size: int, first_round: int = 0, ranks: range | None = None
    ) -> Iterator[Ticket]:
        """Yields the tickets in order, round by round. A round has one ticket for each rank, for the same steps.

        With `ranks`, only theirs are yielded. Seeking to `first_round` takes the same time anywhere.
        """
        first, whole = self._rounds_of_epochs(ticket_steps)
        skipped, rest = self._skipping(1 + (first_round - first) // whole, ticket_steps)
        for split, steps in rest.phases():
            starts = steps[::ticket_steps]
            for step in starts[max(0, first_round - skipped) :]:
                for rank in ranks or range(world_size):
                    yield Ticket(split, step, min(ticket_steps, steps.stop - step), rank)
            skipped += len(starts)
