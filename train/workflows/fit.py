"""A training run from start to finish: open or resume its folder, train, and leave the results."""

import logging
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from headrace.config.training_settings import RunSettings
from headrace.pipeline import run_length
from headrace.pipeline.pipeline import Pipeline
from train.events import OnEvent
from train.rank.job import Job
from train.state.branch import branch_to_make
from train.state.checkpoints import Checkpoints, check_best, save_tensors
from train.state.resume import next_job
from train.state.run_dir import RunDir
from train.workflows.checks import check_length, check_ranks, check_training_settings
from train.workflows.objective import objective_facts
from train.workflows.opening import check_folder, model_recipe, open_run
from train.workflows.phases import check_model_takes_sizes, objective_in, sizes_so_far, step_sizes
from train.workflows.results import save_training_result
from train.workflows.start import START, new_start

if TYPE_CHECKING:
    from train.objectives.base import Objective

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
    branch, checkpoints, config = branch_to_make(settings, run), Checkpoints(run.storage, run.url), settings.train
    check_folder(run)
    state = branch.checkpoint() if branch else checkpoints.latest() or {}
    start_step = state.get("step", 0)
    pipe, start = open_run(settings, branch.source if branch else run, start_step)
    settings = cast(RunSettings, pipe.settings)  # with what was chosen for each `auto`
    run.keep_private(settings, pipe.tables.indexes)
    check_ranks(settings, pipe)
    check_length(settings, pipe)
    start = start or new_start(settings, objective_facts(settings, pipe), run)
    objective = objective_in(pipe, start, so_far := sizes_so_far(pipe, start, state))
    check_training_settings(settings, validates=bool(pipe.validation), uses_text_model=objective.uses_text_model)
    check_model_takes_sizes(pipe, range(start_step, run_length.total_steps(pipe.timeline, config)), start, so_far)
    if branch:
        state = branch.copy_to(run, state)
        _record(run, pipe, start_step)
        checkpoints.save(state, keep="all")  # last, since a run without one begins again
    elif not start_step:
        run.begin(replace(pipe.timeline, recipe=pipe.timeline.recipe | model_recipe(settings) | {START: start}))
    opened, (pipe, step_range) = pipe, next_job(pipe, config, state)
    if start_step:
        reached = "" if step_range else " It has already reached its end, train.max_steps or train.patience."
        log.info(f"Resuming {run} from step {start_step}.{reached}")
        check_best(run, state)
    while step_range:  # the ranks start again for each phase
        if pipe is not opened:
            objective = objective_in(pipe, start, sizes_so_far(pipe, start, state))
        del state  # frees the weights while the ranks train
        _record(run, pipe, step_range.start_step)
        job = Job(
            settings=cast(RunSettings, pipe.settings),
            objective=objective,
            step_range=step_range,
            run=run,
            total_steps=run_length.total_steps(pipe.timeline, config),
            sizes=step_sizes(pipe.timeline),
        )
        launch(job, pipe, on_event)
        state = checkpoints.latest() or {}
        pipe, step_range = next_job(pipe, config, state)
    if pipe is not opened:
        objective = objective_in(pipe, start, sizes_so_far(pipe, start, state))
    _save_model(run, objective, state)
    return save_training_result(pipe, run, state, start_step, config)


def _record(run: RunDir, pipe: Pipeline, step: int) -> None:
    """Saves the settings, and any changes or new files, before a step is trained under them."""
    if pipe.refreshes or pipe.timeline.is_steered or run.is_steered():
        run.save_state(pipe.pins() | {"step": step}, is_steered=pipe.timeline.is_steered)
    # The flag is for one command. Saved, it would let a later one with --config-dir change the run by mistake.
    settings = cast(RunSettings, pipe.given.settings).changed({"run.accept_changes": False})
    run.write("config.yaml", settings.as_yaml().encode())


def _save_model(run: RunDir, objective: "Objective", state: dict[str, Any]) -> None:
    weights = state.get("average", state["model"])
    save_tensors(run.storage, f"{run.url}/model.pt", {"model": weights, **objective.description()})
    with tempfile.TemporaryDirectory() as folder:
        objective.export(weights, Path(folder))
        for path in sorted(Path(folder).rglob("*.*")):
            run.write(str(path.relative_to(folder)), path.read_bytes())
