"""Classification by cross-entropy, judged by accuracy."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from train.device import Normalizer
from train.models import check_image_model, image_model
from train.settings import Model
from train.tasks.base import Objective, Tensors


class Classifier(Objective):
    def __init__(self, model: Model, facts: Mapping[str, Any]) -> None:
        super().__init__(model, facts)
        check_image_model(model)
        self.normalize = Normalizer(facts["mean"], facts["std"])

    def build_model(self) -> nn.Module:
        return image_model(self.config, num_classes=len(self.facts["classes"]), image_size=self.facts["image_size"])

    def logits(self, model: nn.Module, batch: Tensors) -> torch.Tensor:
        return model(self.normalize(batch["image"]))

    def loss(self, model: nn.Module, batch: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        return _cross_entropy(self.logits(model, batch), batch), batch["valid"].sum()

    def evaluate(self, model: nn.Module, batch: Tensors) -> dict[str, Any]:
        logits = self.logits(model, batch)
        correct = (logits.argmax(dim=1) == batch["label"]) & batch["valid"]
        return {"loss": _cross_entropy(logits, batch), "accuracy": correct.sum(), "terms": batch["valid"].sum()}


def _cross_entropy(logits: torch.Tensor, batch: Tensors) -> torch.Tensor:
    labels = batch["label"].masked_fill(~batch["valid"], -1)
    return functional.cross_entropy(logits.float(), labels, ignore_index=-1, reduction="sum")
