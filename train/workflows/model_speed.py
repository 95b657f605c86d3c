"""Measures how fast a model trains when its data costs nothing."""

import time

import torch

from headrace.config.training_settings import RunSettings
from headrace.errors import HeadraceError
from headrace.loader.device import to_device
from headrace.pipeline.pipeline import Pipeline
from headrace.samples.base import Batch
from train.launch.local import settle_local_ranks
from train.launch.ranks import Ranks, settle_ranks
from train.objectives.base import Objective
from train.rank.learner import build_learner
from train.rank.memory import explaining_memory
from train.workflows.objective import build_objective


def steps_per_second(settings: RunSettings, objective: Objective, batch: Batch, *, seconds: float) -> float:
    """Times training on one batch that stays on the device, for `seconds`, after a warm-up of the same length."""
    device = torch.device("cuda" if torch.cuda.is_available() and settings.scale.gpus_per_worker else "cpu")
    torch.backends.cudnn.benchmark = "image_size" in objective.facts
    learner = build_learner(settings, objective, device, total_steps=10**9)
    tensors = to_device(batch, device, objective.facts.get("image_size"))
    for _ in ("warm-up", "timed"):
        began, first_step = time.perf_counter(), learner.step
        while time.perf_counter() < began + seconds:
            loss = learner.train_step(tensors)
        loss.item()  # waits for a GPU to catch up
    return (learner.step - first_step) / (time.perf_counter() - began)


def ranks_of(settings: RunSettings) -> Ranks:
    """The ranks that training would have. On Ray, the cluster must be connected."""
    if settings.engine == "local":
        return settle_local_ranks(settings.scale)
    from pipelines.cluster import nodes

    return settle_ranks(settings.scale, nodes.alive())


def samples_per_second(settings: RunSettings, pipe: Pipeline) -> float:
    """Times one rank, where it would train, and returns the rate of all ranks if each were as fast."""
    objective, ranks = build_objective(settings, pipe), ranks_of(settings)
    batch = pipe.batch(0, world_size=ranks.world_size)

    def measure() -> float | HeadraceError:
        torch.set_num_threads(ranks.threads)
        try:
            with explaining_memory(settings.loader.batch_size, settings.train.accumulate):
                return steps_per_second(settings, objective, batch, seconds=1.5)
        except HeadraceError as error:
            return error

    if settings.engine == "local":
        rate = measure()
    else:
        import ray

        task = ray.remote(num_cpus=0, num_gpus=ranks.gpus, label_selector=ranks.labels or None, max_retries=0)(measure)
        if not ray.wait([call := task.remote()], timeout=settings.scale.wait_seconds)[0]:
            raise HeadraceError(f"it has not finished in scale.wait_seconds={settings.scale.wait_seconds:g}.")
        rate = ray.get(call)
    if isinstance(rate, HeadraceError):
        raise rate
    return rate * len(batch["valid"]) * ranks.world_size
