"""A training run from start to finish: open or resume its folder, train, and leave the results."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from pipelines.build import build_pipeline, table_recipe
from pipelines.core.errors import HeadraceError
from pipelines.core.ledger import Ledger
from pipelines.core.tickets import Course
from pipelines.pipeline import Pipeline
from pipelines.tables import index_tables, still_valid
from pipelines.targets import instantiate
from train.run_dir import RunDir
from train.settings import RunSettings

log = logging.getLogger("headrace")


class Started(NamedTuple):
    pipe: Pipeline
    course: Course
    ranks: int
    on_gpu: bool


def train(settings: RunSettings, run: RunDir, watch: Callable[[Any], None]) -> dict[str, Any]:
    """Returns what it writes to `result.json`. `watch` gets `Started`, then the events of `train.events`."""
    if settings.task.objective is None:
        raise HeadraceError(f"task={settings.task.name} has no model. Use app.bench, or set task.objective.")
    record = run.record() if run.has_checkpoint() else None
    if record is None and run.record() is None and (run.has_checkpoint() or run.read("model.pt")):
        raise HeadraceError(f"run.dir={run} holds another program's model or checkpoints. Give a new folder.")
    recipe = table_recipe(settings) | {
        "model": settings.model.name,
        "model.args": settings.model.args,
        "optimizer": settings.optimizer.get("_target_"),
    }
    if record:
        run.check_recipe(record, recipe)
        tables = still_valid(run.tables(record), settings, run.storage)
    else:
        tables = index_tables(settings, run.storage)
    pipe = build_pipeline(settings, epochs=settings.train.epochs, tables=tables)
    recipe |= pipe.split.samples.recipe()
    if record:
        run.check_recipe(record, recipe)
    if settings.scale.workers != "auto":
        pipe.split.plan.rank_batch_size(settings.scale.workers)

    from train import checkpoints  # Torch takes seconds to import, so the quick checks come first

    facts = {"classes": pipe.classes, **pipe.split.samples.facts()}
    objective = instantiate(settings.task.objective, "task.objective", settings.model, facts)
    with run.locked():
        saved = checkpoints.Checkpoints(run.storage, run.url)
        start_step = (saved.latest() or {"step": 0})["step"]
        course = pipe.course(start_step=start_step, stop_step=settings.train.max_steps, validate=True)
        if start_step:
            done = " It has already reached train.epochs or train.max_steps." * (start_step >= course.stop_step)
            log.info(f"Resuming {run} from step {start_step}.{done}")
        else:
            run.begin(tables, recipe)
        if start_step < course.stop_step:
            run.save_settings(settings)
            _train_on_ray(settings, run, pipe, course, objective, watch)
        state = saved.latest()
        assert state
        description = {"task": settings.task.name, "model_name": settings.model.name, "model_args": settings.model.args}
        checkpoints.save_tensors(run.storage, f"{run.url}/model.pt", {"model": state["model"], **description, **facts})
        result = _result(pipe, run, state, start_step)
        run.write_json("result.json", result)
    return result


def _train_on_ray(
    settings: RunSettings, run: RunDir, pipe: Pipeline, course: Course, objective: Any, watch: Callable[[Any], None]
) -> None:
    import ray

    from pipelines.streaming import feed
    from train.launch import Job, launch
    from train.ranks import settle_ranks

    feed.connect(pipe)
    node_cpus = max(node["Resources"].get("CPU", 0) for node in ray.nodes())
    ranks = settle_ranks(settings.scale, cluster=ray.cluster_resources(), node_cpus=node_cpus)
    source = feed.Feed.open(
        pipe,
        course,
        world_size=ranks.world_size,
        cpus_per_rank=settings.scale.cpus_per_worker,
        ledger=Ledger(settings.data.max_bad_rows, run.bad_rows()),
        report=run.save_bad_rows,
    )
    watch(Started(pipe, course, ranks.world_size, bool(ranks.gpus)))
    launch(Job(settings=settings, objective=objective, feed=source, ranks=ranks, run=run), watch)


def _result(pipe: Pipeline, run: RunDir, state: dict[str, Any], start_step: int) -> dict[str, Any]:
    validated, index, bad = state["validated"] or {"rows": 0, "metrics": {}}, pipe.split.index, run.bad_rows()
    return {
        "version": 1,
        "steps": state["step"],
        "resumed_from_step": start_step,
        "val_rows": validated["rows"],
        "val_accuracy": None,
        **{f"val_{name}": value for name, value in validated["metrics"].items()},
        "rows": {
            "found": index.found_rows,
            "filtered": index.found_rows - index.num_rows,
            "in_each_epoch": index.num_rows - pipe.split.plan.dropped_rows,
            "dropped_at_tail": pipe.split.plan.dropped_rows,
            "replaced": sum(fault.split == "training" for fault in bad),
            "masked_in_validation": sum(fault.split == "validation" for fault in bad),
        },
    }
