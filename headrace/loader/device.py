"""Turns a batch into tensors on a device."""

from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from headrace.batching.values import each_leaf, updated
from headrace.images.device_decode import SOURCE, VIEW, kept_size
from headrace.loader.images import decode_on_device
from headrace.samples.base import Batch

Tensors = dict[str, Any]  # a batch on the device; columns that are not numbers stay NumPy arrays
_ALIGNMENT = 64  # bytes, as in Torch's own allocator
_CPU = torch.device("cpu")  # far quicker to compare with than a device's `type`
_NUMBERS = "buifc"  # NumPy's kinds of them


def without_blank_rows(batch: Batch) -> Batch:
    """Overwrites rows that are not valid with copies of valid ones, to keep blanks out of batch-norm statistics.

    The `valid` and `row_id` arrays stay as they are, and the batch that was passed in is not changed.
    """
    valid = batch.get("valid")
    if valid is None or valid.all() or not valid.any():
        return batch
    if not all(isinstance(value, np.ndarray) for value in batch.values()):
        return batch  # the user's functions have made it, of real samples alone
    rows = np.arange(len(valid))
    rows[~valid] = np.resize(rows[valid], (~valid).sum())
    per_row_names = {name for name, own in batch.items() if own.shape[:1] == valid.shape}
    per_row_names -= {name for name in batch if f"{name}_offsets" in batch}  # the values of `data.lists=offsets`
    return updated(batch, {name: batch[name][rows] for name in per_row_names - {"valid", "row_id"}})


def _to_tensor(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """For the CPU, it shares the memory of a writable array, and copies any other.

    A read-only array is a view of a cache or of Ray's object store. Floats are also copied unless they are aligned,
    since the last bit of a matrix product may depend on its input's alignment.
    """
    if device == _CPU and (flags := array.flags).writeable and flags.c_contiguous:
        tensor = torch.from_numpy(array)
        if array.dtype.kind != "f" or not tensor.data_ptr() % _ALIGNMENT:
            return tensor
    dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
    staged = torch.empty(array.shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    staged.numpy()[...] = array
    return staged.to(device, non_blocking=True)


def _on_device(value: Any, device: torch.device, *, converts_arrays: bool) -> Any:
    if isinstance(value, np.ndarray):
        return _to_tensor(value, device) if converts_arrays and value.dtype.kind in _NUMBERS else value
    if not (torch.is_tensor(value) or isinstance(value, PackedSequence)) or device.type == "cpu":
        return value
    if torch.is_tensor(value) and value.is_cpu and device.type == "cuda":
        is_expanded = value.layout == torch.strided and not value.is_nested and 0 in value.stride()
        value = (value.contiguous() if is_expanded else value).pin_memory()
    return value.to(device, non_blocking=True)


def as_tensors(
    batch: Batch,
    device: torch.device,
    image_size: int | list[int] | None = None,
    *,
    only: Collection[str] | None = None,
) -> Tensors:
    """Turns a batch's numeric arrays into tensors, and moves all tensors to the device, however deeply they are nested.

    With `only`, just the arrays of those names become tensors. With `loader.decode=device` the images arrive encoded,
    and are decoded here into an `image` of `image_size`.
    """
    tensors = updated(batch, {})
    for name, value in batch.items():
        converts_arrays = only is None or name in only
        if isinstance(value, np.ndarray):
            if converts_arrays and value.dtype.kind in _NUMBERS:  # as `_on_device` would, with one call fewer
                tensors[name] = _to_tensor(value, device)
        elif converts_arrays or device.type != "cpu":
            move = partial(_on_device, device=device, converts_arrays=converts_arrays)
            tensors[name] = each_leaf(move, value, whole=PackedSequence)  # whose `batch_sizes` must stay on the CPU
    if SOURCE in batch and image_size:
        del tensors[SOURCE], tensors[VIEW]
        size = kept_size(batch[VIEW]) if "bucket" in batch else None
        tensors["image"] = decode_on_device(batch[SOURCE], batch[VIEW], device, size or image_size)
    return tensors


def to_device(batch: Batch, device: torch.device, image_size: int | list[int] | None = None) -> Tensors:
    """As `as_tensors`, for Headrace's own training loop, whose models get no blank rows."""
    return as_tensors(without_blank_rows(batch), device, image_size)
