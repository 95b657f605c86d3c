"""Describes a saved run in words: its phases, its checkpoints, the rises of its loss, and what one step held.

It only reads the run's folder, so the run may be training meanwhile.
"""

import math
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from headrace.config.command_settings import Settings
from headrace.config.compose import load_settings
from headrace.config.pipeline_settings import PipelineSettings
from headrace.errors import HeadraceError, printable
from headrace.pipeline.describe_step import describe_step
from headrace.pipeline.pipeline import Pipeline
from headrace.urls import redact_url
from train.state.branch import origin
from train.state.checkpoints import Checkpoints
from train.state.metrics_file import read_metrics
from train.state.run_dir import RunDir
from train.workflows.opening import past_pipeline, saved_timeline

_COMPARED_STEPS = 20  # a loss is compared with the median of so many before it
_LISTED_RISES = 5
_LISTED_CHECKPOINTS = 12
_OF_THIS_MACHINE = ("storage", "cache", "engine", "ray")


class RunReport:
    def __init__(self, settings: Settings, run: RunDir) -> None:
        self._settings, self._run, self._timeline = settings, run, saved_timeline(run)
        self._checkpoints = Checkpoints(run.storage, run.url)
        records = [record for record in read_metrics(run) if "train/loss" in record]
        self._steps = np.array([record["step"] - 1 for record in records], np.int64)
        self._losses = np.array([math.inf if own["train/loss"] is None else own["train/loss"] for own in records])

    def summary(self) -> Iterator[str]:
        yield f"Run: {self._run}"
        if source := origin(self._run):
            yield printable(f"  It went on from step {source['step']:,} of {source['run']}")
        steps = self._checkpoints.steps()
        earlier = "…, " if len(steps) > _LISTED_CHECKPOINTS else ""
        yield f"  Checkpoints: {earlier}{', '.join(map(str, steps[-_LISTED_CHECKPOINTS:])) or 'none'}"
        for phase in self._timeline.phases:
            yield from (printable(f"  From step {phase.first_step:,}: {change}") for change in phase.changes)
        if rises := self._largest_rises():
            yield from ["", "Largest rises of the loss:"]
            yield from (f"  step {self._steps[place]:,}: {self._loss_at(place)}" for place in rises)

    def pipeline(self, step: int) -> Pipeline:
        """The pipeline of a step, on the files and under the recipe that the run read it with."""
        return past_pipeline(self._run_settings(), self._run, self._timeline, step)

    def step(self, pipe: Pipeline, step: int) -> Iterator[str]:
        heading, *files = describe_step(pipe, step)
        yield from ["", heading, *files]
        for place in np.flatnonzero(self._steps == step).tolist():
            yield f"Its loss: {self._loss_at(place)}"
        if earlier := [own for own in self._checkpoints.steps() if own <= step]:
            yield f"The last checkpoint before it: {redact_url(self._checkpoints.url(earlier[-1]))}"

    def _largest_rises(self) -> list[int]:
        """Their places among the losses, in order."""
        if len(losses := self._losses) < 2:
            return []
        padded = np.concatenate([np.full(_COMPARED_STEPS, losses[0]), losses[:-1]])
        rises = losses - np.median(np.lib.stride_tricks.sliding_window_view(padded, _COMPARED_STEPS), axis=1)
        return sorted(place for place in np.argsort(-rises)[:_LISTED_RISES].tolist() if rises[place] > 0)

    def _loss_at(self, place: int) -> str:
        loss, before = self._losses[place], self._losses[max(0, place - _COMPARED_STEPS) : place]
        compared = f", after a median of {np.median(before):.3g}" if len(before) else ""
        return f"{loss:.3g}{compared}" if math.isfinite(loss) else f"not finite{compared}"

    def _run_settings(self) -> Settings:
        """Those of the command if it names any of a pipeline's, as it must for a secret. Otherwise the saved ones."""
        given, usual = self._settings, load_settings()
        names = [name for name in PipelineSettings.model_fields if name not in _OF_THIS_MACHINE]
        if any(getattr(given, name) != getattr(usual, name) for name in names):
            return given
        if (content := self._run.read("config.yaml")) is None:
            raise HeadraceError(f"{self._run} has no config.yaml. Give the settings that it was trained with.")
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.yaml").write_bytes(content)
            saved = load_settings(config_dir=folder)
        return saved.changed({name: getattr(given, name) for name in _OF_THIS_MACHINE})
