"""Fits a loader to Lightning's Trainer, which takes any iterable, but tells it nothing."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

from headrace.errors import HeadraceError
from headrace.loader.host import Batches, Host, caller, data_parallel_world, refuse_unlike_epochs, sampled_last_step


@dataclass(kw_only=True)
class FitHost(Host):
    """For a training loader in `fit`. Once it has a place, its epochs follow one another whatever Lightning counts.

    That count is no guide: a resume can add one to it, and the shorter of two combined loaders runs ahead of it.
    """

    progress: Any  # the fit loop's count of batches
    has_begun: bool = False
    is_counted: bool = False  # whether Lightning's count has placed the loader for this epoch
    taken: tuple[int, int] | None = None  # how many batches were trained when the last was taken, and its step

    def loop(self, loader: Any, batches: Batches) -> Batches:
        loader._step = self._trained_step(loader)
        if call := caller("loops.fetchers", "__next__"):
            fetched, length = call["self"].fetched, call["self"].length
            if length is not None and fetched >= length:  # under `max_steps`, a resume goes on in a finished epoch
                return
            if not fetched and loader._step_in_epoch and not self.is_counted:
                loader.set_epoch(loader.epoch + 1)
        with closing(batches):
            for batch in batches:
                if not self.taken or self.taken[0] != self.progress.total.processed:
                    self.taken = self.progress.total.processed, loader.step - 1
                yield batch

    def state(self, loader: Any) -> dict[str, Any]:
        """A checkpoint from within a step, as after an exception, has Lightning take that step again."""
        return {"step": self._trained_step(loader)}

    def _trained_step(self, loader: Any) -> int:
        return self.taken[1] if self.taken and self.taken[0] == self.progress.total.processed else loader.step


def host(loader: Any) -> Host | None:
    """The host for a loader that the Trainer is setting up."""
    if not (call := caller("trainer.connectors.data_connector", "_process_dataloader")):
        return None
    if loader.pipe.refreshes:
        raise HeadraceError("Lightning fixes the length of an epoch, so it cannot follow data.refresh.")
    trainer = call["trainer"]
    world, last_step = data_parallel_world(trainer.strategy), sampled_last_step(loader)
    if trainer.predicting:  # in which Lightning repeats no sample, and the ranks need not meet
        return Host(world=world, keeps_in_step=False)
    if (fitting := caller("loops.fit_loop", "setup_data")) and loader.pipe.split.training:
        _load_states(trainer.fit_loop, fitting["combined_loader"])
        refuse_unlike_epochs(loader.pipe, loader.epoch, "Lightning")
        return FitHost(world=world, last_step=last_step, progress=trainer.fit_loop.epoch_loop.batch_progress)
    return Host(world=world, last_step=last_step)


def keeps_its_place(loader: Any) -> bool:
    """Whether the fit loop is the caller of `set_epoch`, and the loader knows better where the epoch begins."""
    call, own = caller("loops.fit_loop", "on_advance_start"), loader._host
    if not (call and isinstance(own, FitHost) and caller("utilities.data", "_set_sampler_epoch")):
        return False
    fit_loop, planned_steps = call["self"], len(loader)
    _load_states(fit_loop, fit_loop._combined_loader)
    if len(loader) != planned_steps:
        raise HeadraceError(
            f"Lightning has planned epochs of {planned_steps} steps, for `estimated_stepping_batches`, but the "
            f"checkpoint's files give {len(loader)}. Make the loader from pipe.restored(state), where state is "
            'checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"][0].'
        )
    if not own.has_begun:
        own.taken = None
    own.is_counted = not (own.has_begun or (fit_loop.trainer.ckpt_path and loader._is_just_loaded))
    own.has_begun = True
    return not own.is_counted


def _load_states(fit_loop: Any, loaders: Any) -> None:
    """Gives the loaders the states that the fit loop still holds, which pin their files.

    Lightning 2.6 leaves them out after an epoch's end, and if the model has read `estimated_stepping_batches`. Between
    epochs, loaders that it makes anew may rightly be others.
    """
    if fit_loop.restarting or not fit_loop.trainer.reload_dataloaders_every_n_epochs:
        loaders._load_state_dicts(fit_loop._combined_loader_states_to_load)
        fit_loop._combined_loader_states_to_load = []
