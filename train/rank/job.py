"""The work that every rank of a run is given."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Protocol

from headrace.config.training_settings import RunSettings
from headrace.order.tickets import StepRange
from train.events import OnEvent
from train.state.run_dir import RunDir

if TYPE_CHECKING:  # a driver holds a job without importing Torch
    import torch

    from headrace.loader.device import Tensors
    from train.objectives.base import Objective


class OtherWork(Protocol):
    """What ranks can do with their batches in place of training."""

    def run(self, job: "Job", batches: Iterator["Tensors"], device: "torch.device", on_event: OnEvent) -> None: ...

    def steps_left(self, job: "Job") -> StepRange | None:
        """Where to go on after a rank was lost, or None if all is done."""


class _ObjectiveField:
    """Takes an objective, or a `partial` that builds one in each process that reads the field."""

    def __set__(self, job: "Job", objective: "Objective | partial[Objective]") -> None:
        vars(job)["objective"] = objective

    def __get__(self, job: "Job | None", _: type) -> "Objective":
        if job is None:
            raise AttributeError("objective")  # tells `dataclass` that the field has no default
        if isinstance(build := vars(job)["objective"], partial):
            vars(job)["objective"] = build()
        return vars(job)["objective"]


@dataclass(frozen=True, kw_only=True)
class Job:
    """Everything that a rank needs besides its batches: what to train, over which steps, and where to save it."""

    settings: RunSettings
    objective: _ObjectiveField = _ObjectiveField()
    step_range: StepRange
    run: RunDir
    other_work: OtherWork | None = None

    @property
    def first_step(self) -> int | None:
        """The training step at which the ranks begin to read the feed, or None if a validation pass comes first."""
        return None if self.step_range.validates_first else self.step_range.start_step
