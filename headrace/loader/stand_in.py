"""What a loader shows to code that expects Torch's DataLoader."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from headrace.errors import HeadraceError
from headrace.loader import accelerate, fabric, lightning
from headrace.loader.host import Host
from headrace.local.launcher import World


class Sampler(DistributedSampler):
    """Counts a rank's samples and sets the epoch. Its class tells a framework that the loader is sharded already."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> int:
        """Its numbers are found when they are read, since a script may take the sampler before its ranks start."""
        if name not in ("rank", "num_replicas", "num_samples", "total_size"):
            raise AttributeError(f"A Headrace loader's sampler has no {name}.")
        rank, size = self._loader._world()
        samples = -(-self._loader.pipe.num_samples // size)
        return {"rank": rank, "num_replicas": size, "num_samples": samples, "total_size": samples * size}[name]

    def __iter__(self) -> Iterator[int]:
        raise HeadraceError("A loader's sampler has no indices to give. Loop over the loader, and read `row_id`.")

    def set_epoch(self, epoch: int) -> None:
        if not (fabric.is_counting_loops() or lightning.sets_epoch(self._loader, epoch)):
            self._loader.set_epoch(epoch)


class DataLoaderStandIn:
    """The members of a DataLoader that scripts and frameworks read. Through them, a loader learns of its `Host`."""

    pipe: Any
    _host: Host
    use_stateful_dataloader = True  # has Accelerate's `save_state` and `load_state` take the loader's state
    prefetch_factor = None

    def _world(self) -> World:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def __getitem__(self, index: Any) -> Any:
        raise HeadraceError(
            "A loader is no dataset, and has no rows to look up. Loop over it, or call pipe.batch(step). In place of "
            "transformers.Trainer, use headrace.loader.huggingface.Trainer(model, args, pipe=pipe)."
        )

    def _take_host(self, host: Host | None) -> bool:
        if host:
            self.close()
            self._host = host
        return host is not None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Has `isinstance` call it a DataLoader for Accelerate and Fabric, which take nothing else.

        It is no subclass, since other libraries, Lightning's Trainer among them, would build a new one from its parts.
        """
        asker = sys._getframe().f_back
        module = asker.f_globals.get("__name__", "") if asker else ""
        if module.endswith("trainer.connectors.data_connector"):
            self._take_host(lightning.host(self))
        elif module.endswith("fabric.fabric") and self._take_host(fabric.host(self)):
            fabric.show_members(self)
            return DataLoader
        return DataLoader if module == "accelerate.accelerator" else type(self)

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Has Accelerate take the loader as it is, and not shard it."""
        self._take_host(accelerate.host(self))
        return isinstance(self._host, accelerate.AccelerateHost)

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        pass

    @property
    def batch_size(self) -> int:
        """The number of samples in a full batch of this rank."""
        return self.pipe.split.batcher.rank_batch_size(self._world().size)

    @property
    def total_batch_size(self) -> int:
        """The number of samples in a full batch of all ranks."""
        return self.pipe.split.batcher.batch_size

    @property
    def total_dataset_length(self) -> int:
        return self.pipe.num_samples

    @property
    def drop_last(self) -> bool:
        return self.pipe.split.batcher.drop_last

    @property
    def sampler(self) -> Sampler:
        return Sampler(self)

    @property
    def dataset(self) -> range:
        """An entry for each sample of an epoch, for code that asks for `len(loader.dataset)`."""
        skipping = accelerate.skipping(self)
        return skipping.dataset() if skipping else range(self.pipe.num_samples)

    @property
    def batch_sampler(self) -> Any:
        """None, except to Accelerate's `skip_first_batches`."""
        return accelerate.skipping(self)

    @property
    def collate_fn(self) -> Callable[..., Any]:
        if skipping := accelerate.skipping(self):
            return skipping.collate
        raise AttributeError("A Headrace loader has no collate_fn. Give one to headrace.load, as `collate`.")

    @property
    def generator(self) -> torch.Generator:
        """Keeps a DataLoader that is made of its parts from drawing a number that the model would have had."""
        return torch.Generator()
