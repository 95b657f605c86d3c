"""Finds the mistakes in a run's settings that would otherwise show late, or not at all."""

import inspect
import logging

from headrace.config.extras import require
from headrace.config.shipped import defaults
from headrace.config.targets import arguments, resolve
from headrace.config.training_settings import RunSettings
from headrace.errors import HeadraceError
from headrace.pipeline import run_length
from headrace.pipeline.idle_settings import is_changed
from headrace.pipeline.pipeline import Pipeline
from pipelines.cluster.resources import check_this_machine

log = logging.getLogger("headrace")


def check_ranks(settings: RunSettings, pipe: Pipeline) -> None:
    """Raises if a private cluster would lack the CPUs for the ranks, or a batch does not divide among them."""
    ranks = 1 if settings.scale.workers == "auto" else settings.scale.workers
    if settings.engine == "ray":
        check_this_machine(settings, ranks=ranks, cpus_per_rank=settings.scale.cpus_per_worker)
    pipe.check_world_size(ranks)


def check_length(settings: RunSettings, pipe: Pipeline) -> None:
    """Raises if `train.max_tokens` cannot act, and warns if a language model's run stops far short of what it plans."""
    config, batcher = settings.train, pipe.split.batcher
    total, tokens = run_length.total_steps(pipe.timeline, config), run_length.step_tokens(batcher)
    if config.max_tokens and is_changed(settings, "train.epochs"):
        log.warning("train.epochs has no effect with train.max_tokens, which sets the run's length.")
    warmup = settings.schedule.get("warmup")
    warmup_steps = round(warmup * total) if isinstance(warmup, float) else 0
    if tokens and not config.max_tokens and config.max_steps and config.max_steps < warmup_steps:
        log.warning(
            f"train.max_steps={config.max_steps} pauses the run in its warm-up, since the schedule spans all "
            f"{total:,} steps of train.epochs. For a whole run of that length, set "
            f"train.max_tokens={config.max_steps * tokens} in its place."
        )


def check_training_settings(settings: RunSettings, *, validates: bool, uses_text_model: bool) -> None:
    """Raises for a setting that cannot work, and warns of one that has no effect."""
    for setting, target in {"optimizer": settings.optimizer, "schedule": settings.schedule}.items():
        code = resolve(target, setting)
        try:
            inspect.signature(code).bind_partial(**arguments(target))
        except TypeError as error:
            raise HeadraceError(f"{setting}: cannot build {target['_target_']}: {error}") from None
        step_method = getattr(code, "step", lambda: None)
        required = [name for name, p in inspect.signature(step_method).parameters.items() if p.default is p.empty]
        if needs := [name for name in required if name in ("closure", "metrics")]:
            raise HeadraceError(f"{setting}: {target['_target_']} needs {needs[0]} at each step. Choose another.")
    decays = "weight_decay" in inspect.signature(resolve(settings.optimizer, "optimizer")).parameters
    if not settings.train.decay_norms_and_biases and not decays:
        log.warning("train.decay_norms_and_biases has no effect with an optimizer that has no weight_decay.")
    for name in ("patience", "validate_every"):
        if getattr(settings.train, name) and not validates:
            raise HeadraceError(f"train.{name} needs validation rows. Set data.val_fraction, val_filter or val_path.")
    if settings.model.text != defaults()["model"]["text"] and not uses_text_model:
        log.warning(f"model.text has no effect with task={settings.task.name}.")
    if settings.train.monitor != "auto" and not validates:
        log.warning("train.monitor has no effect without validation rows.")
    if settings.logging.wandb:
        require("wandb", "logging.wandb=true")
    elif settings.logging.wandb_args:
        log.warning("logging.wandb_args has no effect with logging.wandb=false.")
