"""Text classification."""

import torch
from torch import nn

from train.models.hub import logits_of
from train.models.text import check_text_model, text_model
from train.tasks.base import Tensors
from train.tasks.classify import Classifier


def token_inputs(batch: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
    return batch["input_ids"], batch["attention_mask"].long()


class TextClassifier(Classifier):
    def check_model(self) -> None:
        check_text_model(self.config.name, self.facts)

    def build_model(self) -> nn.Module:
        config, num_classes = self.config, len(self.facts["classes"])
        return text_model(config.name, self.facts, pretrained=config.pretrained, num_classes=num_classes, **config.args)

    def inputs(self, batch: Tensors) -> tuple[torch.Tensor, ...]:
        return token_inputs(batch)

    def logits(self, model: nn.Module, batch: Tensors) -> torch.Tensor:
        ids, mask = self.inputs(batch)
        return logits_of(model(ids, attention_mask=mask))
