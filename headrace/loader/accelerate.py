"""Fits a loader to Accelerate. It says that it is prepared already, and does what a prepared DataLoader would."""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from headrace.errors import HeadraceError
from headrace.loader.device import Tensors
from headrace.loader.host import Batches, Host, ScriptHost, autograd_nodes, caller
from headrace.local.launcher import World


@dataclass(eq=False)
class _Progress:
    """What `accumulate` and `gather_for_metrics` read of the loader that is being looped over."""

    remainder: int = 0  # the real samples in the last step of all ranks, or 0 if it is full
    end_of_dataloader: bool = False


@dataclass(kw_only=True)
class AccelerateHost(ScriptHost):
    accelerator: Any
    was_measured: bool  # whether the loader's length had been read before it was prepared
    skipped_to: int | None = None  # where a resumed script would begin to train, if it also skipped batches itself

    def loop(self, loader: Any, batches: Batches) -> Batches:
        from accelerate.utils import send_to_device

        split, gradient_state = loader.pipe.split, self.accelerator.gradient_state
        if split.training:
            self._check_schedulers()
        if split.training and loader._is_just_loaded:
            done = loader._step_in_epoch
            self.skipped_to = loader.step + min(done, len(loader) - done) if done else None
        must_be_full = self.last_step == "full" and not split.training and loader.sampler.num_replicas > 1
        gradient_state._add_dataloader(progress := _Progress())
        try:
            with closing(super().loop(loader, batches)) as own:
                for batch in own:
                    ((_, batcher, step, _),) = loader.pipe.split.batcher.by_bucket(loader.step - 1, 1)
                    if must_be_full and len(batch["valid"]) < batcher.rank_batch_size(loader.sampler.num_replicas):
                        raise HeadraceError(
                            "A validation batch has lost rows, which are bad or which a step has cleared, and "
                            "Accelerate can gather only equal batches. Leave those rows out with a filter, or use "
                            "pipe.loader(pad=True), and gather `valid` too and count by it."
                        )
                    # Accelerate trims only a last batch, and in validation each bucket has one.
                    ends_bucket = not split.training and not batcher.place_of(step + 1)[1]
                    progress.end_of_dataloader = ends_bucket or not loader._step_in_epoch
                    progress.remainder = 0 if batcher.drop_last else batcher.num_samples % batcher.batch_size
                    yield batch if self.device is None else send_to_device(batch, self.device)
                    self._check_skipping(loader)
        finally:
            gradient_state._remove_dataloader(progress)

    def state(self, loader: Any) -> dict[str, Any]:
        """`save_state` takes every loader's state. A validation pass that was left early must not be resumed."""
        return {} if loader.pipe.split.training or loader._loop else {"step": 0}

    def _check_skipping(self, loader: Any) -> None:
        """Many scripts resume with `if step < resume_step: continue`, since a DataLoader starts its epoch again."""
        if self.skipped_to is None or self.nodes == autograd_nodes():
            return
        skipped_to, self.skipped_to = self.skipped_to, None
        if loader.step - 1 == skipped_to:
            raise HeadraceError(
                "load_state had moved the loader past the batches that were trained on, and the loop has passed over "
                "as many again, which would be lost. Take out the loop's own skipping, or use "
                "accelerator.skip_first_batches, which skips nothing twice."
            )

    def _check_schedulers(self) -> None:
        """A script that reads the length before `prepare` counts on it to shrink there, and no loader's does."""
        from accelerate.scheduler import AcceleratedScheduler

        ranks = self.accelerator.num_processes
        schedulers = [own for own in self.accelerator._schedulers if type(own) is AcceleratedScheduler]
        if self.was_measured and any(own.step_with_optimizer and not own.split_batches for own in schedulers):
            raise HeadraceError(
                f"len(loader) was read before accelerator.prepare, and the prepared scheduler takes {ranks} steps for "
                "each of the optimizer's. A DataLoader's length would have counted all ranks' batches there, but this "
                "one counts steps, so the schedule would end too soon. Before prepare, write "
                "pipe.steps_per_epoch * accelerator.num_processes in place of len(loader)."
            )


def host(loader: Any) -> Host | None:
    """The host for a loader that an `Accelerator` is preparing, unless it has done so before."""
    call = caller("accelerate.accelerator", "prepare_data_loader")
    if not call or getattr(loader._host, "accelerator", None) is (accelerator := call["self"]):
        return None
    mesh = accelerator._prepare_device_mesh()
    sharing = math.prod(mesh[name].size() for name in ("tp", "cp") if mesh and name in mesh.mesh_dim_names)
    world = World(accelerator.process_index // sharing, accelerator.num_processes // sharing)
    places = accelerator.device_placement if call["device_placement"] is None else call["device_placement"]
    return AccelerateHost(
        world=world,
        device=accelerator.device if places and accelerator.device.type != "cpu" else None,
        last_step="full" if accelerator.even_batches else None,
        accelerator=accelerator,
        was_measured=loader._was_measured and world.size > 1,
    )


@dataclass(frozen=True)
class Skipping:
    """The dataset and the batch sampler from which `skip_first_batches` makes a plain DataLoader.

    That takes lists of indices from the sampler, drops the first `count`, and looks the others up in the dataset. Here
    the dropped lists are empty, so nothing is read for them, and each other's one index is the batch itself.
    """

    loader: Any
    count: int

    def dataset(self) -> Any:
        return _Indices(self.loader.pipe.num_samples)

    def __len__(self) -> int:
        return self.loader.pipe.steps_in(self.loader.epoch)

    def __iter__(self) -> Iterator[list[Tensors]]:
        yield from ([] for _ in range(self.count))
        self.loader._skip(self.count)
        yield from ([batch] for batch in self.loader)

    @staticmethod
    def collate(batches: list[Tensors]) -> Tensors:
        return batches[0]


@dataclass(frozen=True)
class _Indices:
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        return index


def skipping(loader: Any) -> Skipping | None:
    """The parts to give, if `skip_first_batches` is taking the loader apart."""
    if caller("accelerate.data_loader", "prepare_data_loader"):
        raise HeadraceError("That would shard the loader's batches again. Give the loader to accelerator.prepare.")
    call = caller("accelerate.data_loader", "skip_first_batches")
    return Skipping(loader, call["num_batches"]) if call else None
