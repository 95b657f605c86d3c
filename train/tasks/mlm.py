"""Masked language modelling, judged by its loss."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from pipelines.tasks.mlm import NOT_MASKED
from train.models.hub import logits_of
from train.models.text import SMALL_TRANSFORMER, check_text_model, text_model
from train.tasks.base import Objective, Tensors
from train.tasks.text import token_inputs


class MaskedLanguageModel(Objective):
    def check_model(self) -> None:
        check_text_model(self.config.name, self.facts)

    def build_model(self) -> nn.Module:
        config = self.config
        return text_model(config.name, self.facts, pretrained=config.pretrained, num_classes=None, **config.args)

    def _inputs(self, batch: Tensors) -> tuple[torch.Tensor, ...]:
        asked = (batch["labels"] != NOT_MASKED) & batch["valid"][:, None]
        return *token_inputs(batch), asked

    def evaluate(self, model: nn.Module, batch: Tensors) -> dict[str, Any]:
        """Sums, so that a batch with no masked token adds 0 and not NaN."""
        ids, mask, asked = self._inputs(batch)
        is_ours = self.config.label == SMALL_TRANSFORMER
        logits = model(ids, mask, asked) if is_ours else logits_of(model(ids, attention_mask=mask))[asked]
        labels = batch["labels"][asked]
        loss = functional.cross_entropy(logits.float(), labels, reduction="sum")
        return {"loss": loss, "accuracy": (logits.argmax(dim=1) == labels).sum(), "terms": asked.sum()}

    def loss(self, model: nn.Module, batch: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        sums = self.evaluate(model, batch)
        return sums["loss"], sums["terms"]

    def traceable(self, model: nn.Module, batch: Tensors) -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
        return model, self._inputs(batch) if self.config.label == SMALL_TRANSFORMER else token_inputs(batch)
