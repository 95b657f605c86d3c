"""Classification by cross-entropy, judged by accuracy."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from headrace.loader.device import Tensors
from headrace.loader.images import Normalizer
from train.models.hub import logits_of
from train.models.vision import check_image_model, image_model
from train.objectives.base import Objective


class Classifier(Objective):
    """Classifies images. A subclass for other inputs overrides the model's methods and `inputs`."""

    monitor = "accuracy"

    def check_model(self) -> None:
        check_image_model(self.config)

    def build_model(self) -> nn.Module:
        return image_model(self.config, self.facts)

    def inputs(self, batch: Tensors) -> tuple[torch.Tensor, ...]:
        """Returns the model's positional arguments for a batch."""
        return (Normalizer(self.facts["mean"], self.facts["std"])(batch["image"]),)

    def logits(self, model: nn.Module, batch: Tensors) -> torch.Tensor:
        return logits_of(model(*self.inputs(batch)))

    def loss(self, model: nn.Module, batch: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        return _cross_entropy(self.logits(model, batch), batch), batch["valid"].sum()

    def evaluate(self, model: nn.Module, batch: Tensors) -> dict[str, Any]:
        logits = self.logits(model, batch)
        correct = (logits.argmax(dim=1) == batch["label"]) & batch["valid"]
        return {"loss": _cross_entropy(logits, batch), "accuracy": correct.sum(), "terms": batch["valid"].sum()}

    def show(self, model: nn.Module, batch: Tensors) -> tuple[Tensors, list[str]] | None:
        if "image" not in batch:
            return None
        predicted = self.logits(model, batch).argmax(1).tolist()
        return {}, [f"-> {self.facts['classes'][number]}" for number in predicted]

    def traceable(self, model: nn.Module, batch: Tensors) -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
        return model, self.inputs(batch)


def _cross_entropy(logits: torch.Tensor, batch: Tensors) -> torch.Tensor:
    """Sums the loss over the valid rows."""
    labels = batch["label"].masked_fill(~batch["valid"], -1)
    return functional.cross_entropy(logits.float(), labels, ignore_index=-1, reduction="sum")
