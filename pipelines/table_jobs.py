"""Runs a table job, which is a snapshot, a count of tokens or a scan for bad rows, on a Ray Data actor pool."""

import pickle
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from headrace.batching.engine import Work
from headrace.errors import HeadraceError
from headrace.samples.threads import limit_library_threads
from pipelines.cluster import monitor
from pipelines.cluster.actor_pool import Retries, dataset_of, map_on_pool
from pipelines.cluster.placement import Placement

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


def run(work: Work, items: Sequence[int], placement: Placement, *, verbose: bool) -> Iterator[Any]:
    """Yields `work`'s result for each item, in any order."""
    placement = replace(placement, actors=min(placement.actors, len(items)))
    source = dataset_of(list(items), verbose=verbose)
    dataset = map_on_pool(source, _Actor, work, monitor.start(), placement=placement, in_flight=_IN_FLIGHT)
    for row in dataset.iter_rows():
        result = pickle.loads(row["result"])  # pickled by `_Actor`, in this job
        if isinstance(result, HeadraceError):
            raise result
        yield result
