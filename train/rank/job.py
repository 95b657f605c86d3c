"""The work that every rank of a run is given."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from headrace.config.training_settings import RunSettings
from headrace.order.tickets import StepRange
from headrace.pipeline.step_sizes import StepSizes
from train.events import OnEvent
from train.state.run_dir import RunDir

if TYPE_CHECKING:  # so that a command can refuse its settings without waiting for Torch
    import torch

    from headrace.loader.device import Tensors
    from train.objectives.base import Objective


class OtherWork(Protocol):
    """What ranks can do with their batches in place of training."""

    def run(self, job: "Job", batches: Iterator["Tensors"], device: "torch.device", on_event: OnEvent) -> None: ...

    def steps_left(self, job: "Job") -> StepRange | None:
        """Where to go on after a rank was lost, or None if all is done."""


@dataclass(frozen=True, kw_only=True)
class Job:
    """Everything that a rank needs besides its batches: what to train, over which steps, and where to save it."""

    settings: RunSettings
    objective: "Objective"
    step_range: StepRange
    run: RunDir
    total_steps: int = sys.maxsize  # of the whole run, which the schedule spans
    sizes: StepSizes = field(default_factory=StepSizes)  # of all its steps
    other_work: OtherWork | None = None

    @property
    def batch_size(self) -> int:
        """Of its steps. It is their mean if buckets have sizes of their own."""
        is_mean = self.settings.buckets.batch_size
        return self.sizes.at(self.step_range.start_step) if is_mean else self.settings.loader.batch_size

    @property
    def first_step(self) -> int | None:
        """The training step at which the ranks begin to read the feed, or None if a validation pass comes first."""
        return None if self.step_range.validates_first else self.step_range.start_step
