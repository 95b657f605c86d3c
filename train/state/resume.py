"""Works out from a run's last checkpoint which steps are left, and on which tables."""

from dataclasses import replace
from typing import Any

import pyarrow as pa

from headrace.config.training_settings import RunSettings, Train
from headrace.lake.index import Index
from headrace.order.tickets import StepRange
from headrace.pipeline.pipeline import Pipeline
from headrace.pipeline.timeline import Timeline
from headrace.tables.indexed import index_splits, tables_of
from headrace.tables.task_columns import task_class
from train.state.run_dir import RunDir


def out_of_patience(best: dict[str, Any] | None, step: int, step_range: StepRange, patience: int | None) -> bool:
    """Whether `patience` whole epochs have passed between the best validation and `step`, which `step_range` holds."""
    if not (best and patience):
        return False
    best_epoch = best.get("epoch", step_range.epoch_of(best["step"]))  # an older checkpoint has only the step
    return step_range.epoch_of(step) - best_epoch >= patience


def steps_left(pipe: Pipeline, config: Train, state: dict[str, Any] | None) -> StepRange | None:
    """Returns the step range that follows the checkpoint `state`, or None if the run is done.

    A checkpoint forced by SIGTERM may still owe its validation, in which case the range begins with that.
    """
    step = state["step"] if state else 0
    step_range = pipe.step_range(start_step=step, stop_step=config.max_steps, validate=True)
    step_range = replace(step_range, stop_step=min(step_range.stop_step, pipe.last_known_step(step) + 1))
    if not state:
        return step_range
    ends_phase = step_range.ends_epoch(step) or step == step_range.stop_step
    was_validated = (state["validated"] or {}).get("step") == step
    if step_range.val_steps and ends_phase and not was_validated:
        return replace(step_range, validates_first=True)
    is_done = step >= step_range.stop_step or out_of_patience(state["best"], step, step_range, config.patience)
    return None if is_done else step_range


def pipeline_for(step: int, pipe: Pipeline, config: Train, run: RunDir) -> Pipeline:
    """The pipeline to go on with from a step. Under `data.refresh`, an epoch's files are recorded before it begins."""
    pipe = pipe.at_step(step)
    if pipe.refreshes and step < pipe.step_range(stop_step=config.max_steps).stop_step:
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
