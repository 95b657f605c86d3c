"""Fits a loader to Lightning's Trainer, which takes any iterable, but tells it nothing."""

import pickle
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from headrace.errors import HeadraceError
from headrace.loader.host import Batches, Host, caller, data_parallel_world, sampled_last_step
from headrace.loader.lightning_epochs import batches_done, limited, measure_epoch
from headrace.loader.updates import Updates, has_unlike_epochs

_LOADED_EARLY = "_headrace_loaded_early"  # marks a `CombinedLoader` that has had the checkpoint's states


@dataclass(kw_only=True)
class FitHost(Host):
    """For a training loader in `fit`. Once it has a place, its epochs follow one another whatever Lightning counts.

    That count is no guide: a resume can add one to it, and the shorter of two combined loaders runs ahead of it.
    """

    progress: Any  # the fit loop's count of batches
    steps: int  # the length that Lightning is told: at first that of an average epoch, and then each epoch's own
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

    def length(self, loader: Any) -> int:
        is_measured = caller("loops.fit_loop", "setup_data") or caller("combined_loader", "_get_iterables_lengths")
        return self.steps if is_measured else super().length(loader)

    def begin_epoch(self, loader: Any, fit_loop: Any, counted: int) -> None:
        """Finds the loader's epoch for one that Lightning begins or resumes, whose number is `counted`."""
        if not self.has_begun:
            self.taken = None
        self.is_counted = not (self.has_begun or (fit_loop.trainer.ckpt_path and loader._is_just_loaded))
        self.has_begun = True
        if self.is_counted:
            loader.set_epoch(epoch := counted)
        else:
            last = loader.pipe.epoch_of(step - 1) if (step := self._trained_step(loader)) else -1
            epoch = max(last, 0) if batches_done(fit_loop) else last + 1
        self.steps = loader.pipe.steps_in(epoch)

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
        _load_states_early(trainer, fitting["combined_loader"])
        _load_states(trainer.fit_loop, fitting["combined_loader"])
        progress = trainer.fit_loop.epoch_loop.batch_progress
        return FitHost(world=world, last_step=last_step, progress=progress, steps=_average_steps(loader, trainer))
    return Host(world=world, last_step=last_step)


def _average_steps(loader: Any, trainer: Any) -> int:
    """Lightning multiplies it by the epochs, for `estimated_stepping_batches`. Rounded up, no schedule ends early."""
    epochs, accumulated = trainer.max_epochs or 0, trainer.accumulate_grad_batches
    if epochs < 1 or not has_unlike_epochs(loader.pipe):
        return loader.pipe.steps_in(loader.epoch)
    return -(-Updates(loader.pipe, accumulated).before(epochs) // epochs) * accumulated


def sets_epoch(loader: Any, epoch: int) -> bool:
    """Whether the fit loop is the caller of `set_epoch`. If so, this does what is due before an epoch or validation."""
    if not caller("utilities.data", "_set_sampler_epoch"):
        return False
    if call := caller("loops.evaluation_loop", "reset"):
        _follow_training(loader, call["self"])
        return False
    if not ((call := caller("loops.fit_loop", "on_advance_start")) and isinstance(loader._host, FitHost)):
        return False
    fit_loop = call["self"]
    if loader is next(iter((ours := _training_loaders(fit_loop)).values()), None):  # the first acts for all
        _begin_epoch(fit_loop, ours, epoch)
    return loader in ours.values()


def _training_loaders(fit_loop: Any) -> dict[int, Any]:
    """Headrace's, by their place among all."""
    loaders = [] if fit_loop._combined_loader is None else fit_loop._combined_loader.flattened
    return {place: own for place, own in enumerate(loaders) if isinstance(getattr(own, "_host", None), FitHost)}


def _begin_epoch(fit_loop: Any, ours: dict[int, Any], epoch: int) -> None:
    trainer = fit_loop.trainer
    if vars(fit_loop._combined_loader).pop(_LOADED_EARLY, False):
        fit_loop._combined_loader_states_to_load = []
    is_late = _load_states(fit_loop, fit_loop._combined_loader)
    for loader in ours.values():
        if is_late and not loader._host.has_begun:
            _check_estimate(loader._host.steps, _average_steps(loader, trainer))
        if len(ours) == 1 and not loader._host.has_begun:
            _check_schedules(loader.pipe, trainer)
        loader._host.begin_epoch(loader, fit_loop, epoch)
    measure_epoch(fit_loop, {place: loader._host.steps for place, loader in ours.items()})


def _check_estimate(planned: int, steps: int) -> None:
    if steps != planned:
        raise HeadraceError(
            f"Lightning has planned epochs of {planned} steps, for `estimated_stepping_batches`, but the "
            f"checkpoint's files give {steps}. Make the loader from pipe.restored(state), where state is "
            'checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"][0].'
        )


def _check_schedules(pipe: Any, trainer: Any) -> None:
    """A checkpoint restores the length of a `OneCycleLR`, which raises when it is stepped beyond that."""
    epochs, limit = trainer.max_epochs, trainer.limit_train_batches
    if not has_unlike_epochs(pipe) or epochs < 1 or isinstance(limit, int) or limit < 1:
        return
    if pipe.first_step_of(epochs) <= pipe.timeline.phases[0].epoch_steps * epochs:  # the run has become no longer
        return
    updates = Updates(pipe, trainer.accumulate_grad_batches).before(epochs)
    updates = updates if trainer.max_steps < 0 else min(updates, trainer.max_steps)
    for config in trainer.lr_scheduler_configs:
        is_stepped = config.interval == "step" and config.frequency == 1
        if is_stepped and (total := getattr(config.scheduler, "total_steps", updates)) < updates:
            raise HeadraceError(
                f"With its changes the run has {updates:,} optimiser steps, but its {type(config.scheduler).__name__} "
                f"ends after {total:,}. Set max_steps={total}, or keep the batch size."
            )


def _follow_training(loader: Any, val_loop: Any) -> None:
    """In `fit`, gives a validation loader the rows and settings that go with the training loader's.

    A table that has changed since the checkpoint may be split anew, and so validate on rows that the run trains on.
    """
    trainer = val_loop.trainer
    if loader.pipe.split.training or val_loop is not trainer.fit_loop.epoch_loop.val_loop:
        return
    for training in _training_loaders(trainer.fit_loop).values():
        first, own, pipe = training._first_pipe, loader._first_pipe, training.pipe.validation
        if first.given.recipe == own.given.recipe and first.tables.fingerprints() == own.tables.fingerprints():
            if pipe and pipe is not loader.pipe:
                loader.close()
                loader.pipe, loader._step, loader._restored_step = pipe, 0, 0
            for place, listed in enumerate(val_loop._combined_loader.flattened):
                if listed is loader:
                    val_loop._max_batches[place] = limited(val_loop, len(loader), trainer.limit_val_batches)
            return


def _load_states_early(trainer: Any, loaders: Any) -> None:
    """For a model that reads `estimated_stepping_batches`, which it does before Lightning has restored the loops."""
    run = caller("trainer.trainer", "_run")
    if not (run and run["ckpt_path"] and caller("trainer.trainer", "estimated_stepping_batches")):
        return
    if trainer.reload_dataloaders_every_n_epochs or _LOADED_EARLY in vars(loaders):
        return
    checkpoint = trainer._checkpoint_connector._loaded_checkpoint or _peek(Path(run["ckpt_path"]))
    if states := checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).get("combined_loader"):
        loaders._load_state_dicts(states)
        vars(loaders)[_LOADED_EARLY] = True


def _peek(path: Path) -> dict[str, Any]:
    """A checkpoint that Lightning has yet to read, as under FSDP. Its tensors are only mapped. Empty if that fails."""
    with suppress(OSError, RuntimeError, pickle.UnpicklingError):
        return torch.load(path / "meta.pt" if path.is_dir() else path, "cpu", weights_only=True, mmap=True)
    return {}


def _load_states(fit_loop: Any, loaders: Any) -> bool:
    """Gives the loaders the states that the fit loop still holds, which pin their files. True if it had any.

    Lightning 2.6 leaves them out after an epoch's end, and if the model has read `estimated_stepping_batches`. Between
    epochs, loaders that it makes anew may rightly be others.
    """
    states = fit_loop._combined_loader_states_to_load
    if not states or (fit_loop.trainer.reload_dataloaders_every_n_epochs and not fit_loop.restarting):
        return False
    loaders._load_state_dicts(states)
    fit_loop._combined_loader_states_to_load = []
    return True
