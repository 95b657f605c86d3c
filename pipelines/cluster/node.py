"""What is known of one node, as a plain value that needs no Ray."""

from typing import NamedTuple

ROLE = "headrace/role"  # a node's label; `train` marks a trainer's node that has no GPU


class Node(NamedTuple):
    """A node of the Ray cluster, or the local engine's machine. Its resources are totals, not what is free."""

    id: str = ""
    address: str = ""
    cpus: float = 0
    gpus: float = 0
    object_store_bytes: float = 0
    labelled_to_train: bool = False

    def __str__(self) -> str:
        return f"{self.address} ({self.id[:6]})"

    def trains(self, *, on_gpu: bool) -> bool:
        """Whether this is a trainer node: it is labelled as one, or it has a GPU and the run trains on GPUs."""
        return self.labelled_to_train or (on_gpu and self.gpus > 0)
