"""Cuts a range of steps into tickets, the units of work of an engine."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import lcm
from sys import maxsize
from typing import NamedTuple, Self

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

    If `val_steps` is set, a validation pass follows each epoch, or else every `validate_every` steps of the run. One
    also follows the last step if `validates_last` is set, and comes before the first if `validates_first` is. A range
    that only validates has no training steps.

    Earlier epochs had other lengths if the table has changed between them. `step_shift` is then what to add to a step
    in order to count as if all had `steps_per_epoch`.
    """

    start_step: int
    stop_step: int
    steps_per_epoch: int
    val_steps: int = 0  # in one validation pass
    validate_every: int | None = None
    validates_first: bool = False
    validates_last: bool = True
    step_shift: int = 0

    def epoch_of(self, step: int) -> int:
        return (step + self.step_shift) // self.steps_per_epoch

    def first_step_of(self, epoch: int) -> int:
        return epoch * self.steps_per_epoch - self.step_shift

    def validations_due(self, steps_done: int) -> int:
        """How many of the regular validations, those of `validate_every` or else of the epochs, are due by then."""
        return steps_done // self.validate_every if self.validate_every else self.epoch_of(steps_done)

    def is_validation_due(self, steps_done: int) -> bool:
        """Whether a regular validation follows so many steps, wherever the range stops."""
        return steps_done > 0 and self.validations_due(steps_done) > self.validations_due(steps_done - 1)

    def validates_after(self, steps_done: int) -> bool:
        is_last = self.validates_last and steps_done == self.stop_step
        return bool(self.val_steps) and (is_last or self.is_validation_due(steps_done))

    def phases(self) -> Iterator[tuple[int, range]]:
        """Yields the split and the steps of each validation, and each unbroken stretch of training in one epoch."""
        step = self.start_step
        if self.validates_first:
            yield VALIDATION, self._validation(self.epoch_of(max(0, step - 1)))
        while step < self.stop_step:
            end = self._end_of_stretch(step)
            yield TRAINING, range(step, end)
            if self.validates_after(end):
                yield VALIDATION, self._validation(self.epoch_of(step))
            step = end

    def _end_of_stretch(self, step: int) -> int:
        end = min(self.first_step_of(self.epoch_of(step) + 1), self.stop_step)
        return min(end, (self.validations_due(step) + 1) * self.validate_every) if self.validate_every else end

    def _validation(self, epoch: int) -> range:
        return range(epoch * self.val_steps, (epoch + 1) * self.val_steps)

    def round_of(self, step: int, *, ticket_steps: int) -> int:
        """The number of the round that holds a training step. A step outside the range gives the number of rounds."""
        sought = step if step >= self.start_step else self.stop_step
        rounds, rest = self._skip_cycles(ticket_steps, step=sought)
        for split, steps in rest.phases():
            if split == TRAINING and step in steps:
                return rounds + (step - steps.start) // ticket_steps
            rounds += len(steps[::ticket_steps])
        return rounds

    def tickets(
        self, *, ticket_steps: int, world_size: int, first_round: int = 0, ranks: range | None = None
    ) -> Iterator[Ticket]:
        """Yields the tickets in order, round by round. A round has one ticket for each rank, for the same steps.

        With `ranks`, only theirs are yielded. Seeking to `first_round` does not replay the tickets before it.
        """
        skipped, rest = self._skip_cycles(ticket_steps, round_=first_round) if first_round else (0, self)
        for split, steps in rest.phases():
            starts = steps[::ticket_steps]
            for step in starts[max(0, first_round - skipped) :]:
                for rank in ranks or range(world_size):
                    yield Ticket(split, step, min(ticket_steps, steps.stop - step), rank)
            skipped += len(starts)

    def _skip_cycles(self, ticket_steps: int, *, step: int = maxsize, round_: int = maxsize) -> tuple[int, Self]:
        """A number of rounds that all come before this step and this round, and the range that is left after them.

        After the first stretch, the phases repeat in a cycle: an epoch, or as many as `validate_every` takes to fall on
        the same step of an epoch again. So one cycle is counted, and the others are multiplied.
        """

        def rounds_in(part: StepRange) -> int:
            return sum(len(steps[::ticket_steps]) for _, steps in part.phases())

        begin, length = self._end_of_stretch(self.start_step), lcm(self.steps_per_epoch, self.validate_every or 1)
        cycles = (min(step, self.stop_step - 1) - begin) // length
        if cycles < 1:
            return 0, self
        head = replace(self, stop_step=begin, validates_last=False)
        before = rounds_in(head)
        each = rounds_in(replace(head, start_step=begin, stop_step=begin + length, validates_first=False))
        if (cycles := min(cycles, (round_ - before) // each)) < 1:
            return 0, self
        return before + cycles * each, replace(self, start_step=begin + cycles * length, validates_first=False)
