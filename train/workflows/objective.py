"""Builds a task's model half from what its data half knows. Building imports Torch; gathering the facts does not."""

from typing import TYPE_CHECKING, Any

from headrace.config.pipeline_settings import Task
from headrace.config.targets import arguments, instantiate, resolve
from headrace.config.training_settings import RunSettings
from headrace.errors import HeadraceError
from headrace.imports import application
from headrace.pipeline.pipeline import Pipeline
from headrace.tables.task_columns import columns_read
from headrace.urls import redact_settings
from train.state import trained_rows
from train.workflows.checks import check_ranks

if TYPE_CHECKING:
    from train.objectives.base import Objective


def objective_states(task: Task, fact: str) -> bool:
    """Reads one of the flags of the task's `Objective`, without building it."""
    return bool(task.objective and getattr(resolve(task.objective, "task.objective"), fact, False))


def objective_of(settings: RunSettings, facts: dict[str, Any]) -> "Objective":
    return instantiate(settings.task.objective or {}, "task.objective", settings.model, facts)


def build_objective(settings: RunSettings, pipe: Pipeline, saved: dict[str, Any] | None = None) -> "Objective":
    """Builds the task's model half, with the facts of its data half. Those of a `saved` model win."""
    facts = objective_facts(settings, pipe)
    facts |= {name: own for name, own in (saved or {}).items() if name in facts and name not in ("counters", "sources")}
    if saved and "built_for" in saved:
        facts["built_for"] = saved["built_for"]
    check_ranks(settings, pipe)
    return objective_of(settings, facts)


def objective_facts(settings: RunSettings, pipe: Pipeline) -> dict[str, Any]:
    """Returns `Objective.facts`. With them, `model.pt` alone is enough to read another table and to label it alike."""
    if settings.task.objective is None:
        raise HeadraceError(f"task={settings.task.name} has no model. Use `headrace bench`, or set task.objective.")
    samples, columns = pipe.split.usual_task, columns_read(settings.each_table()[0])
    given = arguments(settings.task.objective)
    redacted = redact_settings(given)  # an argument that holds a secret is left out
    facts = {"task": settings.task.name, "classes": pipe.classes, "counters": list(samples.counters), **samples.facts()}
    facts |= {
        "columns": columns,
        "trained_rows": trained_rows.record(pipe.tables.indexes[0], settings.data.val_fraction, settings.data.val_key),
        "trained_on_sample": application.is_bundled(settings.data.path),
        "objective_arguments": {
            name: value
            for name, value in given.items()
            if isinstance(value, int | float | str) and value == redacted[name]
        },
    }
    if settings.buckets.image_size:
        facts["has_several_sizes"] = True
        if pipe.validation and samples is not pipe.split.samples:  # only that split fits `val_augment` to the bucket
            own = pipe.validation.split.bucket_tasks[pipe.split.bucket_tasks.index(samples)].facts()
            facts |= {name: own[name] for name in own.keys() & {"validation_transforms"}}
    if settings.prepare:
        facts["prepare"] = settings.prepare["_target_"]
    if "label" in columns:
        kind = pipe.split.index.schema.field(columns["label"]).type
        facts["label_type"] = str(getattr(kind, "value_type", kind))
    return facts | ({"sources": pipe.sources} if pipe.sources else {})
