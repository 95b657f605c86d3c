"""Tells Lightning's fit loop the length of each epoch. Left alone, it measures its loaders once, at the start.

The private names here are those of Lightning 2.6.
"""

import sys
from typing import Any


def limited(loop: Any, steps: int, limit: int | float) -> int:
    """How many of so many batches a loop takes, under `limit_train_batches` or `limit_val_batches`."""
    return sys.modules[type(loop).__module__]._parse_num_batches(loop.trainer.state.stage, steps, limit)


def batches_done(fit_loop: Any) -> int:
    """For a fit loop that is about to run an epoch: how many of its batches a checkpoint has trained on already."""
    if not fit_loop.epoch_loop.restarting or _saved_with_last_batch(fit_loop):
        return 0
    return fit_loop.epoch_loop.batch_progress.current.processed


def _saved_with_last_batch(fit_loop: Any) -> bool:
    """From such a checkpoint, Lightning goes straight on to the next epoch."""
    return fit_loop.epoch_loop.restarted_on_train_batch_end and fit_loop.epoch_loop.batch_progress.is_last_batch


def measure_epoch(fit_loop: Any, steps: dict[int, int]) -> None:
    """Before an epoch, or the rest of one. `steps` has its length for some loaders, by their place among all."""
    trainer, loaders, progress = fit_loop.trainer, fit_loop._combined_loader, fit_loop.epoch_loop.batch_progress
    if fit_loop._data_fetcher.length is None:  # another loader has no length, so it asks for none
        return
    for place, own in steps.items():
        loaders.limits[place] = limited(fit_loop, own, trainer.limit_train_batches)  # its open iterator has this list
    length, done = len(loaders), batches_done(fit_loop)
    if _saved_with_last_batch(fit_loop):
        progress.current.completed = length  # by which it tells that the count of batches must start again
        if fit_loop.restarted_mid_epoch:
            # It would not count this epoch as begun, and so would take each later checkpoint for one of an epoch's end.
            fit_loop.reset_restart_stage()
    elif done and progress.is_last_batch and progress.current.ready == done:
        length = done
    elif done >= length:
        length = done
        _end_epoch(fit_loop.epoch_loop)
    if length != fit_loop.max_batches:
        fit_loop.max_batches = fit_loop._data_fetcher.length = length
        _place_validations(trainer, length)


def _end_epoch(epoch_loop: Any) -> None:
    """For a resumed epoch that has no batch left. It does what follows a last batch, and then validates."""
    if epoch_loop.restarted_on_train_batch_end:
        epoch_loop.batch_progress.increment_completed()
        epoch_loop.update_restart_stage()
    epoch_loop.batch_progress.is_last_batch = True
    epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
    val_loop = epoch_loop.val_loop
    val_loop.batch_progress.reset_on_run()
    val_loop._restart_stage = sys.modules[type(val_loop).__module__].RestartStage.RESTARTED_MID_EVALUATION


def _place_validations(trainer: Any, length: int) -> None:
    if trainer.val_check_batch is None:  # they go by the clock
        return
    interval = trainer.val_check_interval
    if not isinstance(interval, int):
        trainer.val_check_batch = max(1, int(length * interval))
    elif trainer.check_val_every_n_epoch is not None:  # or an epoch that has become shorter than it would have none
        trainer.val_check_batch = min(interval, length)
