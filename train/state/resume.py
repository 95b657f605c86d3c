"""Works out from a run's last checkpoint which steps are left, and on which tables."""

from dataclasses import replace
from typing import Any

import pyarrow as pa

from headrace.config.training_settings import RunSettings, Train
from headrace.lake.index import Index
from headrace.order.tickets import StepRange
from headrace.pipeline import run_length
from headrace.pipeline.pipeline import Pipeline
from headrace.pipeline.timeline import Timeline
from headrace.tables.indexed import index_splits, tables_of
from headrace.tables.task_columns import task_class
from train.state.run_dir import RunDir


def out_of_patience(best: dict[str, Any] | None, step: int, step_range: StepRange, patience: int | None) -> bool:
    """Whether `patience` regular validations have followed the best one by `step`, which `step_range` holds."""
    if not (best and patience):
        return False
    at_best = step_range.validations_due(best["step"])
    if not step_range.validate_every:  # its epoch may have had another length. An older checkpoint has only the step
        at_best = best.get("epoch", at_best)
    return step_range.validations_due(step) - at_best >= patience


def steps_from(step: int, pipe: Pipeline, config: Train) -> StepRange:
    """The steps and validations from a step to the run's end. Under `data.refresh`, they stop with the step's epoch."""
    end = run_length.stop_step(pipe.timeline, config)
    stop = min(end, pipe.last_known_step(step) + 1)
    step_range = pipe.step_range(start_step=step, validate=True)
    return replace(step_range, stop_step=stop, validate_every=config.validate_every, validates_last=stop == end)


def steps_left(pipe: Pipeline, config: Train, state: dict[str, Any] | None) -> StepRange | None:
    """Returns the step range that follows the checkpoint `state`, or None if the run is done.

    A checkpoint forced by SIGTERM may still owe its validation, in which case the range begins with that.
    """
    step = state["step"] if state else 0
    step_range = steps_from(step, pipe, config)
    if not state:
        return step_range
    was_validated = (state["validated"] or {}).get("step") == step
    if step_range.validates_after(step) and not was_validated:
        return replace(step_range, validates_first=True)
    is_done = step >= step_range.stop_step or out_of_patience(state["best"], step, step_range, config.patience)
    return None if is_done else step_range


def pipeline_for(step: int, pipe: Pipeline, config: Train, run: RunDir) -> Pipeline:
    """The pipeline to go on with from a step. Under `data.refresh`, an epoch's files are recorded before it begins."""
    pipe = pipe.at_step(step)
    if pipe.refreshes and step < run_length.stop_step(pipe.timeline, config):
        pipe = pipe.ready_for(step)
        run.save_state(pipe.pins() | {"step": step})
    return pipe


def with_columns_if_present(saved: Timeline, settings: RunSettings, run: RunDir) -> Timeline:
    """A run's timeline, with those of the task's optional columns that it lacks, such as the flags of crowds."""
    task = task_class(settings)
    wanted = {name for own in settings.each_table() for name in task.columns_if_present(own.data.columns)}
    if not wanted or settings.data.refresh:
        return saved

    def widened(index: Index, fresh: Index) -> Index:
        added = [field for field in fresh.schema if field.name in wanted - set(index.schema.names)]
        sources = {name: widened(own, fresh.sources[name]) for name, own in index.sources.items()}
        return replace(index, schema=pa.schema([*index.schema, *added], index.schema.metadata), sources=sources)

    tables, fresh = saved.tables(saved.phases[0]), tables_of(settings, index_splits(settings, run.storage))
    return Timeline.of(saved.recipe, replace(tables, indexes=list(map(widened, tables.indexes, fresh.indexes))))
