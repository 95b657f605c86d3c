"""Opens the pipeline of a run: a new one, one that goes on from a checkpoint, or one that is only looked at."""

import inspect
from typing import Any

from headrace.config.targets import resolve
from headrace.config.training_settings import RunSettings
from headrace.errors import HeadraceError
from headrace.pipeline.indexing import index_tables
from headrace.pipeline.pipeline import Pipeline, build_pipeline, resume_at, resume_pipeline
from headrace.pipeline.recipe import as_json
from headrace.pipeline.resume import Refusal, is_changeable
from headrace.pipeline.steering import Resume
from headrace.pipeline.timeline import Timeline
from train.state.resume import with_columns_if_present
from train.state.run_dir import RunDir
from train.workflows.objective import objective_states
from train.workflows.start import START, recorded_start


def check_folder(run: RunDir) -> None:
    """Raises if it allows neither a new run nor a resume."""
    record, has_checkpoint, has_model = run.record(), run.has_checkpoint(), run.storage.exists(f"{run.url}/model.pt")
    if record is None and (has_checkpoint or has_model):
        raise HeadraceError(
            f"run.dir={run} holds another program's model or checkpoints, or has lost its run.json. Give a new folder."
        )
    if has_model and not has_checkpoint:
        raise HeadraceError(f"run.dir={run} holds a model but no checkpoint to resume from. Give a new folder.")


def open_run(settings: RunSettings, run: RunDir, step: int) -> tuple[Pipeline, dict[str, Any] | None]:
    """Returns the pipeline of a new run, or of one that is resumed at a step, and then also that run's start."""
    if not step:
        tables = index_tables(settings, run.storage, trains=True)
        return build_pipeline(settings, epochs=settings.train.epochs, tables=tables), None
    saved = saved_timeline(run)
    if START not in saved.recipe and not saved.is_steered:  # such a run's index left those columns out
        saved = with_columns_if_present(saved, settings, run)
    pipe = resume_at(
        saved,
        settings,
        step,
        epochs=settings.train.epochs,
        refusal=Refusal(f"Cannot resume {run}", "give a new run.dir", "run.accept_changes=true"),
        accept_changes=settings.run.accept_changes,
        also=model_recipe(settings),
    )
    return pipe, recorded_start(settings, saved.recipe, run)


def saved_timeline(run: RunDir) -> Timeline:
    record = run.record()
    assert record
    return run.timeline(record)


def model_recipe(settings: RunSettings) -> dict[str, Any]:
    """The settings under which a checkpoint fits the model and its optimizer."""
    recipe = {
        "model": settings.model.label,
        "model.args": settings.model.args,
        "model.freeze": settings.model.freeze,
        "optimizer": settings.optimizer.get("_target_"),
        "train.decay_norms_and_biases": settings.train.decay_norms_and_biases,
    }
    if objective_states(settings.task, "uses_text_model"):
        recipe["model.text"] = settings.model.text
    if inspect.isclass(resolve(settings.schedule, "schedule")):  # its saved state would silently override these
        recipe |= {"schedule": settings.schedule, "optimizer, under a Torch scheduler,": settings.optimizer}
    return as_json(recipe)


def past_pipeline(settings: RunSettings, run: RunDir, saved: Timeline, step: int) -> Pipeline:
    """The pipeline that gave a step of a saved run. Raises unless the settings are those that it would resume with."""
    refusal, after_all = Refusal(f"Cannot read {run}", "give only run.dir"), saved.phases[-1].first_step + 1
    wish = Resume(saved=saved, step=after_all, refusal=refusal, accept_changes=False, also={}, code={})
    wish.changes(wish.settings(settings), {})
    pipe = resume_pipeline(settings, saved, saved.phase_at(step), epochs=settings.train.epochs)
    of_task = pipe.split.samples.recipe()
    if saved.is_steered:  # then those that may change have been taken from the step's phase
        of_task = {name: value for name, value in of_task.items() if not is_changeable(name)}
    wish.changes(wish.settings(settings), of_task)
    return pipe
