"""The framework that runs a loader, and how the loader learns of it."""

import sys
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from types import FrameType
from typing import Any, ClassVar

import torch

from headrace.loader.device import Tensors
from headrace.local.launcher import World
from headrace.order.evened import LastStep

Batches = Generator[Tensors, None, None]


@dataclass(kw_only=True)
class Host:
    """What a framework would have done to a DataLoader, for the loader to do itself. This one is a plain loop."""

    world: World | None = None  # of the data-parallel group, in place of the launcher's
    device: torch.device | None = None  # for a loader that was given none
    last_step: LastStep | None = None  # how the ranks share a short step, if not as they share the others
    keeps_in_step: bool = True  # whether a rank that has no real row must still get a batch
    begins_epochs: ClassVar[bool] = False  # whether a loop that is left early ends its epoch

    def loop(self, loader: Any, batches: Batches) -> Batches:
        """Yields the batches of one loop over the loader."""
        yield from batches

    def state(self, loader: Any) -> dict[str, Any]:
        """The entries to change in the loader's state."""
        return {}

    def length(self, loader: Any) -> int:
        """What `len(loader)` gives."""
        return loader.pipe.steps_in(loader.epoch)


@dataclass(kw_only=True)
class ScriptHost(Host):
    """A framework whose user writes the loop. As with a DataLoader, a loop that is left early ends its epoch.

    A first look, with `next(iter(loader))`, does not. The run would be an epoch ahead of the script's count.
    """

    begins_epochs = True
    looked_from: int | None = None  # the step of the batch that has been given back
    nodes: int | None = None  # `autograd_nodes` when the latest batch was handed over

    def loop(self, loader: Any, batches: Batches) -> Batches:
        first = loader._restored_step
        took_one = loader.step == first + 1 and loader._step_in_epoch and not loader._is_just_loaded
        if took_one and self.looked_from != first and (not first or self.nodes == autograd_nodes()):
            loader._step = self.looked_from = first
        with closing(batches):
            for batch in batches:
                self.nodes = autograd_nodes()
                yield batch


def autograd_nodes() -> int:
    """A count that grows whenever this thread computes something to train on."""
    return torch.autograd._get_sequence_nr()


def caller(module: str, function: str) -> dict[str, Any] | None:
    """The variables of the innermost running call of a function, in a module whose name ends so, if there is one.

    No framework gives a loader a reference to itself, so the call stack must.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_code.co_name == function and frame.f_globals.get("__name__", "").endswith(module):
            return frame.f_locals
        frame = frame.f_back
    return None


def sampled_last_step(loader: Any) -> LastStep:
    """Training repeats samples as a DistributedSampler would. Validation does not, so that its metrics are exact."""
    return "equal" if loader.pipe.split.training else "spread"


def data_parallel_world(strategy: Any) -> World:
    """That for which a strategy of Lightning or Fabric would make a DistributedSampler."""
    options = getattr(strategy, "distributed_sampler_kwargs", None)
    return World(options["rank"], options["num_replicas"]) if options else World()
