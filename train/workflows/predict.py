"""Runs a saved model over a table, and writes what it predicts as a new one."""

import logging
import sys
from dataclasses import replace
from hashlib import sha256
from typing import Any, NamedTuple

from headrace.config.command_settings import Predict, Settings
from headrace.config.shipped import defaults
from headrace.config.training_settings import RunSettings
from headrace.errors import HeadraceError
from headrace.fields.added import task_class
from headrace.lake.changes import check_unchanged
from headrace.lake.indexing import index_table
from headrace.lake.privacy import keep_private
from headrace.lake.schema import expand_patterns
from headrace.lake.storage import Storage
from headrace.pipeline.pipeline import build_pipeline
from headrace.pipeline.recipe import recorded, table_recipe
from headrace.pipeline.resume import Refusal, accepted
from headrace.pipeline.survey import surveyed
from headrace.tables.files_read import files_read
from headrace.tables.indexed import Tables
from headrace.tables.prepared import as_stored, prepared_as_saved
from headrace.tables.task_columns import columns_read, selections
from train.events import OnEvent
from train.objectives.base import Objective
from train.rank.job import Job
from train.rank.prediction import Prediction
from train.state.predictions import ORIGIN, WORK, Predictions
from train.state.run_dir import RunDir
from train.workflows.fit import Launch, on_engine
from train.workflows.loading import lacking_columns, open_for_table, saved_objective
from train.workflows.published import names_published_model, open_published

log = logging.getLogger("headrace")

_FEWEST_FILE_ROWS, _MOST_FILE_ROWS, _FILES = 2048, 100_000, 100
_MEDIA = {"audio": "Sounds", "video": "Clips"}  # the data half that reads each of these roles alone


class Predicted(NamedTuple):
    rows: int
    bad_rows: int


def predict(given: Settings, on_event: OnEvent, launch: Launch = on_engine) -> Predicted:
    """Predicts the validation rows if any are set, and otherwise those of `data.path`. It goes on where it stopped."""
    options, storage = given.predict, Storage(given.storage, given.cache)
    if not (given.model.init_from or names_published_model(given)) or not options.out:
        raise HeadraceError(
            "Give the model and a new folder: model.init_from=runs/…/model.pt predict.out=… "
            "A published language model is given as task=clm model=NAME model.pretrained=true."
        )
    _refuse_idle_settings(given)
    out = Predictions(storage, options.out)
    out.refuse_if_foreign()
    settings, saved, weights_mark = _open_model(given, storage)
    objective = _objective(settings, saved, options)
    written = frozenset({*ORIGIN, "error", *objective.predicted_columns})
    if taken := [name for name in given.data.keep if name in written]:
        raise HeadraceError(
            f"data.keep names {taken[0]}, but predictions have a {taken[0]} of their own. Leave it out."
        )
    settings = _reading_inputs(settings, storage, objective, work_dir=f"{options.out}/{WORK}")
    (*_, of_inputs) = selections(settings)
    selection = replace(as_stored(settings, of_inputs), optional=given.data.keep, never_matched=written)
    recipe = table_recipe(settings) | {
        "data.path": selection.path,
        "data.keep": given.data.keep,
        "val_augment": settings.val_augment,
        "text.max_length": settings.text.max_length,
        "the weights of model.init_from": weights_mark,
        **{f"predict.{name}": value for name, value in options if name != "out"},
    }
    if "window" in objective.facts:  # a language model's tokens depend on these too
        recipe |= {f"text.{name}": getattr(settings.text, name) for name in ("eos_id", "chat_template")}

    run = RunDir(settings)
    with run.locked():
        if resumed := out.timeline():
            refusal = Refusal(f"{out} holds predictions", "give a new predict.out")
            accepted(resumed, settings, lambda _: recorded(recipe, resumed.recipe), refusal)
            begun = resumed.phases[0].rows
            stored = check_unchanged(storage, begun.as_stored, selection, tell_of_new_files=True)
            index = prepared_as_saved(stored, begun, settings, of_inputs)
        else:
            index = surveyed(settings, storage, index_table(storage, selection), of_inputs).index
        keep_private(storage, out.url, [given.model.init_from, *files_read(storage, settings, [index])])
        if not resumed:
            out.begin(index, recorded(recipe))
        # The table stands in for both splits, since it is the validation split that reads every row once, in order.
        found = [name for name in of_inputs.if_present if name in index.schema.names]
        inputs = index.only(list(dict.fromkeys([*columns_read(settings).values(), *found])))
        pipe = build_pipeline(settings, epochs=1, tables=Tables([inputs] * 2, [], [])).validation
        assert pipe
        auto_rows = min(max(index.num_rows // _FILES, _FEWEST_FILE_ROWS), _MOST_FILE_ROWS)
        file_rows = auto_rows if options.file_rows == "auto" else options.file_rows
        batch_size = pipe.split.batcher.batch_size
        kept = index.as_stored.only(expand_patterns(given.data.keep, index.as_stored.schema.names, written))
        work = Prediction(options=options, out=out, kept=kept, file_steps=max(1, file_rows // batch_size))
        job = Job(settings=settings, objective=objective, step_range=pipe.step_range(), run=run, other_work=work)
        if step_range := work.steps_left(job):
            if step_range.start_step:
                log.info(f"Going on after {step_range.start_step * batch_size:,} rows.")
            launch(replace(job, step_range=step_range), pipe, on_event)
        bad_rows = out.finish()
    storage.remove(run.url)
    return Predicted(index.num_rows, bad_rows)


def _open_model(given: Settings, storage: Storage) -> tuple[RunSettings, dict[str, Any], str]:
    """The settings under which the model reads the table, what it records, and a mark by which a resume knows it."""
    if not (url := given.model.init_from):
        return open_published(given)
    return *open_for_table(given, storage), sha256(storage.read(url)).hexdigest()[:12]


def _refuse_idle_settings(settings: Settings) -> None:
    causes = {
        "data.sources": (settings.data.sources, "reads one table; data.path may list several folders"),
        "data.max_bad_rows": (settings.data.max_bad_rows, "marks every bad row in the column `error`"),
        "run.dir": (settings.run.dir, "writes only to predict.out"),
        "snapshot.enabled": (settings.snapshot.enabled, "reads each row once, as it is stored"),
    }
    for name, (is_set, cause) in causes.items():
        if is_set:
            raise HeadraceError(f"`headrace predict` {cause}, so {name} has no effect. Leave it out.")


def _objective(settings: RunSettings, saved: dict[str, Any], options: Predict) -> Objective:
    window = {"window": settings.text.max_length} if task_class(settings).packs_rows else {}  # it may be shorter now
    task, objective = f"task={settings.task.name}", saved_objective(settings, saved | window)
    if type(objective).predict is Objective.predict or not task_class(settings).can_predict:
        raise HeadraceError(f"`headrace predict` has nothing to write for {task}. Use headrace.load_model.")
    for name in {"top", "min_score", "embeddings"} - set(objective.predict_settings):
        if getattr(options, name) != defaults()["predict"][name]:
            raise HeadraceError(f"predict.{name} has no effect with {task}. Leave it out.")
    return objective


def _reading_inputs(settings: RunSettings, storage: Storage, objective: Objective, *, work_dir: str) -> RunSettings:
    """The settings with a data half that reads only what the model takes."""
    task, data = task_class(settings), settings.data
    changes = {"data.keep": (), "data.max_bad_rows": sys.maxsize, "views": defaults()["views"], "run.dir": work_dir}
    if task.packs_rows:
        kind = "Examples" if task.keeps_rows_whole else "Documents"
        return settings.changed(changes | {"task.samples": settings.task.samples | _inputs(kind)})
    roles = task.roles
    reads_text = "text" in roles
    if settings.task.name == "clip":  # its images can be embedded alone
        reads_text = bool(settings.prepare) or not lacking_columns(data, storage, {data.columns["text"]})
    medium, arguments = next((role for role in _MEDIA if role in roles), ""), {}
    if medium and "image" not in roles and not reads_text:
        kind, arguments = _MEDIA[medium], settings.task.samples
    elif reads_text:
        kind = "ImagesAndTexts" if "image" in roles else "Texts"
    else:
        kind = "FramedImages" if objective.predicts_positions else "Images"
    is_read = {"image": "image" in roles, "text": reads_text, "text_pair": reads_text, medium: True}
    columns = defaults()["data"]["columns"] | {role: name for role, name in data.columns.items() if is_read.get(role)}
    changes |= {
        "task.samples": arguments | _inputs(kind),
        "data.columns": columns,
        "text": settings.text if reads_text else type(settings.text).model_validate(defaults()["text"]),
    }
    return settings.changed(changes)


def _inputs(kind: str) -> dict[str, str]:
    return {"_target_": f"headrace.tasks.inputs.{kind}"}
