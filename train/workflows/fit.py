"""A training run from start to finish: open or resume its folder, train, and leave the results."""

import inspect
import logging
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from headrace.config.targets import resolve
from headrace.config.training_settings import RunSettings
from headrace.errors import HeadraceError
from headrace.pipeline import run_length
from headrace.pipeline.indexing import index_tables
from headrace.pipeline.pipeline import Pipeline, build_pipeline, resume_pipeline
from headrace.pipeline.recipe import as_json, recorded, table_recipe
from headrace.pipeline.resume import Refusal, accepted
from headrace.pipeline.step_sizes import StepSizes, Stretch
from train.events import OnEvent
from train.rank.job import Job
from train.state.branch import branch_to_make
from train.state.checkpoints import Checkpoints, check_best, save_tensors
from train.state.resume import pipeline_for, steps_left, with_columns_if_present
from train.state.run_dir import RunDir
from train.state.tokenizers import vocabulary_digest
from train.workflows.checks import check_length, check_ranks, check_training_settings
from train.workflows.objective import objective_facts, objective_of, objective_states
from train.workflows.results import save_training_result
from train.workflows.start import START, new_start, recorded_start

log = logging.getLogger("headrace")

Launch = Callable[[Job, Pipeline, OnEvent], None]  # runs a job's ranks to the end of its step range


def on_engine(job: Job, pipe: Pipeline, on_event: OnEvent) -> None:
    """The default `Launch`: runs the job on the engine that its settings name."""
    if job.settings.engine == "ray":
        from train.launch.supervisor import launch
    else:
        from train.launch.local import launch  # type: ignore[assignment]
    launch(job, pipe, on_event)


def train(settings: RunSettings, run: RunDir, on_event: OnEvent, launch: Launch = on_engine) -> dict[str, Any]:
    """Trains the run in `run`, or resumes it, and saves `model.pt`. Returns what it writes to `result.json`."""
    with run.locked() as check_lock:

        def while_locked(event: Any) -> None:
            check_lock()
            on_event(event)

        return _train(settings, run, while_locked, launch)


def _train(settings: RunSettings, run: RunDir, on_event: OnEvent, launch: Launch) -> dict[str, Any]:
    branch, checkpoints = branch_to_make(settings, run), Checkpoints(run.storage, run.url)
    _check_folder(run)
    state = branch.checkpoint() if branch else checkpoints.latest() or {}
    start_step = state.get("step", 0)
    pipe, start = _open_run(settings, branch.source if branch else run, start_step)
    settings = cast(RunSettings, pipe.settings)  # with what was chosen for each `auto`
    run.keep_private(settings, pipe.tables.indexes)
    check_ranks(settings, pipe)
    check_length(settings, pipe)
    facts = objective_facts(settings, pipe)
    start = start or new_start(settings, facts, run)
    facts |= start["facts"]
    if facts.get("tokenizer"):
        facts["vocabulary_digest"] = vocabulary_digest(facts["tokenizer"])
    objective = objective_of(settings, facts)
    check_training_settings(settings, validates=bool(pipe.validation), uses_text_model=objective.uses_text_model)
    if branch:
        state = branch.copy_to(run, state)
        checkpoints.save(state, keep="all")
    pipe = pipeline_for(start_step, pipe, settings.train, run)
    step_range = steps_left(pipe, settings.train, state)
    if start_step:
        reached = "" if step_range else " It has already reached its end, train.max_steps or train.patience."
        log.info(f"Resuming {run} from step {start_step}.{reached}")
        check_best(run, state)
    else:
        run.begin(replace(pipe.timeline, recipe=pipe.timeline.recipe | _model_recipe(settings) | {START: start}))
    while step_range:
        del state  # frees the weights while the ranks train
        run.write("config.yaml", settings.as_yaml().encode())
        job = Job(
            settings=settings,
            objective=objective,
            step_range=step_range,
            run=run,
            total_steps=run_length.total_steps(pipe.timeline, settings.train),
            sizes=StepSizes([Stretch(0, settings.loader.batch_size, pipe.split.order.sequence_length)]),
        )
        launch(job, pipe, on_event)
        state = checkpoints.latest() or {}
        pipe = pipeline_for(state["step"], pipe, settings.train, run)
        step_range = steps_left(pipe, settings.train, state) if pipe.refreshes else None
    weights = state.get("average", state["model"])
    save_tensors(run.storage, f"{run.url}/model.pt", {"model": weights, **objective.description()})
    with tempfile.TemporaryDirectory() as folder:
        objective.export(weights, Path(folder))
        for path in sorted(Path(folder).rglob("*.*")):
            run.write(str(path.relative_to(folder)), path.read_bytes())
    return save_training_result(pipe, run, state, start_step, settings.train)


def _check_folder(run: RunDir) -> None:
    """Raises if it allows neither a new run nor a resume."""
    record, has_checkpoint, has_model = run.record(), run.has_checkpoint(), run.storage.exists(f"{run.url}/model.pt")
    if record is None and (has_checkpoint or has_model):
        raise HeadraceError(
            f"run.dir={run} holds another program's model or checkpoints, or has lost its run.json. Give a new folder."
        )
    if has_model and not has_checkpoint:
        raise HeadraceError(f"run.dir={run} holds a model but no checkpoint to resume from. Give a new folder.")


def _open_run(settings: RunSettings, run: RunDir, step: int) -> tuple[Pipeline, dict[str, Any] | None]:
    """Returns the pipeline of a new run, or of one that is resumed at a step, and then also that run's start."""
    if not (step and (record := run.record())):
        tables = index_tables(settings, run.storage, trains=True)
        return build_pipeline(settings, epochs=settings.train.epochs, tables=tables), None
    saved, refusal = run.timeline(record), Refusal(f"Cannot resume {run}", "give a new run.dir")
    settings = accepted(saved, settings, partial(_recipe, saved.recipe, {}), refusal)
    if START not in saved.recipe:  # such a run's index left those columns out
        saved = with_columns_if_present(saved, settings, run)
    pipe = resume_pipeline(settings, saved, saved.phases[-1], epochs=settings.train.epochs)
    accepted(saved, settings, partial(_recipe, saved.recipe, pipe.split.samples.recipe()), refusal)
    return pipe, recorded_start(settings, saved.recipe, run)


def _recipe(saved: dict[str, Any], of_task: dict[str, Any], settings: RunSettings) -> dict[str, Any]:
    return recorded(table_recipe(settings) | of_task, saved) | _model_recipe(settings)


def _model_recipe(settings: RunSettings) -> dict[str, Any]:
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
