"""What Ray Train is given: a backend for the ranks of one machine that opens no port, and an object store's files.

Ray Train's controller imports this module, and starts seconds sooner without Torch, which only the ranks import.
"""

import uuid
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import ray
from pyarrow.fs import FSSpecHandler
from ray.train.backend import Backend, BackendConfig

_SHUTDOWN_SECONDS = 10


@dataclass
class LoopbackConfig(BackendConfig):
    """Stands in for `TorchConfig`. Ranks meet through a file, since Torch's TCP store listens on every interface."""

    backend: str
    meeting_folder: str
    timeout: timedelta | None = None

    @property
    def backend_cls(self) -> type[Backend]:
        return _LoopbackBackend


def _join_process_group(config: LoopbackConfig, url: str, rank: int, world_size: int) -> None:
    from torch import distributed

    distributed.init_process_group(config.backend, url, config.timeout, world_size=world_size, rank=rank)


def _abandon_process_group() -> None:
    from train.launch import process_group

    process_group.abandon()


class _LoopbackBackend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: LoopbackConfig) -> None:
        world_size = len(worker_group)
        url = f"file://{backend_config.meeting_folder}/{uuid.uuid4().hex}"
        joining = [
            worker_group.execute_single_async(rank, _join_process_group, backend_config, url, rank, world_size)
            for rank in range(world_size)
        ]
        ray.get(joining)

    def on_shutdown(self, worker_group: Any, backend_config: LoopbackConfig) -> None:
        """A rank destroys its own group as its job ends. This is for those that still wait for one that has failed."""
        leaving = worker_group.execute_async(_abandon_process_group)
        ray.wait(leaving, num_returns=len(leaving), timeout=_SHUTDOWN_SECONDS)


class WithoutFolders(FSSpecHandler):
    """An object store for Ray Train. Asked for a folder, fsspec would create the bucket, which few policies allow."""

    def create_dir(self, path: str, recursive: bool) -> None:
        pass
