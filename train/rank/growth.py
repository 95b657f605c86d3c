"""Fits a checkpoint to a model that has been built for longer sequences, and so has more positions."""

from collections.abc import Mapping
from typing import Any

import torch


def grown_weights(saved: Mapping[str, torch.Tensor], fresh: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The saved tensors. One that has grown keeps its trained part, and has the `fresh` values beyond that."""
    return {name: _within(fresh[name], own) if name in fresh else own for name, own in saved.items()}


def grown_like(parameter: torch.Tensor, saved: Any) -> Any:
    """A gradient or an optimizer's statistic, with zeros for the new positions, as if they had never been used."""
    if not torch.is_tensor(saved) or saved.ndim != parameter.ndim:
        return saved
    shape = [1 if own == 1 else size for own, size in zip(saved.shape, parameter.shape, strict=True)]
    return saved if list(saved.shape) == shape else _within(saved.new_zeros(shape), saved)


def _within(larger: torch.Tensor, saved: torch.Tensor) -> torch.Tensor:
    """A copy of `larger` that begins with `saved`. It is `saved` itself unless that is the smaller."""
    if not torch.is_tensor(saved) or torch.nn.parameter.is_lazy(larger) or saved.shape == larger.shape:
        return saved
    if saved.ndim != larger.ndim or any(own > size for own, size in zip(saved.shape, larger.shape, strict=True)):
        return saved
    grown = larger.detach().clone()
    grown[tuple(map(slice, saved.shape))] = saved
    return grown
