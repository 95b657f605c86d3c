"""A Ray Train backend that connects the ranks of one machine without opening a port to the network.

Ray Train's controller imports this module, so Torch is imported only in the function that the ranks run.
"""

import uuid
from dataclasses import dataclass
from typing import Any

import ray
from ray.train.backend import Backend, BackendConfig

from train.torch_import import import_torch


@dataclass
class LoopbackConfig(BackendConfig):
    """Stands in for `TorchConfig`. Ranks meet through a file, since Torch's TCP store listens on every interface."""

    backend: str
    meeting_folder: str

    @property
    def backend_cls(self) -> type[Backend]:
        return _LoopbackBackend


def _join_process_group(backend: str, url: str, rank: int, world_size: int) -> None:
    import_torch()
    from torch import distributed

    distributed.init_process_group(backend, url, world_size=world_size, rank=rank)


class _LoopbackBackend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: LoopbackConfig) -> None:
        world_size = len(worker_group)
        url = f"file://{backend_config.meeting_folder}/{uuid.uuid4().hex}"
        joining = [
            worker_group.execute_single_async(rank, _join_process_group, backend_config.backend, url, rank, world_size)
            for rank in range(world_size)
        ]
        ray.get(joining)
