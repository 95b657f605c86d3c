"""Trains the user's own model with the user's own loss."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from headrace.config.training_settings import Model
from headrace.errors import HeadraceError
from headrace.loader.device import Tensors
from train.objectives.base import Objective


class Custom(Objective):
    """An objective made of the user's `model._target_` and a function `loss(model, batch)`.

    The function returns a tensor, or a dict of tensors in which `loss` is trained on and the others become metrics.
    Each tensor holds either one number, a mean, or a value for every row, of which only the valid ones count.
    """

    def __init__(self, model: Model, facts: Mapping[str, Any], loss: Callable[..., Any] | None = None) -> None:
        if not (model.target and loss):
            raise HeadraceError(
                f"To train, task={facts['task']} needs your own model._target_ and task.objective.loss._target_. "
                "`headrace bench` runs it without a model."
            )
        super().__init__(model, facts)
        self._loss = loss

    def evaluate(self, model: nn.Module, batch: Tensors) -> dict[str, Any]:
        batch = _without_invalid_rows(batch)
        result, valid = self._loss(model, batch), batch["valid"]
        values = result if isinstance(result, Mapping) else {"loss": result}
        sums = {"terms": valid.sum()}
        for name, value in values.items():
            if not torch.is_tensor(value) or value.shape not in ((), valid.shape):
                raise HeadraceError(f"task.objective.loss must give {name} as a tensor: one value a row, or a mean.")
            is_mean = value.ndim == 0
            if is_mean and valid.any() and not valid.all():
                raise HeadraceError(f"task.objective.loss must give {name} for each row, since this batch is padded.")
            sums[name] = value.float() * valid.sum() if is_mean else value.float()[valid].sum()
        if "loss" not in sums:
            raise HeadraceError("task.objective.loss returned a dict without a `loss`.")
        return sums

    def loss(self, model: nn.Module, batch: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        sums = self.evaluate(model, batch)
        return sums["loss"], sums["terms"]


def _without_invalid_rows(batch: Tensors) -> Tensors:
    """Drops the rows that are not valid, so that a mean is over the valid ones alone.

    The batch stays whole if no row would be left, or if any of its arrays does not have one entry for each row.
    """
    valid = batch["valid"]
    if valid.all() or not valid.any() or any(getattr(own, "shape", ())[:1] != valid.shape for own in batch.values()):
        return batch
    valid_in_numpy = valid.cpu().numpy()
    return {name: value[valid if torch.is_tensor(value) else valid_in_numpy] for name, value in batch.items()}
