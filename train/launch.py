"""Runs the training loop on the ranks of a Ray Train `TorchTrainer`, and relays what they report."""

import tempfile
import traceback
import uuid
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass
from typing import Any

import ray
import ray.train
import torch
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import TorchConfig, TorchTrainer, get_device

from pipelines.core.errors import HeadraceError
from pipelines.streaming import session
from pipelines.streaming.background import in_background
from pipelines.streaming.feed import Feed
from pipelines.streaming.monitor import events, forward_logs
from train.backend import LoopbackConfig
from train.checkpoints import Checkpoints
from train.events import Failed
from train.loop import Learner, fit
from train.ranks import Ranks
from train.run_dir import RunDir
from train.settings import RunSettings
from train.tasks.base import Objective

_POLL_SECONDS = 0.2


class RankError(Exception):
    """A rank failed in a way that is no setting's fault. The message holds its traceback."""


@dataclass(frozen=True, kw_only=True)
class Job:
    settings: RunSettings
    objective: Objective
    feed: Feed
    ranks: Ranks
    run: RunDir


def _train_rank(config: dict[str, Any]) -> None:
    job: Job = ray.get(config["job"])
    rank, monitor = ray.train.get_context().get_world_rank(), job.feed.monitor
    forward_logs(monitor)

    def share(make: Callable[[], Any]) -> Any:
        return make() if job.ranks.world_size == 1 else broadcast_from_rank_zero(make() if rank == 0 else None)

    try:
        torch.set_num_threads(job.ranks.threads)
        checkpoints = Checkpoints(job.run.storage, job.run.url)
        learner = Learner(job.settings, job.objective, get_device())
        if state := checkpoints.latest():
            learner.restore(state)
        batches = job.feed.batches(rank, share)
        fit(learner, batches, job.feed.course, job.settings, save=checkpoints.save, tell=monitor.post.remote)
    except Exception as error:
        expected = isinstance(error, HeadraceError)
        ray.get(monitor.post.remote(Failed(rank, str(error) if expected else traceback.format_exc(), expected)))
        raise


def _trainer(job: Job, scratch: str) -> TorchTrainer:
    backend = "nccl" if job.ranks.gpus else "gloo"
    if session.is_private():
        torch_config = LoopbackConfig(backend=backend, meeting_folder=scratch)
        where = {"storage_path": scratch}
    else:  # Ray Train keeps a few files of its own where every node can reach them
        fs, path = job.run.storage.filesystem(f"{job.run.url}/.ray")
        torch_config = TorchConfig(backend=backend)
        where = {"storage_path": path, "storage_filesystem": PyFileSystem(FSSpecHandler(fs))}
    resources = {"CPU": job.feed.shares.cpus_per_rank, "GPU": job.ranks.gpus}
    return TorchTrainer(
        _train_rank,
        train_loop_config={"job": ray.put(job)},
        torch_config=torch_config,
        scaling_config=ray.train.ScalingConfig(
            num_workers=job.ranks.world_size, use_gpu=bool(job.ranks.gpus), resources_per_worker=resources
        ),
        run_config=ray.train.RunConfig(
            name=uuid.uuid4().hex, failure_config=ray.train.FailureConfig(controller_failure_limit=2), **where
        ),
    )


def launch(job: Job, watch: Callable[[Any], None]) -> None:
    """Returns when the course is done. Raises the first failure of any rank."""
    with tempfile.TemporaryDirectory(prefix="headrace-", ignore_cleanup_errors=True) as scratch:
        fitting = in_background(_trainer(job, scratch).fit)
        done = False
        while not done:
            done = bool(wait([fitting], _POLL_SECONDS).done)
            for event in events(job.feed.monitor):
                if not isinstance(event, Failed):
                    watch(event)
                elif event.expected:
                    raise HeadraceError(event.message)
                else:
                    raise RankError(f"Rank {event.rank} failed:\n{event.message}")
        if error := fitting.exception():
            raise RankError(f"Ray Train stopped: {error}")
