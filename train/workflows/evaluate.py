"""Scores a saved model on a table, without training."""

from dataclasses import replace
from typing import Any

from headrace.config.training_settings import RunSettings
from headrace.errors import HeadraceError
from headrace.order.tickets import StepRange
from headrace.pipeline.pipeline import build_pipeline
from headrace.samples.tables import index_tables
from train.events import OnEvent, Validated
from train.rank.job import Job
from train.rank.weights import read_model_file
from train.state.run_dir import RunDir
from train.state.saved_model import as_trained
from train.workflows.fit import Launch, on_engine
from train.workflows.objective import build_objective
from train.workflows.results import save_confusion, validation_result
from train.workflows.trained_columns import with_trained_columns


def _with_only_sources(settings: RunSettings, names: list[str]) -> RunSettings:
    sources = {name: settings.data.sources[name].model_copy(update={"weight": None}) for name in names}
    return settings.model_copy(update={"data": settings.data.model_copy(update={"sources": sources})})


def evaluate(settings: RunSettings, run: RunDir, on_event: OnEvent, launch: Launch = on_engine) -> dict[str, Any]:
    """Scores `model.init_from` on the validation rows if any are set, and otherwise on those of `data.path`.

    Returns what it writes to `result.json`.
    """
    if not settings.model.init_from:
        raise HeadraceError("Give the model to score: model.init_from=runs/…/model.pt")
    run.refuse_if_training_run()
    saved = read_model_file(run.storage, settings.model.init_from)
    settings = with_trained_columns(as_trained(settings, saved), run.storage, saved.get("columns", {}))
    tables, known = index_tables(settings, run.storage), set(map(str, saved["classes"]))
    if settings.data.sources:
        settings = _with_only_sources(settings, list(tables.indexes[-1].sources))
    scored = [tables.of_source(name) for name in settings.data.sources] or [tables]
    labels = [label for own in scored for label in own.indexed_tables[-1].labels if label is not None]
    if unknown := [label for label in labels if str(label) not in known]:
        raise HeadraceError(f"The model was not trained on the label {unknown[0]}. Leave its rows out with a filter.")
    # The scored table stands in for both splits, and the job is one validation pass with no training steps.
    tables = replace(tables, indexes=[tables.indexes[-1]] * 2, classes=saved["classes"], indexed_tables=[])
    pipe = build_pipeline(settings, epochs=1, tables=tables)
    assert pipe.validation
    steps = pipe.validation.steps_per_epoch
    step_range = StepRange(start_step=0, stop_step=0, steps_per_epoch=steps, val_steps=steps, validates_first=True)
    validations: list[Validated] = []

    def keep_validations(event: Any) -> None:
        if isinstance(event, Validated):
            validations.append(event)
        else:
            on_event(event)

    with run.locked():
        job = Job(settings=settings, objective=build_objective(settings, pipe, saved), step_range=step_range, run=run)
        launch(job, pipe, keep_validations)
        result = {"version": 1, **validation_result(validations[-1]._asdict())}
        save_confusion(run, validations[-1]._asdict(), saved["classes"])
        run.write_json("result.json", result)
    return result
