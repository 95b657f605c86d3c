"""What a task provides to train a model on its batches."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from train.settings import Model

Tensors = dict[str, Any]  # a batch on the device; columns that are not numbers stay NumPy arrays


class Objective(ABC):
    """The model half of a task. `facts` are those of its data half, and `classes`."""

    def __init__(self, model: Model, facts: Mapping[str, Any]) -> None:
        self.config, self.facts = model, facts

    @abstractmethod
    def build_model(self) -> nn.Module: ...

    @abstractmethod
    def loss(self, model: nn.Module, batch: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss summed over the batch's valid rows, and the number of terms in that sum."""

    def evaluate(self, model: nn.Module, batch: Tensors) -> dict[str, Any]:
        """Sums over the valid rows. They are added up, with `+`, over all batches and ranks."""
        total, count = self.loss(model, batch)
        return {"loss": total, "terms": count}

    def metrics(self, sums: Mapping[str, Any]) -> dict[str, float]:
        return {name: float(value) / max(1, int(sums["terms"])) for name, value in sums.items() if name != "terms"}
