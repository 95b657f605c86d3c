"""Searches over settings on Ray Tune. Each trial is an ordinary run in its own folder, fed from shared row stores."""

import json
import logging
import math
import os
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from hashlib import sha256
from typing import Any, NamedTuple

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler

from headrace.background import in_background, until_done
from headrace.config.extras import require
from headrace.config.pipeline_settings import FUNCTIONS, PLANNABLE
from headrace.config.targets import code_digests
from headrace.config.training_settings import RunSettings, Tune
from headrace.engine import ray_engine
from headrace.errors import HeadraceError, last_line
from headrace.lake import folder_lock
from headrace.pipeline.indexing import index_tables
from headrace.pipeline.pipeline import build_pipeline
from headrace.pipeline.recipe import as_json, table_recipe
from headrace.urls import redact_settings
from pipelines.cluster import monitor
from train.events import Validated, metric_sign
from train.launch.supervisor import ClusterShare, launch
from train.state.metrics_file import read_metrics
from train.state.run_dir import RunDir
from train.workflows.fit import train
from train.workflows.objective import build_objective

log = logging.getLogger("headrace")

_NAMED_IF_SET = (
    "buckets.by",
    "data.val_key",
    "data.classes",
    "fields",
    *FUNCTIONS,
    "max_tokens",
    "validate_every",
    "chat_template",
)
_MOST_VALIDATIONS = 2**40  # a trial ends by its own settings, never by a limit of Tune's

Compose = Callable[[dict[str, Any]], RunSettings]  # makes a trial's settings from its searched values


class Interval(NamedTuple):
    """A continuous range to draw a setting from, on a log scale if `log` is true."""

    low: float
    high: float
    log: bool


def _trial_name(values: dict[str, Any], settings: RunSettings, table: str) -> str:
    """A trial is named by what decides its scores, so the same search finds it again, and another does not."""
    sections = {"task", "model", "optimizer", "schedule", "train", "augment", "val_augment", "views", "text"}
    decisive = redact_settings(settings.model_dump(mode="json", include=sections))
    del decisive["train"]["keep_checkpoints"]
    # These are written as they were when the oldest searches named their trials, which must still be found.
    recipe = {name: value for name, value in table_recipe(settings).items() if value or name not in _NAMED_IF_SET}
    recipe = as_json({name: value for name, value in recipe.items() if value != "auto"})
    for section in ("train", "text"):
        decisive[section] = {name: own for name, own in decisive[section].items() if own or name not in _NAMED_IF_SET}
    own = [settings.fields, *(getattr(settings, key) for key in FUNCTIONS)]
    code = code_digests(
        [settings.task.samples, recipe.get("snapshot.steps"), settings.batch_steps, own], "task.samples"
    )
    decisive |= {"fields": redact_settings(settings.fields)} if settings.fields else {}
    recipe |= {f"the code of {name}": digest for name, digest in code.items()}
    if settings.snapshot.enabled:
        recipe["snapshot.size"] = settings.snapshot.size
    recipe |= {key: plan for key, plan in settings.plans.items() if key in PLANNABLE}
    if settings.run.from_checkpoint:
        recipe |= redact_settings({"run.from_checkpoint": settings.run.from_checkpoint})
    identity = json.dumps([values, decisive, recipe, table], sort_keys=True, default=str)
    return f"trial-{sha256(identity.encode()).hexdigest()[:8]}"


def _trial(
    config: dict[str, Any], *, compose: Compose, folder: str, table: str, metric: str, cluster: ClusterShare
) -> None:
    """Trains one trial, in a process of Tune's, and reports `metric` after each validation.

    A trial that has run before first reports the scores that it recorded, so Tune comes to the same decisions again.
    """
    assert cluster.stores
    monitor.forward_logs(cluster.stores.monitor, logging.WARNING)
    settings = compose(config)
    name, reported_steps = _trial_name(config, settings, table), set[int]()
    settings = settings.changed({"run.dir": f"{folder}/{name}"})
    run = RunDir(settings)

    def report(step: int, score: float | None) -> None:
        if step not in reported_steps:
            reported_steps.add(step)
            tune.report({"score": math.nan if score is None else score, "epoch": len(reported_steps), "dir": run.url})

    def on_event(event: Any) -> None:
        if isinstance(event, Validated):
            report(event.step, event.metrics[metric])

    try:
        # A random search may draw the same values twice. The second then waits for the first's scores.
        with folder_lock.locked(run.storage, f"{folder}/.{name}", name, wait=True):
            for record in read_metrics(run):
                if f"validation/{metric}" in record:
                    report(record["step"], record[f"validation/{metric}"])
            result = train(settings, run, on_event, partial(launch, share=cluster))
            report(result["steps"], result.get(f"val_{metric}"))
    except Exception as error:
        log.warning(f"{name} ({_describe(config)}) failed: {_cause(error)}")
        raise


class _ResultLogger(tune.Callback):
    def __init__(self, unit: str) -> None:
        """`unit` is the word for what a result's `epoch` counts."""
        self._unit = unit

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any) -> None:
        name = result["dir"].rpartition("/")[2]
        log.info(f"{name} ({_describe(trial.config)}), {self._unit} {result['epoch']}: {result['score']:.4f}")


def _describe(values: dict[str, Any]) -> str:
    return " ".join(
        f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}" for key, value in values.items()
    )


def _cause(error: Any) -> str:
    return last_line(getattr(error, "cause", error))


def _domains(space: dict[str, Any], kind: str) -> dict[str, Any]:
    """Translates the search space into Tune's terms, for a `kind` of search: grid, random or bayes."""
    domains = {}
    for key, values in space.items():
        if not isinstance(values, Interval):
            domains[key] = tune.grid_search(values) if kind == "grid" else tune.choice(values)
        elif kind == "grid":
            raise HeadraceError(f"tune.search=grid cannot list the interval of {key}. Use random or bayes.")
        elif values.low >= values.high or (values.log and values.low <= 0):
            raise HeadraceError(f"The interval of {key} must rise, and on a log scale start above 0.")
        else:
            domains[key] = (tune.loguniform if values.log else tune.uniform)(values.low, values.high)
    return domains


def _searcher(kind: str, config: Tune, seed: int) -> Any:
    if kind != "bayes":
        return tune.search.BasicVariantGenerator(random_state=seed % 2**32, max_concurrent=config.concurrent)
    require("optuna", "tune.search=bayes")
    import optuna
    from ray.tune.search.optuna import OptunaSearch

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(n_startup_trials=max(2, min(10, config.trials // 3)), seed=seed % 2**32)
    return tune.search.ConcurrencyLimiter(OptunaSearch(sampler=sampler), config.concurrent)


def _probe_settings(space: dict[str, Any], compose: Compose) -> list[RunSettings]:
    """Composes settings for each key's values, one key at a time, so that a typing mistake fails before any trial.

    It tries both ends of an interval, and the first 20 values of a list.
    """
    probes = {key: values[:2] if isinstance(values, Interval) else values[:20] for key, values in space.items()}
    first = {key: values[0] for key, values in probes.items()}
    return [compose(first | {key: value}) for key, values in probes.items() for value in values]


def _summary(results: Iterable[Any], sign: int) -> dict[str, Any]:
    """An entry for each of the `trials`, and that of the `best`."""
    trials = []
    for result in results:
        reported = {name: (result.metrics or {}).get(name) for name in ("score", "epoch", "dir")}
        trials.append({"values": result.config, "error": result.error and _cause(result.error), **reported})
    scored = [own for own in trials if not own["error"] and own["score"] is not None and not math.isnan(own["score"])]
    if not scored:
        raise HeadraceError(f"No trial gave a score. The first said: {trials[0]['error']}")
    return {"best": max(scored, key=lambda trial: sign * trial["score"]), "trials": trials}


def search(settings: RunSettings, config: Tune, run: RunDir, space: dict[str, Any], compose: Compose) -> dict[str, Any]:
    """Runs the trials, and returns a summary of each and of the best one.

    `space` maps each searched setting to an `Interval` or a list of values.
    """
    kind = config.search
    if kind == "auto":
        kind = "random" if any(isinstance(values, Interval) for values in space.values()) else "grid"
    domains, searcher = _domains(space, kind), _searcher(kind, config, settings.seed)
    probes = _probe_settings(space, compose)
    run.refuse_if_training_run()
    tables = index_tables(probes[0], run.storage, trains=True)
    pipe = build_pipeline(probes[0], epochs=probes[0].train.epochs, tables=tables)
    run.keep_private(probes[0], tables.indexes)
    if not pipe.validation:
        raise HeadraceError("A search needs validation rows. Set data.val_fraction, data.val_filter or data.val_path.")
    monitored = settings.train.monitor
    metric = build_objective(probes[0], pipe).monitor if monitored == "auto" else monitored

    sign = metric_sign(metric, settings.train.monitor_mode)
    engine = ray_engine(pipe.settings, pipe.storage)
    engine.connect(pipe.splits)
    stores = engine.start_shared_stores(pipe.splits, monitor.start(), wait_seconds=settings.scale.wait_seconds)
    cluster = ClusterShare(parts=config.concurrent, stores=stores)
    table = " ".join(split.index.fingerprint() for split in pipe.splits)
    run_trial = partial(_trial, compose=compose, folder=run.url, table=table, metric=metric, cluster=cluster)
    driver_node = f"node:{ray.util.get_node_ip_address()}"  # where the user's configs and modules are
    halving = ASHAScheduler("epoch", max_t=_MOST_VALIDATIONS, grace_period=config.grace_epochs, reduction_factor=2)
    logger = _ResultLogger("validation" if probes[0].train.validate_every else "epoch")
    with tempfile.TemporaryDirectory(prefix="headrace-", ignore_cleanup_errors=True) as scratch:
        tuner = tune.Tuner(
            tune.with_resources(lambda values: run_trial(values), {"CPU": 0, driver_node: 0.001}),
            param_space=domains,
            tune_config=tune.TuneConfig(
                metric="score",
                mode="max" if sign > 0 else "min",
                search_alg=searcher,
                scheduler=halving if config.early_stop else None,
                num_samples=1 if kind == "grid" else config.trials,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(name="search", storage_path=scratch, verbose=0, callbacks=[logger]),
        )
        os.environ.setdefault("RAY_AIR_NEW_OUTPUT", "0")  # the new output prints its banner whatever `verbose` says
        fitting = in_background(tuner.fit)
        for _ in until_done([fitting]):
            monitor.MonitorClient(stores.monitor).drain()  # logs the trials' notices
        return {"version": 1, "metric": metric, **_summary(fitting.result(), sign), "store": stores.counts()}
