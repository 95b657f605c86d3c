"""Runs one-off work over a whole table on a Ray Data actor pool: snapshots and scans."""

import logging
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cv2
import pyarrow as pa
import ray
import ray.data

from pipelines.core.errors import HeadraceError
from pipelines.settings import PipelineSettings
from pipelines.streaming import session
from pipelines.streaming.resources import share_cpus

log = logging.getLogger("headrace")

_NOTICES = 10


class _Actor:
    def __init__(self, work: Callable[[int], Any]) -> None:
        cv2.setNumThreads(0)
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        self._work = work

    def __call__(self, block: pa.Table) -> pa.Table:
        try:
            result = self._work(block["item"][0].as_py())
        except HeadraceError as error:
            result = error
        return pa.table({"result": pa.array([pickle.dumps(result)], pa.large_binary())})


def run_chores(
    settings: PipelineSettings, work: Callable[[int], Any], items: Sequence[int], what: str
) -> Iterator[Any]:
    """`work(item)` for each item, in any order. Says how far it is at every tenth."""
    if not items:
        return
    session.connect(settings.ray)
    cpus = ray.cluster_resources().get("CPU", 0)
    shares = share_cpus(cpus, settings.loader, ranks=0, cpus_per_rank="auto", ranks_are_ours=False)
    dataset = ray.data.from_items(list(items), override_num_blocks=len(items))
    session.quieten(dataset)
    dataset = dataset.map_batches(
        _Actor,
        fn_constructor_args=(work,),
        batch_size=None,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(size=min(shares.actors, len(items))),
        num_cpus=shares.cpus_per_actor,
    )
    for done, row in enumerate(dataset.iter_rows(), 1):
        result = pickle.loads(row["result"])  # pickled by `_Actor`, in this job
        if isinstance(result, HeadraceError):
            raise result
        if done * _NOTICES // len(items) > (done - 1) * _NOTICES // len(items):
            log.info(f"{what}: {done:,} of {len(items):,}")
        yield result
