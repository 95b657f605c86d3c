"""Scores a saved model on a table, without training."""

import json
from dataclasses import replace
from typing import Any

from headrace.config.pipeline_settings import Text
from headrace.config.training_settings import Model, RunSettings
from headrace.errors import HeadraceError
from headrace.images.column import stretch
from headrace.imports.aliases import current_names
from headrace.order.tickets import StepRange
from headrace.pipeline.pipeline import build_pipeline
from headrace.samples.tables import index_tables
from train.events import OnEvent, Validated
from train.rank.job import Job
from train.rank.weights import read_model_file
from train.state.run_dir import RunDir
from train.workflows.fit import Launch, build_objective, on_engine
from train.workflows.results import validation_result


def _as_trained(settings: RunSettings, saved: dict[str, Any]) -> RunSettings:
    """Returns the settings with the saved model's architecture, image size, normalisation and text settings.

    They also read every row once, in order. Raises if the user's task, `model._target_` or lack of a `val_augment`
    contradicts the file.
    """
    if saved.get("task") != settings.task.name:
        raise HeadraceError(f"model.init_from was trained with task={saved.get('task')}. Set that.")
    # A file must not choose the code that runs, so the user names it again.
    target = saved["model_config"]["_target_"]
    if current_names(target) != current_names(settings.model.target):
        raise HeadraceError(f"model.init_from was trained with model._target_={target or 'null'}. Set that.")
    if "val_augment" in saved and settings.val_augment is None:
        raise HeadraceError(
            f"model.init_from was validated with val_augment={json.dumps(saved['val_augment'])}. Give it again."
        )
    changes: dict[str, Any] = {
        "data": settings.data.model_copy(update={"refresh": False}),
        "model": Model.model_validate(saved["model_config"] | {"init_from": settings.model.init_from}),
        "loader": settings.loader.model_copy(update={"drop_last": False}),
        "shuffle": settings.shuffle.model_copy(update={"enabled": False}),
        "sampling": settings.sampling.model_copy(update={"balance": False, "weight": None}),
    }
    if size := saved.get("image_size"):
        normalize = {"_target_": "albumentations.Normalize", "mean": saved["mean"], "std": saved["std"]}
        height, width = size if isinstance(size, list) else [size] * 2
        changes["augment"] = (*stretch(height, width), normalize)
    if "tokenizer" in saved:  # the user's text.tokenizer wins, since the saved one's folder may have moved
        tokenizer = settings.text.tokenizer or saved["tokenizer"]
        changes["text"] = Text.model_validate(
            {name: saved[name] for name in Text.model_fields if name in saved}
            | {"tokenizer": tokenizer, "bucket": False}
        )
    return settings.model_copy(update=changes)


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
    settings = _as_trained(settings, saved)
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
        job = Job(settings=settings, objective=build_objective(settings, pipe), step_range=step_range, run=run)
        launch(job, pipe, keep_validations)
        result = {"version": 1, **validation_result(validations[-1]._asdict())}
        run.write_json("result.json", result)
    return result
