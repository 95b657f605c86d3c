"""Settles how many ranks train, and on what."""

from collections.abc import Mapping
from typing import NamedTuple

from pipelines.core.errors import HeadraceError
from train.settings import Scale


class Ranks(NamedTuple):
    world_size: int
    gpus: int  # for each rank
    threads: int


def settle_ranks(scale: Scale, *, cluster: Mapping[str, float], node_cpus: float) -> Ranks:
    """By default a rank for each GPU, or else one on the CPU."""
    present = int(cluster.get("GPU", 0))
    gpus = min(1, present) if scale.gpus_per_worker == "auto" else scale.gpus_per_worker
    count = (max(1, present) if gpus else 1) if scale.workers == "auto" else scale.workers
    if count * gpus > present:
        raise HeadraceError(
            f"scale.workers={count} with scale.gpus_per_worker={gpus} needs {count * gpus} GPU(s), but there are "
            f"{present}. Lower scale.workers, or train on the CPU with scale.gpus_per_worker=0."
        )
    threads = scale.threads
    if threads == "auto":  # never from the pool's size: weights depend on the thread count
        threads = 1 if gpus else max(1, int(min(node_cpus, round(cluster.get("CPU", 1)) / count)))
    return Ranks(count, gpus, threads)
