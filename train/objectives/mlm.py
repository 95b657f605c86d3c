"""Masked language modelling, judged by its loss."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from headrace.loader.device import Tensors
from headrace.samples.packed import IGNORED
from train.models.text import SMALL_TRANSFORMER, text_model
from train.objectives.text import OnText, text_logits, token_inputs


class MaskedLanguageModel(OnText):
    def build_model(self) -> nn.Module:
        config = self.config
        return text_model(config.name, self.facts, pretrained=config.pretrained, num_classes=None, **config.args)

    def _inputs(self, batch: Tensors) -> tuple[torch.Tensor, ...]:
        """Returns the token ids, the attention mask, and an N×L mask of the positions to predict."""
        to_predict = (batch["labels"] != IGNORED) & batch["valid"][:, None]
        return *token_inputs(batch), to_predict

    def evaluate(self, model: nn.Module, batch: Tensors) -> dict[str, Any]:
        """Returns sums over the masked tokens, so that a batch with none adds 0 and not NaN."""
        ids, mask, to_predict = self._inputs(batch)
        if self.config.label == SMALL_TRANSFORMER:
            logits = model(ids, mask, to_predict)
        else:
            logits = text_logits(model, (ids, mask), batch)[to_predict]
        labels = batch["labels"][to_predict]
        loss = functional.cross_entropy(logits.float(), labels, reduction="sum")
        return {"loss": loss, "accuracy": (logits.argmax(dim=1) == labels).sum(), "terms": to_predict.sum()}

    def loss(self, model: nn.Module, batch: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        sums = self.evaluate(model, batch)
        return sums["loss"], sums["terms"]

    def traceable(self, model: nn.Module, batch: Tensors) -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
        inputs = self._inputs(batch) if self.config.label == SMALL_TRANSFORMER else token_inputs(batch)
        return model, inputs
