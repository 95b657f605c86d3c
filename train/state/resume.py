"""Works out from a run's last checkpoint which steps are left, and on which tables."""

from dataclasses import replace
from typing import Any

import pyarrow as pa

from headrace.config.training_settings import RunSettings, Train
from headrace.lake.index import Index
from headrace.order.tickets import StepRange
from headrace.pipeline.pipeline import Pipeline
from headrace.samples.tables import Tables, index_splits, tables_of
from headrace.samples.task_columns import task_class
from train.events import out_of_patience
from train.state.run_dir import RunDir


def steps_left(pipe: Pipeline, config: Train, state: dict[str, Any] | None) -> StepRange | None:
    """Returns the step range that follows the checkpoint `state`, or None if the run is done.

    A checkpoint forced by SIGTERM may still owe its validation, in which case the range begins with that.
    """
    step = state["step"] if state else 0
    step_range = pipe.step_range(start_step=step, stop_step=config.max_steps, validate=True)
    if pipe.history:  # the next epoch's files are chosen when it begins
        end_of_epoch = step_range.first_step_of(step_range.epoch_of(step) + 1)
        step_range = replace(step_range, stop_step=min(step_range.stop_step, end_of_epoch))
    if not state:
        return step_range
    ends_phase = step_range.ends_epoch(step) or step == step_range.stop_step
    was_validated = (state["validated"] or {}).get("step") == step
    if step_range.val_steps and ends_phase and not was_validated:
        return replace(step_range, validates_first=True)
    if step >= step_range.stop_step:
        return None
    if out_of_patience(state["best"], step, step_range.steps_per_epoch, config.patience):
        return None
    return step_range


def pipeline_for(step: int, pipe: Pipeline, config: Train, run: RunDir) -> Pipeline:
    """The pipeline to go on with from a step. Under `data.refresh`, an epoch's files are recorded before it begins."""
    pipe = pipe.at_step(step)
    if pipe.history and step < pipe.step_range(stop_step=config.max_steps).stop_step:
        pipe = pipe.at_epoch(pipe.step_range().epoch_of(step))
        run.save_state(pipe.pins() | {"step": step})
    return pipe


def with_columns_if_present(saved: Tables, settings: RunSettings, run: RunDir) -> Tables:
    """A run's saved tables, with those of the task's optional columns that they lack, such as the flags of crowds."""
    task = task_class(settings)
    wanted = {name for own in settings.each_table() for name in task.columns_if_present(own.data.columns)}
    if not wanted:
        return saved

    def widened(index: Index, fresh: Index) -> Index:
        added = [field for field in fresh.schema if field.name in wanted - set(index.schema.names)]
        sources = {name: widened(own, fresh.sources[name]) for name, own in index.sources.items()}
        return replace(index, schema=pa.schema([*index.schema, *added], index.schema.metadata), sources=sources)

    return replace(
        saved,
        indexes=list(map(widened, saved.indexes, tables_of(settings, index_splits(settings, run.storage)).indexes)),
    )
