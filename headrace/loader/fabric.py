"""Fits a loader to Lightning's Fabric, whose `setup_dataloaders` puts a wrapper around it."""

from dataclasses import dataclass
from typing import Any

from headrace.errors import HeadraceError
from headrace.loader.host import Batches, Host, ScriptHost, caller, data_parallel_world, sampled_last_step

_PROPERTIES = ("dataset", "sampler", "batch_size", "drop_last")
_METHODS = ("set_epoch", "seek", "state_dict", "load_state_dict", "verdict", "close")


@dataclass(kw_only=True)
class FabricHost(ScriptHost):
    is_in_loop: bool = False

    def loop(self, loader: Any, batches: Batches) -> Batches:
        self.is_in_loop = True
        try:
            yield from super().loop(loader, batches)
        finally:
            self.is_in_loop = False

    def state(self, loader: Any) -> dict[str, Any]:
        """A script that saves its epoch with that epoch's last batch resumes in it, and must find it empty."""
        if _saves_shards():
            raise HeadraceError(
                "Fabric would not hand the loader its state from a sharded checkpoint, so a resume would start again. "
                "Save loader.state_dict() in place of the loader, and after fabric.load call loader.load_state_dict."
            )
        return {"ends_loop": self.is_in_loop and loader.pipe.split.training and not loader._step_in_epoch}


def host(loader: Any) -> Host | None:
    """The host for a loader that Fabric is setting up."""
    if not (call := caller("fabric.fabric", "setup_dataloaders")):
        return None
    return FabricHost(world=data_parallel_world(call["self"].strategy), last_step=sampled_last_step(loader))


def show_members(loader: Any) -> None:
    """Fabric's wrapper copies what is in a DataLoader's `__dict__`, and so would lack properties and methods."""
    vars(loader).update({name: getattr(loader, name) for name in _PROPERTIES + _METHODS})


def is_counting_loops() -> bool:
    """Whether the wrapper is the caller. It sets the epoch to its number of loops, which after a resume starts at 0."""
    return caller("fabric.wrappers", "__iter__") is not None


def _saves_shards() -> bool:
    if call := caller("fabric.strategies.model_parallel", "save_checkpoint"):
        return call["self"]._save_distributed_checkpoint
    if call := caller("fabric.strategies.fsdp", "save_checkpoint"):
        return call["self"]._state_dict_type == "sharded"
    return False
