"""Decides how many ranks train, and on what hardware."""

from collections.abc import Sequence
from typing import NamedTuple

from headrace.config.training_settings import Scale
from headrace.errors import HeadraceError
from pipelines.cluster.node import ROLE, Node


class Ranks(NamedTuple):
    """The number of ranks in a run, and what each one gets."""

    world_size: int
    gpus: int  # for each rank: 0 or 1
    threads: int  # Torch's CPU threads in each rank
    labels: dict[str, str]  # Ray's label selector for their nodes; empty if any node will do

    def can_use(self, node: Node) -> bool:
        return node.gpus >= self.gpus and (node.labelled_to_train or not self.labels)


def settle_ranks(scale: Scale, nodes: Sequence[Node], *, parts: int = 1, can_grow: bool = False) -> Ranks:
    """Resolves the `auto` values of `scale`: by default a rank for each GPU, or else one rank on the CPU.

    If any nodes are labelled for training, only those count. `parts` is the number of runs that share the nodes. Asking
    for more GPUs than there are is an error, unless the cluster `can_grow`.
    """
    labelled = [node for node in nodes if node.labelled_to_train]
    nodes = labelled or nodes
    available_gpus = int(sum(node.gpus for node in nodes)) // parts
    gpus = min(1, available_gpus) if scale.gpus_per_worker == "auto" else scale.gpus_per_worker
    default_count = max(1, available_gpus) if gpus else 1
    count = default_count if scale.workers == "auto" else scale.workers
    if count * gpus > available_gpus and not can_grow:
        raise HeadraceError(
            f"scale.workers={count} with scale.gpus_per_worker={gpus} needs {count * gpus} GPU(s), but there are "
            f"{available_gpus}. Lower scale.workers, or train on the CPU with scale.gpus_per_worker=0."
        )
    threads = scale.threads
    if threads == "auto":  # the trained weights depend on the thread count, so it must not follow the pool's size
        cpus = [node.cpus for node in nodes] or [1]
        threads = 1 if gpus else max(1, int(min(max(cpus), sum(cpus) / parts / count)))
    return Ranks(count, gpus, threads, {ROLE: "train"} if labelled else {})
