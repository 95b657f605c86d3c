"""Joins the ranks of a private cluster without opening a port to the network."""

import uuid
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import ray
from ray.train.backend import Backend
from ray.train.torch import TorchConfig
from torch import distributed


@dataclass
class LoopbackConfig(TorchConfig):
    """Ranks meet through a file. Torch's TCP store, which Ray would use, listens on every interface."""

    meeting_folder: str = ""

    @property
    def backend_cls(self) -> type[Backend]:
        return _LoopbackBackend


def _join(config: LoopbackConfig, url: str, rank: int, world_size: int) -> None:
    timeout = timedelta(seconds=config.timeout_s)
    distributed.init_process_group(config.backend, url, timeout, world_size, rank)


class _LoopbackBackend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: LoopbackConfig) -> None:
        count, url = len(worker_group), f"file://{backend_config.meeting_folder}/{uuid.uuid4().hex}"
        ray.get(
            [worker_group.execute_single_async(rank, _join, backend_config, url, rank, count) for rank in range(count)]
        )
