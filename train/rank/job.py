"""The work that every rank of a run is given."""

from dataclasses import dataclass

from headrace.config.training_settings import RunSettings
from headrace.imports.aliases import formerly
from headrace.order.tickets import StepRange
from train.objectives.base import Objective
from train.state.run_dir import RunDir


@formerly(course="step_range")
@dataclass(frozen=True, kw_only=True)
class Job:
    """Everything that a rank needs besides its batches: what to train, over which steps, and where to save it."""

    settings: RunSettings
    objective: Objective
    step_range: StepRange
    run: RunDir

    @property
    def first_step(self) -> int | None:
        """The training step at which the ranks begin to read the feed, or None if a validation pass comes first."""
        return None if self.step_range.validates_first else self.step_range.start_step
