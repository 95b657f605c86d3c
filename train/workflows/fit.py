"""A training run from start to finish: open or resume its folder, train, and leave the results."""

import inspect
import logging
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from headrace.config.targets import resolve, walk
from headrace.config.training_settings import RunSettings
from headrace.errors import HeadraceError
from headrace.pipeline.pipeline import Pipeline, build_pipeline, resumed_pipeline
from headrace.pipeline.recipe import as_begun, table_recipe
from headrace.pipeline.state import with_versions_read
from headrace.samples.tables import Tables, index_tables, still_valid
from train.events import OnEvent, out_of_patience
from train.rank.job import Job
from train.state.checkpoints import Checkpoints, check_best, save_model
from train.state.resume import pipeline_for, steps_left, with_columns_if_present
from train.state.run_dir import RunDir
from train.state.tokenizers import vocabulary_digest
from train.workflows.checks import check_ranks, check_training_settings, may_read_text_model
from train.workflows.objective import checked_objective, objective_facts
from train.workflows.results import save_confusion, training_result
from train.workflows.start import START, new_start, recorded_start

if TYPE_CHECKING:
    from train.objectives.base import Objective

log = logging.getLogger("headrace")

Launch = Callable[[Job, Pipeline, OnEvent], None]  # runs a job's ranks to the end of its step range


def on_ray(job: Job, pipe: Pipeline, on_event: OnEvent) -> None:
    """The `Launch` of `engine=ray`."""
    from train.launch.supervisor import launch

    launch(job, pipe, on_event)


def on_engine(job: Job, pipe: Pipeline, on_event: OnEvent) -> None:
    """The default `Launch`: runs the job on the engine that its settings name."""
    if job.settings.engine == "ray":
        on_ray(job, pipe, on_event)
        return
    from train.launch.local import launch

    launch(job, pipe, on_event)


def train(settings: RunSettings, run: RunDir, on_event: OnEvent, launch: Launch = on_engine) -> dict[str, Any]:
    """Trains the run in `run`, or resumes it, and saves `model.pt`. Returns what it writes to `result.json`."""
    with run.locked() as check_lock:

        def while_locked(event: Any) -> None:
            check_lock()
            on_event(event)

        return _train(settings, run, while_locked, launch)


def _train(settings: RunSettings, run: RunDir, on_event: OnEvent, launch: Launch) -> dict[str, Any]:
    pipe, tables, recipe = _open_run(settings, run)
    settings = cast(RunSettings, pipe.settings)  # with what was chosen for each `auto`
    run.keep_private(settings, tables.indexes)
    check_ranks(settings, pipe)
    facts = objective_facts(settings, pipe)
    if START not in recipe:
        recipe[START] = new_start(settings, facts, run)
    facts |= recipe[START]["facts"]
    if facts.get("tokenizer"):
        facts["vocabulary_digest"] = vocabulary_digest(facts["tokenizer"])
    build = partial(checked_objective, settings, facts)
    objective = build if _leaves_torch_to_ranks(settings, run, launch) else build()
    check_training_settings(settings, pipe)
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
    objective = objective() if isinstance(objective, partial) else objective
    weights = state.get("average", state["model"])
    save_model(run, "model.pt", weights, objective.description())
    _export(objective, weights, run)
    save_confusion(run, state["validated"], objective.facts["classes"])
    result = training_result(pipe, run, state, start_step)
    result["stopped_early"] = out_of_patience(state["best"], state["step"], pipe.steps_per_epoch, patience)
    run.write_json("result.json", result)
    return result


def _leaves_torch_to_ranks(settings: RunSettings, run: RunDir, launch: Launch) -> bool:
    """Whether the ranks alone check the model and optimizer, which saves the driver seconds of importing Torch.

    That is for a new run of Headrace's own model and objective on a private Ray. A resume needs Torch for its
    checkpoint. On a user's cluster, a mistake must show before nodes are asked for. And a user's objective is built
    just once, here, since it may draw random numbers or read from the working directory.
    """
    on_private_ray = launch in (on_engine, on_ray) and settings.engine == "ray" and not settings.ray.address
    objectives = [str(target["_target_"]) for target in walk(settings.task.objective)]
    is_own_code = not settings.model.target and all(name.startswith("train.objectives.") for name in objectives)
    return on_private_ray and is_own_code and "torch" not in sys.modules and not run.has_checkpoint()


def _open_run(settings: RunSettings, run: RunDir) -> tuple[Pipeline, Tables, dict[str, Any]]:
    """Returns the pipeline, tables and recipe of a new or resumed run. Raises if the folder allows neither.

    Only a resumed run's recipe has its `START` yet.
    """
    record, has_checkpoint = run.record(), run.has_checkpoint()
    if record is None and (has_checkpoint or run.storage.exists(f"{run.url}/model.pt")):
        raise HeadraceError(
            f"run.dir={run} holds another program's model or checkpoints, or has lost its run.json. Give a new folder."
        )
    if record and has_checkpoint:
        settings = as_begun(settings, record["recipe"])
    recipe = table_recipe(settings) | {
        "model": settings.model.label,
        "model.args": settings.model.args,
        "model.text": settings.model.text,
        "model.freeze": settings.model.freeze,
        "optimizer": settings.optimizer.get("_target_"),
        "train.decay_norms_and_biases": settings.train.decay_norms_and_biases,
    }
    if not may_read_text_model(settings):
        del recipe["model.text"]
    if inspect.isclass(resolve(settings.schedule, "schedule")):  # its saved state would silently override these
        recipe |= {"schedule": settings.schedule, "optimizer, under a Torch scheduler,": settings.optimizer}
    history = None
    if record and has_checkpoint:
        tables = run.tables(record)
        record = record | {"recipe": with_versions_read(record["recipe"], recipe, tables.indexes[0])}
        run.check_recipe(record, recipe)
        history = run.history() if settings.data.refresh else None
        tables = tables if history else still_valid(tables, settings, run.storage)
        if not history and START not in record["recipe"]:  # such a run's index left those columns out
            tables = with_columns_if_present(tables, settings, run)
    elif record and run.storage.exists(f"{run.url}/model.pt"):
        raise HeadraceError(f"run.dir={run} holds a model but no checkpoint to resume from. Give a new folder.")
    else:
        tables = index_tables(settings, run.storage, trains=True)
    if history:
        pipe = resumed_pipeline(settings, run.storage, tables, history, epochs=settings.train.epochs, step=sys.maxsize)
    else:
        pipe = build_pipeline(settings, epochs=settings.train.epochs, tables=tables)
    recipe |= table_recipe(pipe.settings) | pipe.split.samples.recipe()
    if record and has_checkpoint:  # again, with the task's part of the recipe
        run.check_recipe(record, recipe)
        recipe[START] = recorded_start(settings, record["recipe"], run)
    return pipe, tables, recipe


def _export(objective: "Objective", weights: dict[str, Any], run: RunDir) -> None:
    with tempfile.TemporaryDirectory() as folder:
        objective.export(weights, Path(folder))
        for path in sorted(Path(folder).rglob("*.*")):
            run.storage.write(f"{run.url}/{path.relative_to(folder)}", path.read_bytes())
