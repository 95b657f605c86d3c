"""Fits a loader to Lightning's Trainer, which takes any iterable, but tells it nothing."""

from typing import Any

from headrace.errors import HeadraceError
from headrace.loader.host import Host, caller, data_parallel_world, sampled_last_step


def host(loader: Any) -> Host | None:
    """The host for a loader that the Trainer is setting up."""
    if not (call := caller("trainer.connectors.data_connector", "_process_dataloader")):
        return None
    if loader.pipe.refreshes:
        raise HeadraceError("Lightning fixes the length of an epoch, so it cannot follow data.refresh.")
    world = data_parallel_world(call["trainer"].strategy)
    if call["trainer"].predicting:  # in which Lightning repeats no sample, and the ranks need not meet
        return Host(world=world, keeps_in_step=False)
    return Host(world=world, last_step=sampled_last_step(loader))


def load_pending_state(loader: Any) -> None:
    """If Lightning's fit loop is beginning an epoch, and still holds its loaders' states, has it load them.

    Lightning 2.6 loads them only when it sets its loaders up. A model that reads `estimated_stepping_batches` makes it
    do so before the checkpoint has been read.
    """
    if not (call := caller("loops.fit_loop", "on_advance_start")):
        return
    planned_steps = len(loader)
    call["self"]._load_combined_loader_states()
    if len(loader) != planned_steps:
        raise HeadraceError(
            f"Lightning has planned epochs of {planned_steps} steps, for `estimated_stepping_batches`, but the "
            f"checkpoint's files give {len(loader)}. Make the loader from pipe.restored(state), where state is "
            'checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"][0].'
        )
