"""A job's ranks on Ray: the `TorchTrainer` that starts them, and the function that each one runs."""

import logging
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import ray
import ray.train
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray.train.torch import TorchConfig, TorchTrainer, get_device

from headrace.lake.storage import OBJECT_STORES
from headrace.urls import scheme
from pipelines.cluster import nodes
from pipelines.cluster.monitor import forward_logs
from pipelines.stream.feed import RayFeed
from train.launch import process_group
from train.launch.backend import LoopbackConfig, WithoutFolders
from train.launch.heartbeat import HeartbeatSender
from train.launch.outcomes import reporting_failure
from train.launch.ranks import Ranks
from train.launch.watchdog import collective_timeout
from train.rank.job import Job
from train.rank.loop import run_rank


def train_rank(config: dict[str, Any]) -> None:
    """Runs in each Ray Train worker. Events, logs and heartbeats reach the driver through the feed's monitor."""
    job, feed, ranks = ray.get(config["work"])
    rank, board = ray.train.get_context().get_world_rank(), feed.monitor
    forward_logs(board.actor, logging.WARNING if rank else logging.INFO)
    heartbeats = HeartbeatSender(rank, board.heartbeat, ranks.world_size)
    with process_group.destroyed_afterwards(), closing(heartbeats), reporting_failure(rank, board.post):
        batches = feed.batches(rank, job.first_step, meanwhile=heartbeats.check)
        run_rank(job, heartbeats.counting(batches), get_device(), board.post, threads=ranks.threads)


@contextmanager
def trainer(job: Job, feed: RayFeed, ranks: Ranks) -> Iterator[TorchTrainer]:
    """Yields a trainer for one attempt at the job, and afterwards removes the files that Ray Train kept."""
    backend = "nccl" if ranks.gpus else "gloo"
    name = f".ray-{uuid.uuid4().hex}"
    os.environ.setdefault("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")  # a process whose notices nobody would read
    with tempfile.TemporaryDirectory(prefix="headrace-", ignore_cleanup_errors=True) as scratch:
        on_this_machine, timeout = nodes.all_on_loopback(), collective_timeout(job.settings, ranks.world_size)
        if on_this_machine:
            torch_config: Any = LoopbackConfig(backend=backend, meeting_folder=scratch, timeout=timeout)
        else:
            torch_config = TorchConfig(backend=backend, timeout_s=int(timeout.total_seconds()))
        storage_options: dict[str, Any] = {"storage_path": scratch}
        # Ray Train keeps a few files of its own where every rank can reach them.
        if uses_run_dir := not on_this_machine or scheme(job.run.url) != "file":
            fs, path = job.run.storage.filesystem(job.run.url)
            handler = WithoutFolders(fs) if scheme(job.run.url) in OBJECT_STORES else FSSpecHandler(fs)
            storage_options = {"storage_path": path, "storage_filesystem": PyFileSystem(handler)}
        scaling = ray.train.ScalingConfig(
            num_workers=ranks.world_size,
            use_gpu=bool(ranks.gpus),
            resources_per_worker={"CPU": feed.placement.cpus_per_rank, "GPU": ranks.gpus},
            label_selector=ranks.labels or None,
        )
        failures = ray.train.FailureConfig(controller_failure_limit=0)
        try:
            yield TorchTrainer(
                train_rank,
                train_loop_config={"work": ray.put((job, feed, ranks))},
                torch_config=torch_config,
                scaling_config=scaling,
                run_config=ray.train.RunConfig(name=name, failure_config=failures, **storage_options),
            )
        finally:
            if uses_run_dir:
                job.run.storage.remove(f"{job.run.url}/{name}")
