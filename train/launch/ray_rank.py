"""One rank on Ray. The driver imports this module to name the function, so Torch is imported only inside it."""

import logging
import traceback
from contextlib import closing
from typing import Any

import ray
import ray.train

from headrace.errors import HeadraceError
from pipelines.cluster.monitor import forward_logs
from train.events import Failed
from train.launch.heartbeat import Heartbeat, HeartbeatSender
from train.launch.outcomes import lost_a_peer


def train_rank(config: dict[str, Any]) -> None:
    """Runs in each Ray Train worker. Events, logs and heartbeats reach the driver through the feed's monitor."""
    from ray.train.torch import get_device

    from train.rank.loop import run_rank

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
