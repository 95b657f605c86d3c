"""The loader for a user's own training loop, which stands where Torch's DataLoader would."""

import copy
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import fields, replace
from functools import partial
from typing import Any, Literal, TypeVar

import torch
from torch import distributed

from headrace.batching.bad_rows import BadRowLog, BadRowRecord
from headrace.batching.split import Split
from headrace.engine import local_engine
from headrace.errors import HeadraceError
from headrace.loader.arguments import checked_device, checked_integer, checked_names
from headrace.loader.device import Tensors
from headrace.loader.gpus import why_unusable
from headrace.loader.host import Batches, Host
from headrace.loader.running import Running, explain_exit
from headrace.loader.stand_in import DataLoaderStandIn
from headrace.loader.stock_trainer import refuse_stock_trainer
from headrace.loader.updates import has_unlike_epochs
from headrace.local import launcher
from headrace.order.batcher import Batcher
from headrace.order.evened import Evened

log = logging.getLogger("headrace")
Result = TypeVar("Result")
_WHERE_TO_ACCEPT = (
    "In Lightning, Fabric or Accelerate, that is pipe.loader(accept_changes=True). In Hugging Face's Trainer, it is "
    "trainer.train(resume_from_checkpoint, accept_changes=True)."
)


class Loader(DataLoaderStandIn):
    """Gives one rank its batches, as dicts of tensors. `Pipeline.loader` makes one, and explains its arguments.

    Each `for` loop over a training loader takes the rest of the current epoch, so epochs follow one another by
    themselves. Each loop over a validation loader is a whole pass, whatever other loops over it do.

    The workers start with the first loop, and stay for the next epoch. They end when a loop is left early, on `close`,
    and with the loader or its process.
    """

    def __init__(
        self,
        pipe: Any,  # a `Pipeline`, whose module imports this one
        *,
        device: torch.device | str | int | None,
        normalize: bool,
        workers: int | Literal["auto"],
        rank: int | None,
        world_size: int | None,
        pad: bool = False,
        as_tuple: Sequence[str] | None = None,
        accept_changes: bool = False,
    ) -> None:
        if workers != "auto" and (workers := checked_integer("workers", workers)) < 1:
            raise HeadraceError(f'workers={workers!r} must be "auto" or at least 1. pipe.batch(step) uses none.')
        if not isinstance(normalize, bool):
            raise HeadraceError("normalize is True or False. For another mean and std, end `augment` with a Normalize.")
        self.pipe = pipe  # after `load_state_dict`, the pipeline on the files that the state pins
        self._first_pipe, self._accepts_changes = pipe, accept_changes
        self._device = None if device is None else checked_device(device)
        self._host, self._was_measured = Host(), False
        self._normalize, self._workers, self._pad = normalize, workers, pad
        self._as_tuple = None if as_tuple is None else checked_names(as_tuple)
        self._rank = None if rank is None else checked_integer("rank", rank)
        self._world_size = None if world_size is None else checked_integer("world_size", world_size)
        if self._world_size is not None:
            pipe.split.batcher.check_rank(self._rank or 0, self._world_size)
            pipe.check_world_size(self._world_size)
        self._step = 0  # of the next batch
        self._restored_step = 0  # where `load_state_dict` put the loader, until that epoch has been left
        self._stays_at_end = False  # whether the next loop is empty, because the restored epoch was finished
        self._loop: object | None = None  # stands for the open loop that `_step` follows
        self._is_just_loaded = False  # whether a state or a skip has moved it since a loop last found its place
        self._bad_row_log = BadRowLog(pipe.settings.data.max_bad_rows)
        self._running: Running | None = None
        self._verdict = "No batch has been taken yet."

    def __len__(self) -> int:
        """The number of steps in the whole of the present epoch, which is the same for every rank and world size."""
        self._was_measured = True
        return self._host.length(self)

    def __iter__(self) -> Iterator[Any]:
        refuse_stock_trainer(self._world().size)
        if self._loop and not self.pipe.split.training:
            with closing(copy.copy(self)) as twin:  # which has a place and workers of its own
                yield from twin
        else:
            with closing(self._host.loop(self, self._batches())) as batches:
                yield from map(partial(_picked, self._as_tuple), batches) if self._as_tuple else batches

    def _batches(self) -> Batches:
        # A batch of one row of padding only keeps a rank in step with the others, if there are any.
        is_alone = (world := self._world()).size == 1 or not self._host.keeps_in_step
        skips_padding = is_alone and not (self._pad or self.pipe.split.training)
        if self._running and self._running.stream.world != world:  # a process group has begun or ended
            self.close()
        steps_left = self._begin_loop()
        loop = self._loop = object()
        try:
            while steps_left:
                batch = self._running_from(self._step).take()
                self._step, steps_left = self._step + 1, steps_left - 1
                if not steps_left:
                    self._restored_step, self._loop = 0, None
                if not (skips_padding and batch["valid"].shape == (1,) and not batch["valid"]):
                    yield batch
                if steps_left and self._is_just_loaded:
                    self._loop, steps_left = loop, self._begin_loop()
                elif steps_left and self._loop is not loop:
                    raise HeadraceError(
                        f"Another loop, or set_epoch, has moved this loader while a loop over it had {steps_left} "
                        "batches to go. Give each loop its own pipe.loader(), or look at a batch with pipe.batch(step)."
                    )
        except Exception:
            explain_exit()
            raise
        finally:
            if self._loop is loop:
                self._loop = None
            if steps_left and not self._loop:
                self.close()

    def _begin_loop(self) -> int:
        """Moves to where a loop begins, and returns its number of steps."""
        is_placed = self._is_just_loaded or self._step == self._restored_step
        stays_at_end, self._stays_at_end, self._is_just_loaded = self._stays_at_end, False, False
        if stays_at_end:
            return 0
        if self._step_in_epoch and not is_placed and (self._host.begins_epochs or not self.pipe.split.training):
            self._step = self.pipe.first_step_of(self.epoch + 1)
        self._move_to(self._step)
        return self.pipe.first_step_of(self.epoch + 1) - self._step

    @property
    def step(self) -> int:
        """How many batches have been handed over since the start of training, which is the step of the next one."""
        return self._step

    @property
    def epoch(self) -> int:
        """The epoch of the next loop. It is that of the next batch, unless that loop is to be empty."""
        return self.pipe.epoch_of(self._step - self._stays_at_end)

    @property
    def _step_in_epoch(self) -> int:
        return self._step - self.pipe.first_step_of(self.pipe.epoch_of(self._step))

    def set_epoch(self, epoch: int) -> None:
        """Moves to the start of an epoch. For the epoch in which a loaded state was saved, that is the state's step."""
        if (epoch := checked_integer("epoch", epoch)) < 0:
            raise HeadraceError(f"There is no epoch {epoch}; epochs count from 0.")
        if not self.pipe.split.training:
            return
        if self._restored_step and epoch < self.pipe.epoch_of(self._restored_step - 1):
            raise HeadraceError(
                f"set_epoch({epoch}) goes back behind the loaded state, at step {self._restored_step}, and would "
                "repeat batches. To resume, count your epochs from loader.epoch. To start again, load no state."
            )
        if self.pipe.refreshes and epoch >= self.pipe.timeline.settled_epochs:  # so its length is not known yet
            self._move_to(self.pipe.first_step_of(epoch))
        start, end = map(self.pipe.first_step_of, (epoch, epoch + 1))
        if not start <= self._restored_step <= end:
            self._restored_step = 0
        if (step := max(start, self._restored_step)) != self._step:
            self._step, self._loop = step, None
        self._stays_at_end = self._step == end
        if not self._stays_at_end:
            self._move_to(self._step)

    def seek(self, step: int) -> None:
        """Moves to any step without reading those between, as a state that was saved there would. All ranks call it."""
        if (step := checked_integer("step", step)) < 0:
            raise HeadraceError(f"There is no step {step}; steps count from 0.")
        self.pipe = self.pipe.at_step(step)
        self.close()
        self._step = self._restored_step = step
        self._loop, self._is_just_loaded, self._stays_at_end = None, True, False

    def _skip(self, count: int) -> None:
        """Has the next loop leave out the first `count` batches of its epoch, or more if a loaded state is further."""
        if self._stays_at_end:
            return
        self._move_to(self._step)
        start, steps = self._step - self._step_in_epoch, self.pipe.steps_in(self.epoch)
        if not (count >= steps and start == self._restored_step > 0):  # or the state has finished the epoch meant
            if 0 < self._restored_step == self._step < start + count and has_unlike_epochs(self.pipe):
                raise HeadraceError(
                    f"skip_first_batches would pass over {count} batches, but the loaded state has trained on "
                    f"{self._step_in_epoch} of this epoch. Deleted rows or a change have made epochs differ in length, "
                    "so no place follows from len(loader). Count your epochs from loader.epoch, and skip nothing."
                )
            self._step = max(start + min(count, steps), self._restored_step)
        self._loop, self._is_just_loaded, self._stays_at_end = None, True, count >= steps

    def _move_to(self, step: int) -> None:
        """Takes the pipeline of a step's phase. Under `data.refresh`, the files of its epoch may be chosen for that."""
        pipe = self.pipe.ready_for(step, self._from_rank_0)
        if pipe.split is not self.pipe.split:
            self.close()
        self.pipe = pipe

    def _from_rank_0(self, find: Callable[[], Result]) -> Result:
        """Ranks that each listed the table might see different files."""
        ranks = (launcher.current_world() if self._host.world else self._world()).size  # model-parallel ones too
        if ranks == 1:
            return find()
        if not (distributed.is_initialized() and distributed.get_world_size() == ranks):
            raise HeadraceError("With data.refresh, the ranks agree on the files through torch.distributed. Start it.")
        message: list[Any] = [None]
        if distributed.get_rank() == 0:
            try:
                message = [find()]
            except HeadraceError as error:
                message = [error]
        distributed.broadcast_object_list(message)
        if isinstance(message[0], HeadraceError):
            raise message[0]
        return message[0]

    def state_dict(self) -> dict[str, Any]:
        """The number of batches handed over, with the recipe and files. It is the same on every rank."""
        return self.pipe.pins() | {"step": self._step if self._keeps_its_step() else 0} | self._host.state(self)

    def _keeps_its_step(self) -> bool:
        """After a change, a pass over the validation rows may have another length, so a state begins it again."""
        return self.pipe.split.training or not self.pipe.timeline.is_steered

    def load_state_dict(self, state: Mapping[str, Any], *, accept_changes: bool = False) -> None:
        """Goes on from a saved state, at any world size, on the files that the state pins.

        With `accept_changes`, this loader's batch size, transforms, sources and so on apply from the state's step on.
        Raises `HeadraceError`, and changes nothing, if the recipe differs otherwise or one of those files has changed.
        """
        accept_changes = accept_changes or self._accepts_changes
        try:
            self.pipe = self.pipe.restored(state, accept_changes=accept_changes)
        except HeadraceError as error:
            if "saved step, with accept_changes=True" in str(error):
                error.add_note(_WHERE_TO_ACCEPT)
            raise
        self.close()
        is_kept = self._keeps_its_step() and (self.pipe.split.training or not accept_changes)
        self._step = self._restored_step = state["step"] if is_kept else 0
        self._loop, self._is_just_loaded, self._stays_at_end = None, True, state.get("ends_loop", False)

    @property
    def bad_rows(self) -> list[BadRowRecord]:
        """The distinct bad rows that this rank has met."""
        return list(self._bad_row_log.bad_rows.values())

    def verdict(self) -> str:
        """Says where the time has gone since the workers started, and what to change if the data sets the pace."""
        return self._running.verdict() if self._running and self._running.is_ours() else self._verdict

    def close(self) -> None:
        """Ends the workers and frees their memory. The loader keeps its place, and another loop starts them again."""
        running, self._running = self._running, None
        if running and running.is_ours():
            running.stream.close()
            self._verdict = running.verdict()

    def __getstate__(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if not hasattr(Loader, name)}  # see `show_members`
        return own | {"_running": None, "_loop": None}

    def _world(self) -> launcher.World:
        """Found only when it is needed, since Lightning starts its ranks after the loader has been made."""
        if self._world_size == 1 or (self._world_size is not None and self._rank is not None):
            return launcher.World(self._rank or 0, self._world_size)
        found = self._host.world or launcher.current_world()
        if self._world_size not in (None, found.size):
            raise HeadraceError(
                f"world_size={self._world_size} needs a rank too, since the launcher's world size is {found.size}."
            )
        return found if self._rank is None else launcher.World(self._rank, found.size)

    def _running_from(self, step: int) -> Running:
        if self._running and self._running.goes_on_with(self.pipe, step):
            return self._running
        if self.pipe.at_step(step) is not self.pipe:
            self._move_to(step)
        if not (self._running and self._running.is_ours() and self._running.step == step):
            self.close()
            device = self._device or self._host.device or torch.device("cpu")
            # Checked no sooner, since it starts CUDA, after which FSDP would not choose each rank's GPU.
            if device.type == "cuda" and (problem := why_unusable()):
                raise HeadraceError(f"device={str(device)!r}: this machine {problem}")
            pipe, count = self.pipe, partial(_count_and_tell, self._bad_row_log)
            engine, world = local_engine(pipe.settings, pipe.storage), self._world()
            pipe.check_code()
            pipe.check_world_size(world.size)
            steps = replace(pipe.step_range(), start_step=step, stop_step=pipe.end_of_phase)
            splits = [self._split(world.size)]
            stream = engine.open_stream(splits, steps, world, count_bad_rows=count, workers=self._workers)
            self._running = Running(stream, step, pipe, device, normalize=self._normalize)
        return self._running

    def _split(self, ranks: int) -> Split:
        """The pipeline's split, with its last step as `pad` and the host want it."""
        split, last_step = replace(self.pipe.split, pads=self._pad), self._host.last_step

        def evened(batcher: Batcher) -> Batcher:
            if self._pad or ranks == 1 or not (last_step or _must_spread(batcher, ranks, training=split.training)):
                return batcher
            values = {field.name: getattr(batcher, field.name) for field in fields(batcher)}
            return Evened(**values, last_step=last_step or "spread")

        return replace(split, batcher=split.batcher.changed(evened))


def _must_spread(batcher: Batcher, ranks: int, *, training: bool) -> bool:
    """Whether the last step's rows would miss a rank. In training they must suffice for two each, for batch norm."""
    left, size = batcher.order.num_samples % batcher.batch_size, batcher.rank_batch_size(ranks)
    return not batcher.drop_last and (2 * ranks if training else 2) <= left <= (ranks - 1) * size


def _picked(names: tuple[str, ...], batch: Tensors) -> tuple[Any, ...]:
    if missing := [name for name in names if name not in batch]:
        raise HeadraceError(f"as_tuple names {missing[0]!r}, but the batch has only {', '.join(batch)}.")
    return tuple(batch[name] for name in names)


def _count_and_tell(bad_row_log: BadRowLog, bad_rows: list[BadRowRecord]) -> None:
    for bad in bad_row_log.add(bad_rows):
        log.warning(f"Bad row {bad.row} of {bad.file} is left out: {bad.reason}.")
