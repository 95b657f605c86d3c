"""Writes rank 0's checkpoints, and can do so while a GPU trains on."""

import copy
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch

from headrace import forks
from headrace.background import awaited_at_exit
from headrace.batching.values import each_leaf
from headrace.local import machine

_MOST_MEMORY_SHARE = 1 / 16  # for a state to be copied. Torch rounds pinned memory up to powers of two, and keeps it


class CheckpointWriter:
    """Calls `write` on one state at a time, in order. A write that fails raises from the next call of any method."""

    def __init__(self, write: Callable[[dict[str, Any]], None], device: torch.device) -> None:
        self._write, self._device = write, device
        self._writing: Future[None] | None = None

    def write(self, state: dict[str, Any]) -> None:
        """Has written the state when it returns."""
        self.wait()
        if self._device.type == "cpu":
            self._write(state)
        else:
            self.start(state)
            self.wait()

    def start(self, state: dict[str, Any]) -> None:
        """Writes the state as it is now. Training may change its tensors as soon as this returns.

        They are copied to pinned memory in the device's own time, and a thread writes the copy. A state that is too
        large for that is written before this returns.
        """
        self.wait()
        leaves: list[Any] = []
        each_leaf(leaves.append, state)
        tensors = {id(leaf): leaf for leaf in leaves if torch.is_tensor(leaf)}
        size = sum(own.numel() * own.element_size() for own in tensors.values())
        if size > _MOST_MEMORY_SHARE * machine.memory_bytes():
            self._write(state)
            return
        copies = {key: own.detach().to("cpu", non_blocking=True, copy=True) for key, own in tensors.items()}
        copied = torch.get_device_module(self._device).Event()
        copied.record()
        self._writing = awaited_at_exit(self._write_when, copied, copy.deepcopy(state, copies))

    def _write_when(self, copied: Any, state: dict[str, Any]) -> None:
        with forks.working():
            copied.synchronize()
            self._write(state)

    def check(self) -> None:
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()
