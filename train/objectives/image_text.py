"""Classification from an image and a text, by adding the logits of an image model and a text model."""

import torch
from torch import nn

from headrace.loader.device import Tensors
from train.models.hub import logits_of
from train.models.text import check_text_model, text_model
from train.objectives.classify import Classifier
from train.objectives.text import token_inputs


class SummedLogits(nn.Module):
    def __init__(self, image: nn.Module, text: nn.Module) -> None:
        super().__init__()
        self.image, self.text = image, text

    def forward(self, image: torch.Tensor, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return logits_of(self.image(image)) + logits_of(self.text(input_ids, attention_mask=attention_mask))


class CatalogueClassifier(Classifier):
    """Classifies rows that have an image and a text. `model.name` is the image model, `model.text` the text model."""

    predict_settings = ("top",)

    def check_model(self) -> None:
        super().check_model()
        check_text_model(self.config.text, self.facts)

    def build_model(self) -> nn.Module:
        config, num_classes = self.config, len(self.facts["classes"])
        text = text_model(config.text, self.facts, pretrained=config.pretrained, num_classes=num_classes)
        return SummedLogits(super().build_model(), text)

    def inputs(self, batch: Tensors) -> tuple[torch.Tensor, ...]:
        return *super().inputs(batch), *token_inputs(batch)
