"""The user's own model and loss."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from pipelines.core.errors import HeadraceError
from train.settings import Model
from train.tasks.base import Objective, Tensors


class Custom(Objective):
    """`loss(model, batch)` returns a tensor, or a dict of them with a `loss`; the others become metrics.

    Each has a value for every row, and rows that are not valid are then left out; or it is one number, a mean.
    """

    def __init__(self, model: Model, facts: Mapping[str, Any], loss: Callable[..., Any] | None = None) -> None:
        if not (model.target and loss):
            raise HeadraceError(
                f"To train, task={facts['task']} needs your own model._target_ and task.objective.loss._target_. "
                "app.bench runs it without a model."
            )
        super().__init__(model, facts)
        self._loss = loss

    def evaluate(self, model: nn.Module, batch: Tensors) -> dict[str, Any]:
        valid = batch["valid"]
        if not valid.all() and valid.any() and all(value.shape[:1] == valid.shape for value in batch.values()):
            keep = valid.cpu().numpy()  # so that a mean is over the valid rows alone
            batch = {name: value[valid if torch.is_tensor(value) else keep] for name, value in batch.items()}
        result, valid = self._loss(model, batch), batch["valid"]
        sums = {"terms": valid.sum()}
        for name, value in (result if isinstance(result, Mapping) else {"loss": result}).items():
            if not torch.is_tensor(value) or value.shape not in ((), valid.shape):
                raise HeadraceError(f"task.objective.loss must give {name} as a tensor: one value a row, or a mean.")
            if not value.ndim and valid.any() and not valid.all():
                raise HeadraceError(f"task.objective.loss must give {name} for each row, since this batch is padded.")
            sums[name] = value.float()[valid].sum() if value.ndim else value.float() * valid.sum()
        if "loss" not in sums:
            raise HeadraceError("task.objective.loss returned a dict without a `loss`.")
        return sums

    def loss(self, model: nn.Module, batch: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        sums = self.evaluate(model, batch)
        return sums["loss"], sums["terms"]
