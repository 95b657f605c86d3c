"""Scores a saved model on a table, without training."""

from dataclasses import replace
from typing import Any

from headrace.config.section import Classes
from headrace.config.training_settings import RunSettings
from headrace.errors import HeadraceError
from headrace.lake.index import Index
from headrace.lake.indexing import IndexedTable, index_table
from headrace.lake.labels import Label
from headrace.order.tickets import StepRange
from headrace.pipeline.pipeline import build_pipeline
from headrace.pipeline.survey import surveyed
from headrace.samples import classes
from headrace.tables.indexed import Tables, join_sources
from headrace.tables.prepared import as_stored
from headrace.tables.task_columns import selections
from train.events import Validated
from train.rank.job import Job
from train.state import trained_rows
from train.state.run_dir import RunDir
from train.workflows.fit import Launch, on_engine
from train.workflows.loading import open_for_table
from train.workflows.objective import build_objective
from train.workflows.results import save_result, validation_result


def _scored_tables(settings: RunSettings, run: RunDir, saved: dict[str, Any]) -> tuple[RunSettings, Tables]:
    """Indexes the rows to score, under the model's classes. They stand in for both splits."""
    trained = saved.get("trained_rows") or trained_rows.of_run(run.storage, str(settings.model.init_from))
    if trained and settings.data.val_fraction and not settings.data.val_key:
        settings = settings.changed({"data.val_key": trained["val_key"]})
    if validated := [name for name, own in settings.by_source().items() if len(selections(own)) > 1]:
        sources = {name: settings.data.sources[name].changed({"weight": None}) for name in validated}
        settings = settings.changed({"data.sources": sources})
    each = {}
    for name, own in (settings.by_source() or {"": settings}).items():
        *training, selection = selections(own)
        selection = replace(selection, classes=own.data.classes or tuple(saved["classes"]))
        table = surveyed(own, run.storage, index_table(run.storage, as_stored(own, selection)), selection)
        if training and trained:
            trained_rows.refuse_if_scored(trained, own.data, table)
        known = _classes_to_match(table, own.data.classes, saved)
        each[name] = Tables([_with_models_classes(table, own.data.classes, known, saved)] * 2, known, [])
    return settings, replace(join_sources(settings, each), field_classes=saved.get("field_classes", {}))


def _classes_to_match(table: IndexedTable, given: Classes | None, saved: dict[str, Any]) -> list[Label]:
    """The model's classes. If they are numbers that a ClassLabel's names spell too, `data.classes` says which count."""
    known, names = saved["classes"], classes.names_of(table)
    are_numbers = all(isinstance(label, int) for label in known)
    # A model without `trained_rows` comes from a release that always took a ClassLabel's numbers.
    if not (names and are_numbers and set(names) <= set(map(str, known)) and "trained_rows" in saved):
        return known
    if not given:
        raise HeadraceError(
            f"The model's classes are numbers, and the ClassLabel's names are other numbers than it stores: 0 to "
            f"{len(names) - 1} stand for {', '.join(names[:12])}. To go by the names, list them in data.classes, in "
            "quotes. To go by the stored numbers, list those."
        )
    return known if isinstance(given[0], int) else list(map(str, known))


def _with_models_classes(
    table: IndexedTable, given: Classes | None, known: list[Label], saved: dict[str, Any]
) -> Index:
    """Bare numbers are named by `data.classes`, or else by the model's classes if it was trained on numbers too."""
    was_trained_on_text = "string" in saved.get("label_type", "string")
    (table,) = classes.with_names([table], given or (None if was_trained_on_text else known))
    if not saved.get("task_arguments", {}).get("flags") and (unknown := classes.unknown_labels(table, known)):
        hint = " If the labels are numbers, give their names as data.classes." if isinstance(unknown[0], int) else ""
        raise HeadraceError(
            f"The model was not trained on the label {unknown[0]}. Leave its rows out with a filter.{hint}"
        )
    return table.index


def evaluate(settings: RunSettings, run: RunDir, launch: Launch = on_engine) -> dict[str, Any]:
    """Scores `model.init_from` on the validation rows if any are set, and otherwise on those of `data.path`.

    Returns what it writes to `result.json`.
    """
    if not settings.model.init_from:
        raise HeadraceError("Give the model to score: model.init_from=runs/…/model.pt")
    run.refuse_if_training_run()
    settings, saved = open_for_table(settings, run.storage)
    settings, tables = _scored_tables(settings, run, saved)
    # The job is one validation pass, with no training steps.
    pipe = build_pipeline(settings, epochs=1, tables=tables)
    assert pipe.validation
    steps = pipe.validation.steps_per_epoch
    step_range = StepRange(start_step=0, stop_step=0, steps_per_epoch=steps, val_steps=steps, validates_first=True)
    events: list[Any] = []
    with run.locked():
        run.keep_private(settings, tables.indexes)
        job = Job(settings=settings, objective=build_objective(settings, pipe, saved), step_range=step_range, run=run)
        launch(job, pipe, events.append)
        *_, validated = (event for event in events if isinstance(event, Validated))
        return save_result(run, validation_result(validated), validated, saved["classes"])
