"""Supervises a job on Ray: starts its feed and ranks, relays their events, and restarts the ranks if one is lost."""

import logging
from dataclasses import dataclass, replace
from functools import partial

from headrace.batching.bad_rows import BadRowLog
from headrace.engine import ray_engine
from headrace.errors import HeadraceError, last_line
from headrace.order.tickets import StepRange
from headrace.pipeline.pipeline import Pipeline
from pipelines.cluster import nodes, session
from pipelines.cluster.placement import Demand
from pipelines.cluster.resources import LEAST_CPUS
from pipelines.ray_engine import RayEngine
from pipelines.store.stores import Stores
from pipelines.stream.feed import RayFeed
from train.events import OnEvent, PoolTimed, Started
from train.launch import hosts, termination
from train.launch.ranks import Ranks, settle_ranks
from train.launch.termination import Termination
from train.launch.watch import watch
from train.rank.job import Job
from train.rank.memory import out_of_memory
from train.state.checkpoints import Checkpoints
from train.state.resume import steps_left

log = logging.getLogger("headrace")


@dataclass(frozen=True, kw_only=True)
class ClusterShare:
    """A run's share of the cluster, when `parts` runs go side by side and read from the same row `stores`."""

    parts: int = 1
    stores: Stores | None = None


WHOLE_CLUSTER = ClusterShare()


def launch(job: Job, pipe: Pipeline, on_event: OnEvent, share: ClusterShare = WHOLE_CLUSTER) -> None:
    """Runs the job's step range to its end, from the driver. Raises the first error of any rank.

    When a rank is lost, all ranks restart from the last checkpoint, up to `scale.max_restarts` times without a new one.
    """
    engine: RayEngine = ray_engine(pipe.settings, pipe.storage)
    with termination.deferred(partial(engine.connect, pipe.splits)) as sigterm:
        ranks, feed = _open_feed(job, engine, pipe, share, sigterm)
        on_event(Started(pipe, job.step_range, ranks.world_size, bool(ranks.gpus)))
        times_lost = 0
        while cause := _attempt(job, feed, ranks, on_event, sigterm):
            if not (step_range := _steps_left(job)):
                return
            made_progress = step_range.start_step > job.step_range.start_step
            times_lost = 1 if made_progress else times_lost + 1
            if times_lost > (limit := job.settings.scale.max_restarts):
                raise HeadraceError(
                    f"Lost a rank {times_lost} time(s) since step {step_range.start_step}, "
                    f"and scale.max_restarts={limit}. The last cause: {cause}"
                )
            log.warning(f"Lost a rank; restarting from step {step_range.start_step}. {cause}")
            job = replace(job, step_range=step_range)
            if step_range.validates_first:
                feed = feed.from_validation_after(step_range.start_step)
        on_event(PoolTimed(feed.stage_times()))


def _steps_left(job: Job) -> StepRange | None:
    if job.other_work:
        return job.other_work.steps_left(job)
    if not job.step_range.stop_step:  # a job that only evaluates has no checkpoint, and starts over
        return job.step_range
    return steps_left(job.step_range, job.settings.train, Checkpoints(job.run.storage, job.run.url).latest())


def _open_feed(
    job: Job, engine: RayEngine, pipe: Pipeline, share: ClusterShare, sigterm: Termination
) -> tuple[Ranks, RayFeed]:
    """Decides the ranks, and opens the feed that serves them through every restart."""
    settings, can_grow = job.settings, nodes.can_grow(job.settings.ray)
    ranks = settle_ranks(settings.scale, nodes.alive(), parts=share.parts, can_grow=can_grow)
    pipe.check_world_size(ranks.world_size)
    if can_grow and settings.scale.gpus_per_worker == "auto" and not ranks.gpus:
        log.warning("No GPU is up, so training is on the CPU. scale.gpus_per_worker=1 asks the autoscaler for GPUs.")
    demand = Demand(
        loader=settings.loader,
        ranks=ranks.world_size,
        cpus_per_rank=settings.scale.cpus_per_worker,
        on_gpu=bool(ranks.gpus),
        can_grow=can_grow,
        parts=share.parts,
    )
    if can_grow:  # first, since the pool is placed around the ranks' nodes
        cpus = LEAST_CPUS if settings.scale.cpus_per_worker == "auto" else settings.scale.cpus_per_worker
        hosts.wait_for_room(ranks, cpus=cpus, seconds=settings.scale.wait_seconds, meanwhile=sigterm.check)
    bad_row_log = BadRowLog(settings.data.max_bad_rows, job.run.bad_rows(), job.run.save_bad_rows)
    feed = engine.open_feed(
        pipe.splits,
        job.step_range,
        world_size=ranks.world_size,
        bad_row_log=bad_row_log,
        demand=demand,
        stores=share.stores,
    )
    return ranks, feed


def _attempt(job: Job, feed: RayFeed, ranks: Ranks, on_event: OnEvent, sigterm: Termination) -> str | None:
    """Runs the ranks once. Returns None if they finished, or the cause if one of them was lost."""
    settings = job.settings
    feed.warm_up(job.first_step)
    from train.launch import rank_group  # here, so that the pool starts while Ray Train is imported

    hosts.wait_for_room(
        ranks, cpus=feed.placement.cpus_per_rank, seconds=settings.scale.wait_seconds, meanwhile=sigterm.check
    )
    usable = [node for node in nodes.alive() if ranks.can_use(node)]
    if not session.is_private(settings.ray):
        hosts.check(job, usable)
    if ranks.gpus:
        hosts.check_gpus(usable)
    with rank_group.trainer(job, feed, ranks) as trainer:
        error = watch(trainer.fit, feed.monitor, on_event, sigterm, settings=settings, world_size=ranks.world_size)
    if not error:
        return None
    if "low on memory" in str(error) or "OutOfMemoryError" in str(error):
        raise HeadraceError(out_of_memory(settings.loader.batch_size, settings.train.accumulate))
    return _describe_loss(error)


def _describe_loss(error: BaseException) -> str:
    """Says in one line why a rank was lost. Ray Train nests the first failure in others, each with its traceback."""
    failures = list(getattr(error, "worker_failures", {}).items())
    dead_ranks = [rank for rank, failure in failures if "health check" in str(failure)]
    if dead_ranks:
        return f"Rank {dead_ranks[0]} or its node died."
    first_failure = failures[0][1] if failures else error
    return last_line(first_failure)[:300]
