"""A training run from start to finish: open or resume its folder, train, and leave the results."""

import inspect
import logging
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headrace.background import in_background
from headrace.config.extras import require
from headrace.config.mistakes import defaults
from headrace.config.targets import arguments, check_arguments, instantiate, resolve
from headrace.config.training_settings import RunSettings
from headrace.errors import HeadraceError
from headrace.imports.aliases import current_names
from headrace.pipeline.pipeline import Pipeline, build_pipeline, resumed_pipeline
from headrace.pipeline.recipe import table_recipe
from headrace.samples.tables import Tables, columns_read, index_tables, still_valid
from pipelines.cluster.resources import check_this_machine
from train.events import OnEvent, out_of_patience
from train.launch import termination
from train.state.resume import pipeline_for, steps_left
from train.state.run_dir import RunDir
from train.torch_import import import_torch
from train.workflows.results import save_confusion, training_result

if TYPE_CHECKING:
    from train.objectives.base import Objective
    from train.rank.job import Job

log = logging.getLogger("headrace")

Launch = Callable[["Job", Pipeline, OnEvent], None]  # runs a job's ranks to the end of its step range


def on_ray(job: "Job", pipe: Pipeline, on_event: OnEvent) -> None:
    """The `Launch` of `engine=ray`."""
    from train.launch.supervisor import launch

    launch(job, pipe, on_event)


def on_engine(job: "Job", pipe: Pipeline, on_event: OnEvent) -> None:
    """The default `Launch`: runs the job on the engine that its settings name."""
    if job.settings.engine == "ray":
        on_ray(job, pipe, on_event)
        return
    from train.launch.local import launch

    launch(job, pipe, on_event)


def _check_ranks(settings: RunSettings, pipe: Pipeline) -> None:
    """Raises if a private cluster would lack the CPUs for the ranks, or the batch does not divide among them."""
    ranks = 1 if settings.scale.workers == "auto" else settings.scale.workers
    if settings.engine == "ray":
        check_this_machine(settings, ranks=ranks, cpus_per_rank=settings.scale.cpus_per_worker)
    pipe.split.plan.rank_batch_size(ranks)


def _start_ray_beside_torch(pipe: Pipeline) -> None:
    """Starts a private Ray while a thread imports Torch. The start mostly waits, and the import uses only one core."""
    from pipelines.stream.feed import connect

    def start() -> None:
        importing = in_background(import_torch)
        connect(pipe)
        importing.result()

    with termination.deferred(start) as sigterm:
        sigterm.check()


def build_objective(settings: RunSettings, pipe: Pipeline, saved: dict[str, Any] | None = None) -> "Objective":
    """Builds the task's model half, with the facts of its data half. Those of a `saved` model win."""
    if settings.task.objective is None:
        raise HeadraceError(f"task={settings.task.name} has no model. Use `headrace bench`, or set task.objective.")
    _check_ranks(settings, pipe)
    samples = pipe.split.samples
    facts = {"task": settings.task.name, "classes": pipe.classes, "counters": list(samples.counters), **samples.facts()}
    facts |= _how_it_was_trained(settings, pipe)
    facts |= {name: value for name, value in (saved or {}).items() if name in facts and name != "counters"}
    facts |= {"sources": pipe.sources} if pipe.sources else {}
    return instantiate(settings.task.objective, "task.objective", settings.model, facts)


def _how_it_was_trained(settings: RunSettings, pipe: Pipeline) -> dict[str, Any]:
    """The facts by which `model.pt` alone is enough to read another table, and to give back its kind of labels."""
    columns, given = columns_read(settings.each_table()[0]), arguments(settings.task.objective or {})
    facts: dict[str, Any] = {
        "columns": columns,
        "objective_arguments": {name: value for name, value in given.items() if isinstance(value, int | float | str)},
    }
    if "label" in columns:
        kind = pipe.split.index.schema.field(columns["label"]).type
        facts["label_type"] = str(getattr(kind, "value_type", kind))
    return facts


def train(settings: RunSettings, run: RunDir, on_event: OnEvent, launch: Launch = on_engine) -> dict[str, Any]:
    """Trains the run in `run`, or resumes it, and saves `model.pt`. Returns what it writes to `result.json`."""
    with run.locked() as check_lock:

        def while_locked(event: Any) -> None:
            check_lock()
            on_event(event)

        return _train(settings, run, while_locked, launch)


def _train(settings: RunSettings, run: RunDir, on_event: OnEvent, launch: Launch) -> dict[str, Any]:
    pipe, tables, recipe = _open_run(settings, run)
    _check_ranks(settings, pipe)
    resuming = not tables.indexed_tables  # tables that were loaded from a run have none
    needs_private_ray = launch in (on_engine, on_ray) and settings.engine == "ray" and not settings.ray.address
    if needs_private_ray and not resuming and "torch" not in sys.modules:
        _start_ray_beside_torch(pipe)  # not for a resume, which may have nothing left to do
    objective = build_objective(settings, pipe)
    # Torch takes seconds to import, so the checks that don't need it have come first.
    from train.rank.job import Job
    from train.state.checkpoints import Checkpoints, check_best, save_model

    _check_training_settings(settings, pipe, run, resuming=resuming)
    checkpoints = Checkpoints(run.storage, run.url)
    state = checkpoints.latest() or {}
    start_step, patience = state.get("step", 0), settings.train.patience
    pipe = pipeline_for(start_step, pipe, settings.train, run)
    step_range = steps_left(pipe, settings.train, state)
    if start_step:
        reached = "" if step_range else " It has already reached train.epochs, train.max_steps or train.patience."
        log.info(f"Resuming {run} from step {start_step}.{reached}")
        check_best(run, state)
    else:
        run.begin(tables, recipe)
    while step_range:
        del state  # frees the weights while the ranks train
        run.save_settings(settings)
        launch(Job(settings=settings, objective=objective, step_range=step_range, run=run), pipe, on_event)
        state = checkpoints.latest() or {}
        pipe = pipeline_for(state["step"], pipe, settings.train, run)
        step_range = steps_left(pipe, settings.train, state) if pipe.history else None
    weights = state.get("average", state["model"])
    save_model(run, "model.pt", weights, objective.description())
    _export(objective, weights, run)
    save_confusion(run, state["validated"], objective.facts["classes"])
    result = training_result(pipe, run, state, start_step)
    result["stopped_early"] = out_of_patience(state["best"], state["step"], pipe.steps_per_epoch, patience)
    run.write_json("result.json", result)
    return result


def _open_run(settings: RunSettings, run: RunDir) -> tuple[Pipeline, Tables, dict[str, Any]]:
    """Returns the pipeline, tables and recipe of a new or resumed run. Raises if the folder allows neither."""
    record, has_checkpoint = run.record(), run.has_checkpoint()
    if record is None and (has_checkpoint or run.storage.exists(f"{run.url}/model.pt")):
        raise HeadraceError(
            f"run.dir={run} holds another program's model or checkpoints, or has lost its run.json. Give a new folder."
        )
    recipe = table_recipe(settings) | {
        "model": settings.model.label,
        "model.args": settings.model.args,
        "model.text": settings.model.text,
        "model.freeze": settings.model.freeze,
        "optimizer": settings.optimizer.get("_target_"),
        "train.decay_norms_and_biases": settings.train.decay_norms_and_biases,
    }
    if not _may_read_text_model(settings):
        del recipe["model.text"]
    if inspect.isclass(resolve(settings.schedule, "schedule")):  # its saved state would silently override these
        recipe |= {"schedule": settings.schedule, "optimizer, under a Torch scheduler,": settings.optimizer}
    history = None
    if record and has_checkpoint:
        run.check_recipe(record, recipe)
        tables, history = run.tables(record), run.history() if settings.data.refresh else None
        tables = tables if history else still_valid(tables, settings, run.storage)
    elif record and run.storage.exists(f"{run.url}/model.pt"):
        raise HeadraceError(f"run.dir={run} holds a model but no checkpoint to resume from. Give a new folder.")
    else:
        tables = index_tables(settings, run.storage)
    if history:
        pipe = resumed_pipeline(settings, run.storage, tables, history, epochs=settings.train.epochs, step=sys.maxsize)
    else:
        pipe = build_pipeline(settings, epochs=settings.train.epochs, tables=tables)
    recipe |= pipe.split.samples.recipe()
    if record and has_checkpoint:  # again, with the task's part of the recipe
        run.check_recipe(record, recipe)
    return pipe, tables, recipe


def _may_read_text_model(settings: RunSettings) -> bool:
    objective = current_names((settings.task.objective or {}).get("_target_"))
    return (
        "image_text" in str(objective)
        or "CaptionMatcher" in str(objective)
        or not str(objective).startswith("train.objectives.")
    )


def _check_training_settings(settings: RunSettings, pipe: Pipeline, run: RunDir, *, resuming: bool) -> None:
    """Raises for mistakes that would otherwise show only once the ranks have started."""
    from train.rank.weights import read_model_file

    for setting, target in {"optimizer": settings.optimizer, "schedule": settings.schedule}.items():
        check_arguments(target, setting)
        step_method = getattr(resolve(target, setting), "step", lambda: None)
        required = [name for name, p in inspect.signature(step_method).parameters.items() if p.default is p.empty]
        if needs := [name for name in required if name in ("closure", "metrics")]:
            raise HeadraceError(f"{setting}: {target['_target_']} needs {needs[0]} at each step. Choose another.")
    if settings.train.patience and not pipe.validation:
        raise HeadraceError("train.patience needs validation rows. Set data.val_fraction, val_filter or val_path.")
    if settings.train.patience and settings.data.refresh:
        raise HeadraceError("train.patience needs epochs of one length, which data.refresh changes. Leave one out.")
    if settings.model.text != defaults()["model"]["text"] and not _may_read_text_model(settings):
        log.warning(f"model.text has no effect with task={settings.task.name}.")
    decays = "weight_decay" in inspect.signature(resolve(settings.optimizer, "optimizer")).parameters
    if not settings.train.decay_norms_and_biases and not decays:
        log.warning("train.decay_norms_and_biases has no effect with an optimizer that has no weight_decay.")
    if settings.train.monitor != "auto" and not pipe.validation:
        log.warning("train.monitor has no effect without validation rows.")
    if settings.logging.wandb:
        require("wandb", "logging.wandb=true")
    elif settings.logging.wandb_args:
        log.warning("logging.wandb_args has no effect with logging.wandb=false.")
    if settings.model.init_from and not resuming:
        read_model_file(run.storage, settings.model.init_from)


def _export(objective: "Objective", weights: dict[str, Any], run: RunDir) -> None:
    with tempfile.TemporaryDirectory() as folder:
        objective.export(weights, Path(folder))
        for path in sorted(Path(folder).rglob("*.*")):
            run.storage.write(f"{run.url}/{path.relative_to(folder)}", path.read_bytes())
