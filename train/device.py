"""Brings batches to the device, and normalises their images there."""

import warnings
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch

from pipelines.tasks.base import Batch
from train.tasks.base import Tensors


class Normalizer:
    """uint8 N×H×W×3 to float N×3×H×W. The memory order stays, so the result is channels-last."""

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        self._mean, self._std = tuple(mean), tuple(std)

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        scale, shift = _coefficients(self._mean, self._std, images.device)
        return images.permute(0, 3, 1, 2).float().mul_(scale).add_(shift)


@cache
def _coefficients(mean: tuple[float, ...], std: tuple[float, ...], device: torch.device) -> list[torch.Tensor]:
    values = [1 / (255 * np.array(std)), -np.array(mean) / std]
    return [torch.tensor(value, dtype=torch.float32, device=device).view(1, 3, 1, 1) for value in values]


def _is_numeric(array: object) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind in "buif"


def _tensor(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Always a copy, since the array may be a read-only view of Ray's object store."""
    if device.type == "cpu":
        return torch.from_numpy(array.copy())
    with warnings.catch_warnings(action="ignore"):  # that it is read-only: pinning only reads it
        return torch.from_numpy(array).pin_memory().to(device, non_blocking=True)


def without_blank_rows(batch: Batch) -> Batch:
    """Fills rows that are not valid with copies of valid ones, which keeps blanks out of batch statistics."""
    valid = batch.get("valid")
    if valid is None or valid.all() or not valid.any():
        return batch
    rows = np.arange(len(valid))
    rows[~valid] = np.resize(rows[valid], (~valid).sum())
    by_row = {name for name, array in batch.items() if isinstance(array, np.ndarray) and array.shape[:1] == valid.shape}
    return batch | {name: batch[name][rows] for name in by_row - {"valid", "row_id"}}


def to_device(batch: Batch, device: torch.device) -> Tensors:
    return {name: _tensor(array, device) if _is_numeric(array) else array for name, array in batch.items()}
