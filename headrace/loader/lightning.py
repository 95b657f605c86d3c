"""Mends a resume in which Lightning would never hand the loader its saved state."""

import inspect
from collections.abc import Sized
from typing import Any

from headrace.errors import HeadraceError


def load_pending_state(loader: Sized) -> None:
    """If Lightning's fit loop is the caller, and still holds its loaders' states, has it load them.

    Lightning 2.6 loads them only when it sets its loaders up. A model that reads `estimated_stepping_batches` makes it
    do so before the checkpoint has been read. It gives a loader no reference to itself, so the call stack must.
    """
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").endswith(
        ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")
    ):
        frame = frame.f_back
    fit_loop: Any = frame.f_locals.get("self") if frame else None
    if not hasattr(fit_loop, "_load_combined_loader_states"):
        return
    planned_steps = len(loader)
    fit_loop._load_combined_loader_states()
    if len(loader) != planned_steps:
        raise HeadraceError(
            f"Lightning has planned epochs of {planned_steps} steps, for `estimated_stepping_batches`, but the "
            f"checkpoint's files give {len(loader)}. Make the loader from pipe.restored(state), where state is "
            'checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"][0].'
        )
