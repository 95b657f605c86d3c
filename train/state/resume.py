"""Works out from a run's last checkpoint which steps are left, and on which tables."""

from dataclasses import replace
from typing import Any

import pyarrow as pa

from headrace.config.training_settings import RunSettings, Train
from headrace.fields.added import task_class
from headrace.lake.index import Index
from headrace.order.tickets import StepRange
from headrace.pipeline import run_length
from headrace.pipeline.pipeline import Pipeline
from headrace.pipeline.timeline import Timeline
from headrace.tables.indexed import index_splits, tables_of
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
    """The steps and validations from a step to the end of the run or the pipeline's phase, whichever comes first.

    Under `data.refresh`, they stop with the step's epoch.
    """
    end = run_length.stop_step(pipe.timeline, config)
    stop = min(end, pipe.last_known_step(step) + 1, pipe.end_of_phase)
    step_range = pipe.step_range(start_step=step, validate=True)
    return replace(step_range, stop_step=stop, validate_every=config.validate_every, validates_last=stop == end)


def steps_left(step_range: StepRange, config: Train, state: dict[str, Any] | None) -> StepRange | None:
    """Returns the part of a step range that follows the checkpoint `state`, or None if nothing is left to do in it.

    A checkpoint forced by SIGTERM may still owe its validation, in which case the range begins with that.
    """
    if not state:
        return step_range
    step = state["step"]
    step_range = replace(step_range, start_step=step, validates_first=False)
    was_validated = (state["validated"] or {}).get("step") == step
    if step_range.validates_after(step) and not was_validated:
        return replace(step_range, validates_first=True)
    is_done = step >= step_range.stop_step or out_of_patience(state["best"], step, step_range, config.patience)
    return None if is_done else step_range


def next_job(pipe: Pipeline, config: Train, state: dict[str, Any]) -> tuple[Pipeline, StepRange | None]:
    """The pipeline and the steps that follow the checkpoint `state`. A run that is done gets its last step's pipeline.

    Under `data.refresh`, this chooses the files of an epoch that is to begin.
    """
    step = state.get("step", 0)
    phase = pipe.timeline.phase_at(step)
    if step and phase.first_step == step and phase.changes and not phase.is_accepted:
        before = pipe.at_step(step - 1)  # a validation that is still owed belongs to the sizes before a planned change
        if owed := steps_left(steps_from(step, before, config), config, state):
            return before, owed
    has_steps = step < run_length.stop_step(pipe.timeline, config)
    following = pipe.ready_for(step) if has_steps else pipe.at_step(step)
    if step_range := steps_left(steps_from(step, following, config), config, state):
        return following, step_range
    return pipe.at_step(step - 1), None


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
