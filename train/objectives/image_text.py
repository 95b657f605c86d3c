"""Classification from an image and a text, by adding the logits of an image model and a text model."""

import torch
from torch import nn

from headrace.loader.device import Tensors
from train.models.hub import logits_of
from train.models.text import check_text_model, text_model
from train.objectives.classify import Classifier
from train.objectives.on_images import OnImages
from train.objectives.text import token_inputs


class SummedLogits(nn.Module):
    def __init__(self, image: nn.Module, text: nn.Module) -> None:
        super().__init__()
        self.image, self.text = image, text

    def forward(self, image: torch.Tensor, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return logits_of(self.image(image)) + logits_of(self.text(input_ids, attention_mask=attention_mask))


class OnImagesAndTexts(OnImages):
    """An objective with two models: `model.name` for each row's image, and `model.text` for its text."""

    uses_text_model = True
    joined: type[nn.Module]  # makes one model of the two

    def check_model(self) -> None:
        super().check_model()
        check_text_model(self.config.text, self.facts)

    def build_model(self) -> nn.Module:
        """The text model is built first. The order decides what each draws from the seed."""
        name, pretrained, outputs = self.config.text, self.config.pretrained, self.num_outputs
        text = text_model("SequenceClassification", name, self.facts, pretrained=pretrained, num_classes=outputs)
        return self.joined(super().build_model(), text)

    def inputs(self, batch: Tensors) -> tuple[torch.Tensor, ...]:
        return *super().inputs(batch), *token_inputs(batch)


class CatalogueClassifier(OnImagesAndTexts, Classifier):
    predict_settings = ("top",)
    joined = SummedLogits
