"""The events that a run reports to its caller, and the rule that compares its validations."""

from collections.abc import Callable
from typing import Any, NamedTuple

from headrace.batching.stage_times import StageTimes
from headrace.order.tickets import StepRange
from headrace.pipeline.pipeline import Pipeline

OnEvent = Callable[[Any], object]  # is called with each event of this module


class Started(NamedTuple):
    """The feed is open, and the ranks are about to start."""

    pipe: Pipeline
    step_range: StepRange
    ranks: int  # the world size
    on_gpu: bool


class Progress(NamedTuple):
    """Rank 0's running totals since the ranks last started. They leave out the first step, which is mostly start-up."""

    step: int  # the number of steps done, earlier starts included
    loss: float  # of the latest global batch
    samples: int  # trained on by all ranks together
    seconds: float  # spent on those samples
    wait_seconds: float  # the part of that spent waiting for data
    steps: int  # that held those samples


class Validated(NamedTuple):
    """The metrics of one validation pass over `rows` valid rows, made after `step` training steps."""

    step: int
    rows: int
    metrics: dict[str, float]  # those of one of `data.sources` are named like `web/loss`
    source_rows: dict[str, int] | None = None
    per_class: dict[str, Any] | None = None  # see `Objective.per_class`


class PoolTimed(NamedTuple):
    """Where the pool's time went. It is sent once, after the ranks have finished."""

    stage_times: StageTimes


class StopRequested(Exception):
    """Raised while rank 0 fetches a batch, to make it save a checkpoint and leave."""


class Stopped(NamedTuple):
    """Rank 0 has left the training loop on request."""

    step: int  # of the checkpoint that it saved


class Failed(NamedTuple):
    """A rank has raised an exception."""

    rank: int
    message: str
    expected: bool  # whether it was a HeadraceError; if not, the message is a traceback


def metric_sign(name: str, mode: str) -> int:
    """Returns 1 if higher values of the metric are better, and −1 if lower ones are. Mode `auto` goes by the name."""
    is_a_cost = any(word in name.rpartition("/")[2] for word in ("loss", "error", "perplexity"))
    lower_is_better = mode == "min" or (mode == "auto" and is_a_cost)
    return -1 if lower_is_better else 1
