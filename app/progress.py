"""What the commands print about a run: its progress bar, its scores and its verdict."""

import logging
import time
from typing import Any

from tqdm import tqdm

from headrace.batching.stage_times import STARVED_SHARE, StageTimes, data_verdict, milliseconds
from headrace.config.training_settings import RunSettings
from headrace.order.tickets import StepRange
from headrace.progress_bar import bar
from train.events import PoolTimed, Progress, Started, Validated

log = logging.getLogger("headrace")


def pace(progress: Progress) -> str:
    """Formats the loss and, once a step has been timed, the speed and the share of time spent waiting for data."""
    if not progress.seconds:
        return f"loss {progress.loss:.3f}"
    rate, waiting = progress.samples / progress.seconds, progress.wait_seconds / progress.seconds
    return f"loss {progress.loss:.3f}, {rate:,.0f} samples/s, data wait {waiting:.0%}"


def verdict(progress: Progress, stage_times: StageTimes, settings: RunSettings, *, on_gpu: bool) -> str:
    """Says where the time of a run went, what set its pace, and what to change."""
    steps = max(1, progress.steps)
    model, waiting = (progress.seconds - progress.wait_seconds) / steps, progress.wait_seconds / steps
    starved = waiting > STARVED_SHARE * (model + waiting)
    conclusion = data_verdict(stage_times, settings) if starved else model_verdict(settings, on_gpu=on_gpu)
    return (
        f"Rank 0's time for a step: model {milliseconds(model)}, waiting for data {milliseconds(waiting)}.\n"
        f"{stage_times}\n{conclusion}"
    )


def model_verdict(settings: RunSettings, *, on_gpu: bool) -> str:
    if not on_gpu:  # a CPU that only emulates bf16 is several times slower with it
        return "The model sets the pace, on a CPU. Try scale.gpus_per_worker=1, on a machine with a GPU."
    if settings.train.precision == "fp32":
        return "The model sets the pace. Try train.precision=bf16."
    return "The model sets the pace. Try more scale.workers, with a GPU for each."


def scores(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())


def validation_line(result: dict[str, Any]) -> str:
    """Formats the validation scores in the content of a `result.json`: of all rows, then of each source."""
    unit = "sequences" if "val_perplexity" in result else "rows"
    lines = []
    for source, own in {"": result, **result.get("sources", {})}.items():
        metrics = {k.removeprefix("val_"): v for k, v in own.items() if k.startswith("val_") and isinstance(v, float)}
        if "val_rows" in own:
            of_source = f" of {source}" if source else ""
            lines.append(f"Validation on {own['val_rows']:,} {unit}{of_source}: {scores(metrics)}.")
    return "\n".join(lines)


class Display:
    """Shows the events of `train.workflows.fit.train`, and keeps what the closing verdict needs from them."""

    def __init__(self) -> None:
        self._bar: tqdm | None = None
        self._step_range = StepRange(start_step=0, stop_step=0, steps_per_epoch=1)
        self.last: Progress | None = None
        self.stage_times: StageTimes | None = None
        self.on_gpu = False
        self.settings: Any = None  # those in force in the latest phase

    def __call__(self, event: Any) -> None:
        if isinstance(event, Started):
            self._start(event)
        elif isinstance(event, Progress) and self._bar is not None:
            if self.last is None:  # the clock starts with the first step, not with Ray
                self._bar.n = self._bar.initial = self._bar.last_print_n = event.step
                self._bar.start_t = self._bar.last_print_t = time.time()
            self.last = event
            self._bar.set_postfix_str(pace(event), refresh=False)
            self._bar.update(event.step - self._bar.n)
        elif isinstance(event, PoolTimed):
            self.stage_times = event.stage_times
        elif isinstance(event, Validated):
            epochs = (event.step - self._step_range.first_step_of(0)) / self._step_range.steps_per_epoch
            step = f", step {event.step:,}" if self._step_range.validate_every else ""
            log.info(f"Epoch {epochs:.4g}{step}: validation {scores(event.metrics)}")

    def _start(self, event: Started) -> None:
        pipe = event.pipe
        self.close()
        self._step_range, self.on_gpu, self.last = event.step_range, event.on_gpu, None
        if self.settings and pipe.phase.first_step == event.step_range.start_step and not pipe.phase.is_accepted:
            for change in pipe.phase.changes:  # a resume has told of those that it accepted
                log.info(f"From step {pipe.phase.first_step:,}: {change}.")
        self.settings = pipe.settings
        classes = f", {len(pipe.classes):,} classes" if pipe.classes else ""
        validation = f", {pipe.validation.num_rows:,} validation rows" if pipe.validation else ""
        ranks = f"{event.ranks} {'GPU' if event.on_gpu else 'CPU'} {'ranks' if event.ranks > 1 else 'rank'}"
        log.info(f"Training on {pipe.num_rows:,} rows{classes}{validation}, with {ranks}.")
        self._bar = bar(event.step_range.stop_step, initial=event.step_range.start_step)
        self._bar.set_postfix_str("starting")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
