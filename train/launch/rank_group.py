"""Runs the training loop on the ranks of a Ray Train `TorchTrainer`."""

import logging
import os
import tempfile
import traceback
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import ray
import ray.train
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray.train.torch import TorchConfig, TorchTrainer, get_device

from headrace.errors import HeadraceError
from headrace.lake.storage import OBJECT_STORES
from headrace.urls import scheme
from pipelines.cluster import nodes, ray_internals, session
from pipelines.cluster.monitor import forward_logs
from pipelines.stream.feed import Feed
from train.events import Failed
from train.launch.backend import LoopbackConfig, WithoutFolders
from train.launch.heartbeat import Heartbeat, HeartbeatSender
from train.launch.outcomes import lost_a_peer
from train.launch.ranks import Ranks
from train.launch.watchdog import collective_timeout
from train.rank.job import Job
from train.rank.loop import run_rank


def _train_rank(config: dict[str, Any]) -> None:
    """Runs in each Ray Train worker. Events, logs and heartbeats reach the driver through the feed's monitor."""
    job, feed, ranks = ray.get(config["work"])
    rank = ray.train.get_context().get_world_rank()
    forward_logs(feed.monitor, logging.WARNING if rank else logging.INFO)

    def on_event(event: Any) -> None:
        ray.get(feed.monitor.post.remote(event))

    def send_heartbeat(heartbeat: Heartbeat) -> bool:
        return ray.get(feed.monitor.heartbeat.remote(heartbeat))

    with closing(HeartbeatSender(rank, send_heartbeat, ranks.world_size)) as heartbeats:
        try:
            batches = feed.batches(rank, job.first_step, meanwhile=heartbeats.check)
            run_rank(job, heartbeats.counting(batches), get_device(), on_event, threads=ranks.threads)
        except Exception as error:
            expected = isinstance(error, HeadraceError)
            if not lost_a_peer(error):  # the driver restarts the ranks after a loss, but not after `Failed`
                on_event(Failed(rank, str(error) if expected else traceback.format_exc(), expected))
            raise


@contextmanager
def trainer(job: Job, feed: Feed, ranks: Ranks) -> Iterator[TorchTrainer]:
    """Yields a `TorchTrainer` for one attempt at the job, and afterwards removes the files that Ray Train kept."""
    backend = "nccl" if ranks.gpus else "gloo"
    name = f".ray-{uuid.uuid4().hex}"
    os.environ.setdefault("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")  # a process whose notices nobody would read
    with tempfile.TemporaryDirectory(prefix="headrace-", ignore_cleanup_errors=True) as scratch:
        on_this_machine, timeout = nodes.all_on_loopback(), collective_timeout(job.settings, ranks.world_size)
        torch_config = (
            LoopbackConfig(backend=backend, meeting_folder=scratch, timeout=timeout)
            if on_this_machine
            else TorchConfig(backend=backend, timeout_s=int(timeout.total_seconds()))
        )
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
            built = TorchTrainer(
                _train_rank,
                train_loop_config={"work": ray.put((job, feed, ranks))},
                torch_config=torch_config,
                scaling_config=scaling,
                run_config=ray.train.RunConfig(name=name, failure_config=failures, **storage_options),
            )
            ray_internals.without_helper_actors(built, is_private=session.is_private(job.settings.ray))
            yield built
        finally:
            if uses_run_dir:
                job.run.storage.remove(f"{job.run.url}/{name}")
