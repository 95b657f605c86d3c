"""Runs a table job, which is a snapshot or a scan for bad rows, on a Ray Data actor pool."""

import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import ray
import ray.data

from headrace.batching.bad_rows import BadRowLog
from headrace.batching.threads import limit_library_threads
from headrace.config.pipeline_settings import PipelineSettings
from headrace.engine import Work
from headrace.errors import HeadraceError
from headrace.lake.index import Index
from headrace.lake.storage import Storage
from headrace.urls import redact_url
from pipelines.cluster import monitor, nodes, preflight, session
from pipelines.cluster.placement import Demand, plan_placement, unreserved_if_busy
from pipelines.cluster.retries import Retries

_IN_FLIGHT = 2  # items for each actor


class _Actor:
    """Runs the work on one item for each call. Its result, or its `HeadraceError`, goes back pickled in one row."""

    def __init__(self, work: Work, job_monitor: Any) -> None:
        limit_library_threads(1)
        self._work, self._retries = work, Retries(job_monitor, in_flight=_IN_FLIGHT)

    def __call__(self, block: pa.Table) -> pa.Table:
        item = block["item"][0].as_py()
        try:
            with self._retries.attempt(item, f"Part {item} of the table") as isolate_crashes:
                result = self._work(item, isolate_crashes)
        except HeadraceError as error:
            result = error
        return pa.table({"result": pa.array([pickle.dumps(result)], pa.large_binary())})


def run_table_job(
    settings: PipelineSettings, work: Work, items: Sequence[int], *, indexes: Sequence[Index], writes: bool = False
) -> Iterator[Any]:
    """Yields `work`'s result for each item, in any order.

    The work reads the tables of `indexes`. With `writes`, it also writes to `snapshot.dir`.
    """
    session.connect(settings)
    demand = Demand(loader=settings.loader, ranks=0, can_grow=nodes.can_grow(settings.ray))
    cluster_nodes = nodes.at_least_one(settings.ray, demand.loader.timeout_seconds)
    placement = unreserved_if_busy(plan_placement(demand, cluster_nodes), demand)
    if not session.is_private(settings.ray):
        requirements = preflight.pool_requirements(settings, Storage(settings.storage, settings.cache), indexes)
        folder = settings.snapshot.dir
        written_folders = {redact_url(f"snapshot.dir={folder}"): folder} if writes else None
        preflight.check(placement.nodes, requirements, written_folders)
    dataset = ray.data.from_items(list(items), override_num_blocks=len(items))
    session.silence_progress(dataset, verbose=settings.ray.verbose)
    size = min(placement.actors, len(items))
    dataset = dataset.map_batches(
        _Actor,
        fn_constructor_args=(work, monitor.start(BadRowLog(0))),
        batch_size=None,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(size=size, max_tasks_in_flight_per_actor=_IN_FLIGHT),
        num_cpus=placement.cpus_per_actor,
        label_selector=nodes.among(placement.nodes),
    )
    for row in dataset.iter_rows():
        result = pickle.loads(row["result"])  # pickled by `_Actor`, in this job
        if isinstance(result, HeadraceError):
            raise result
        yield result
