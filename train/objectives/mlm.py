"""Masked language modelling, judged by its loss."""

from typing import Any

import torch
from torch import nn

from headrace.loader.device import Tensors
from headrace.samples.base import IGNORED
from train.models.text import SMALL_TRANSFORMER
from train.objectives.base import cross_entropy
from train.objectives.text import OnText, text_logits, token_inputs


def _masked(batch: Tensors) -> torch.Tensor:
    """N×L flags of the positions to predict."""
    return (batch["labels"] != IGNORED) & batch["valid"][:, None]


class MaskedLanguageModel(OnText):
    kind = "MaskedLM"

    def evaluate(self, model: nn.Module, batch: Tensors) -> dict[str, Any]:
        """Returns sums over the masked tokens, so that a batch with none adds 0 and not NaN."""
        masked, is_small = _masked(batch), self.config.label == SMALL_TRANSFORMER
        logits = model(*token_inputs(batch), masked) if is_small else text_logits(model, batch)[masked]
        labels = batch["labels"][masked]
        hits = logits.argmax(dim=1) == labels
        return {"loss": cross_entropy(logits, labels), "accuracy": hits.sum(), "terms": masked.sum()}

    def loss(self, model: nn.Module, batch: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        sums = self.evaluate(model, batch)
        return sums["loss"], sums["terms"]

    def traceable(self, model: nn.Module, batch: Tensors) -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
        inputs = token_inputs(batch)
        return model, (*inputs, _masked(batch)) if self.config.label == SMALL_TRANSFORMER else inputs
