"""One rank's part in `headrace predict`. The ranks take turns to gather a file's rows from each other and write it."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import distributed, nn

from headrace.batching.crash_isolation import CRASHES
from headrace.config.command_settings import Predict
from headrace.errors import HeadraceError
from headrace.lake.index import Index
from headrace.loader.device import Tensors
from headrace.order.tickets import StepRange
from train.events import OnEvent, Progress, Stopped, StopRequested
from train.objectives.base import as_column
from train.rank.job import Job
from train.rank.learner import autocast
from train.rank.weights import trained_model
from train.state.checkpoints import read_model_file
from train.state.predictions import Predictions, kept_rows

_PROGRESS_SECONDS = 0.25


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """A job's `OtherWork`. `kept` indexes the columns to copy, and `file_steps` is the number of steps in a file."""

    options: Predict
    out: Predictions
    kept: Index
    file_steps: int

    def steps_left(self, job: Job) -> StepRange | None:
        start = self.out.parts_done() * self.file_steps
        return replace(job.step_range, start_step=start) if start < job.step_range.stop_step else None

    @torch.no_grad()
    def run(self, job: Job, batches: Iterator[Tensors], device: torch.device, on_event: OnEvent) -> None:
        settings, steps = job.settings, range(job.step_range.start_step, job.step_range.stop_step)
        model = _model(job).to(device)
        features = _watch_last_layer(model) if self.options.embeddings else None
        is_first = not distributed.is_initialized() or distributed.get_rank() == 0
        tables, step, began, reported_at = [], steps.start, time.perf_counter(), 0.0
        try:
            for step, batch in zip(steps, batches, strict=False):
                with autocast(device, settings.train.precision):
                    columns = job.objective.predict(model, batch, self.options)
                if features is not None:
                    columns["embedding"] = as_column(features.pop("inputs").flatten(1))
                tables.append(_marked(columns, batch))
                if (step + 1) % self.file_steps == 0 or step == steps[-1]:
                    self._write(step // self.file_steps, pa.concat_tables(tables))
                    tables = []
                now = time.perf_counter()
                if is_first and (now > reported_at + _PROGRESS_SECONDS or step == steps[-1]):
                    samples, reported_at = (step + 1 - steps.start) * settings.loader.batch_size, now
                    on_event(Progress(step + 1, math.nan, samples, now - began, 0, step + 1 - steps.start))
        except StopRequested:
            on_event(Stopped(step - step % self.file_steps))
            return
        next(batches, None)  # lets the stream finish and free its actors
        if distributed.is_initialized():
            distributed.all_gather_object([None] * distributed.get_world_size(), None)  # the last file is then written

    def _write(self, number: int, table: pa.Table) -> None:
        if distributed.is_initialized():
            writer = number % distributed.get_world_size()
            is_writer = writer == distributed.get_rank()
            parts: Any = [None] * distributed.get_world_size() if is_writer else None
            distributed.gather_object(table, parts, dst=writer)
            if not is_writer:
                return
            table = pa.concat_tables(parts)
        table = table.sort_by("row_id")
        first = table["row_id"][0].as_py()
        assert np.array_equal(table["row_id"], first + np.arange(len(table)))
        joined = kept_rows(self.kept, self.out.storage, first, first + len(table))
        for name in table.column_names[1:]:
            joined = joined.append_column(name, table[name])
        self.out.write(number, joined)


def _model(job: Job) -> nn.Module:
    """That of `model.init_from`, or else the published one."""
    if url := job.settings.model.init_from:
        return trained_model(job.objective, read_model_file(job.run.storage, url))
    return job.objective.create_model().eval()


def _marked(columns: dict[str, pa.Array], batch: Tensors) -> pa.Table:
    """A batch's rows without its padding. A bad row has its reason in `error`, and nulls for all else."""
    row_ids, valid = batch["row_id"].cpu().numpy(), batch["valid"].cpu().numpy()
    errors = np.where(valid, batch["error"], CRASHES)
    good = pa.array(np.arange(len(errors)), mask=errors.astype(bool))
    columns = {name: values.take(good) for name, values in columns.items()}
    return pa.table({"row_id": row_ids, **columns, "error": pa.array(errors, pa.string())}).filter(row_ids >= 0)


def _watch_last_layer(model: nn.Module) -> dict[str, torch.Tensor]:
    """Returns a dict in which each call of the model leaves the `inputs` of its last linear layer."""
    layers, seen = [module for module in model.modules() if isinstance(module, nn.Linear)], dict[str, torch.Tensor]()
    if not layers:
        raise HeadraceError("predict.embeddings=true takes the inputs of the model's last nn.Linear, but it has none.")
    for layer in layers:  # the one that runs last need not be the last to be listed
        layer.register_forward_pre_hook(lambda _, inputs: seen.update(inputs=inputs[0]))
    return seen
