"""Brings batches to the device, the next one while the model works on this one."""

import warnings
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from pipelines.images.deferred import SOURCE, VIEW
from pipelines.streaming.background import in_background
from pipelines.tasks.base import Batch
from train.images import decode_on_device
from train.tasks.base import Tensors


def without_blank_rows(batch: Batch) -> Batch:
    """Fills rows that are not valid with copies of valid ones, which keeps blanks out of batch statistics."""
    valid = batch.get("valid")
    if valid is None or valid.all() or not valid.any():
        return batch
    rows = np.arange(len(valid))
    rows[~valid] = np.resize(rows[valid], (~valid).sum())
    by_row = {name for name, array in batch.items() if array.shape[:1] == valid.shape}
    return batch | {name: batch[name][rows] for name in by_row - {"valid", "row_id"}}


def _tensor(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Always a copy, since the array may be a read-only view of Ray's object store."""
    with warnings.catch_warnings(action="ignore"):  # that it is read-only
        source = torch.from_numpy(np.require(array, requirements="C"))
    staged = torch.empty(source.shape, dtype=source.dtype, pin_memory=device.type == "cuda").copy_(source)
    return staged.to(device, non_blocking=True)


def to_device(batch: Batch, device: torch.device, image_size: int | list[int] | None = None) -> Tensors:
    batch = without_blank_rows(batch)
    tensors: Tensors = {name: _tensor(a, device) if a.dtype.kind in "buif" else a for name, a in batch.items()}
    if SOURCE in batch and image_size:
        del tensors[SOURCE], tensors[VIEW]
        tensors["image"] = decode_on_device(batch[SOURCE], batch[VIEW], device, image_size)
    return tensors


def on_device(
    batches: Iterable[Batch], device: torch.device, *, image_size: int | list[int] | None, ahead: bool
) -> Iterator[Tensors]:
    """With `ahead`, a thread fetches, pins and copies the next batch on a side stream. It pays only on a GPU."""
    source, streams = iter(batches), torch.get_device_module(device)
    side = streams.Stream(device) if device.type == "cuda" else streams.Stream()

    def fetch() -> Tensors | None:
        batch = next(source, None)
        with streams.stream(side):
            return None if batch is None else to_device(batch, device, image_size)

    upcoming = in_background(fetch) if ahead else None
    while (tensors := upcoming.result() if upcoming else fetch()) is not None:
        main = streams.current_stream(device)
        main.wait_stream(side)
        for tensor in tensors.values():
            if torch.is_tensor(tensor) and tensor.is_cuda:
                tensor.record_stream(main)  # or the side stream might reuse its memory while the model reads it
        upcoming = in_background(fetch) if ahead else None
        yield tensors
