"""Runs the training loop on the ranks of a Ray Train `TorchTrainer`, and relays what they report."""

import logging
import tempfile
import traceback
import uuid
from collections.abc import Callable
from typing import Any

import ray
import ray.train
import torch
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray.train.torch import TorchConfig, TorchTrainer, get_device

from pipelines.core.errors import HeadraceError
from pipelines.core.ledger import Ledger
from pipelines.pipeline import Pipeline
from pipelines.streaming import session
from pipelines.streaming.background import in_background, until_done
from pipelines.streaming.feed import WHOLE_CLUSTER, Allotment, Feed, connect
from pipelines.streaming.monitor import events, forward_logs
from train.backend import LoopbackConfig
from train.events import Failed, Started
from train.loop import Job, out_of_memory, run_rank
from train.ranks import Ranks, settle_ranks


class RankError(Exception):
    """A rank failed in a way that is no setting's fault. The message holds its traceback."""


def _train_rank(config: dict[str, Any]) -> None:
    job, feed, ranks = ray.get(config["work"])
    rank = ray.train.get_context().get_world_rank()
    forward_logs(feed.monitor, logging.WARNING if rank else logging.INFO)

    try:
        torch.set_num_threads(ranks.threads)
        torch.backends.cudnn.benchmark = "image_size" in job.objective.facts  # every batch has one shape
        run_rank(job, feed.batches(rank), get_device(), lambda event: ray.get(feed.monitor.post.remote(event)))
    except Exception as error:
        expected = isinstance(error, HeadraceError)
        ray.get(feed.monitor.post.remote(Failed(rank, str(error) if expected else traceback.format_exc(), expected)))
        raise


def _trainer(job: Job, feed: Feed, ranks: Ranks, scratch: str) -> TorchTrainer:
    backend = "nccl" if ranks.gpus else "gloo"
    if session.is_private():
        torch_config = LoopbackConfig(backend=backend, meeting_folder=scratch)
        where = {"storage_path": scratch}
    else:  # Ray Train keeps a few files of its own where every node can reach them
        fs, path = job.run.storage.filesystem(f"{job.run.url}/.ray")
        torch_config = TorchConfig(backend=backend)
        where = {"storage_path": path, "storage_filesystem": PyFileSystem(FSSpecHandler(fs))}
    resources = {"CPU": feed.shares.cpus_per_rank, "GPU": ranks.gpus}
    return TorchTrainer(
        _train_rank,
        train_loop_config={"work": ray.put((job, feed, ranks))},
        torch_config=torch_config,
        scaling_config=ray.train.ScalingConfig(
            num_workers=ranks.world_size, use_gpu=bool(ranks.gpus), resources_per_worker=resources
        ),
        run_config=ray.train.RunConfig(
            name=uuid.uuid4().hex, failure_config=ray.train.FailureConfig(controller_failure_limit=2), **where
        ),
    )


def launch(job: Job, pipe: Pipeline, watch: Callable[[Any], None], allotment: Allotment = WHOLE_CLUSTER) -> None:
    """Returns when the course is done. Raises the first failure of any rank."""
    settings = job.settings
    connect(pipe)
    node_cpus = max(node["Resources"].get("CPU", 0) for node in ray.nodes())
    ranks = settle_ranks(settings.scale, cluster=allotment.resources(), node_cpus=node_cpus)
    feed = Feed.open(
        pipe,
        job.course,
        world_size=ranks.world_size,
        cpus_per_rank=settings.scale.cpus_per_worker,
        ledger=Ledger(settings.data.max_bad_rows, job.run.bad_rows()),
        report=job.run.save_bad_rows,
        allotment=allotment,
    )
    watch(Started(pipe, job.course, ranks.world_size, bool(ranks.gpus)))
    with tempfile.TemporaryDirectory(prefix="headrace-", ignore_cleanup_errors=True) as scratch:
        fitting = in_background(_trainer(job, feed, ranks, scratch).fit)
        for _ in until_done([fitting]):
            for event in events(feed.monitor):
                if not isinstance(event, Failed):
                    watch(event)
                elif event.expected:
                    raise HeadraceError(event.message)
                else:
                    raise RankError(f"Rank {event.rank} failed:\n{event.message}")
        if error := fitting.exception():
            killed_for_memory = "low on memory" in str(error) or "OutOfMemoryError" in str(error)
            raise (
                HeadraceError(out_of_memory(settings))
                if killed_for_memory
                else RankError(f"Ray Train stopped: {error}")
            )
