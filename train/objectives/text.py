"""Text classification, and what all objectives on text have in common."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from headrace.loader.device import Tensors
from headrace.text.vocabulary import save_tokenizer
from train.models.hub import logits_of
from train.models.text import SMALL_TRANSFORMER, check_text_model, text_model
from train.objectives.base import Objective
from train.objectives.classify import Classifier


def token_inputs(batch: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
    return batch["input_ids"], batch["attention_mask"].long()


def text_logits(model: nn.Module, batch: Tensors) -> torch.Tensor:
    """Calls a model on ids and their mask. The two texts of a pair are told apart for a model that can take that."""
    config = getattr(getattr(model, "module", model), "config", None)
    takes_types = "token_type_ids" in batch and getattr(config, "type_vocab_size", 0) > 1
    types = {"token_type_ids": batch["token_type_ids"]} if takes_types else {}
    ids, mask = token_inputs(batch)
    return logits_of(model(ids, attention_mask=mask, **types))


class OnText(Objective):
    """An objective whose `model.name` is the small transformer or one of Hugging Face's."""

    kind = "SequenceClassification"  # see `text_model`

    def check_model(self) -> None:
        check_text_model(self.config.name, self.facts)

    def build_model(self) -> nn.Module:
        name, pretrained, args = self.config.name, self.config.pretrained, self.config.args
        return text_model(self.kind, name, self.facts, pretrained=pretrained, num_classes=self.num_outputs, **args)

    def export(self, weights: Mapping[str, torch.Tensor], folder: Path) -> None:
        """Saves a Hugging Face model and its tokenizer for `from_pretrained`."""
        if self.config.target or self.config.name == SMALL_TRANSFORMER:
            return
        untrained = copy.copy(self)
        untrained.config = self.config.model_copy(update={"pretrained": False})
        model: Any = untrained.create_model()
        model.load_state_dict(weights)
        if classes := self.facts["classes"]:
            model.config.id2label = dict(enumerate(map(str, classes)))
            model.config.label2id = {label: number for number, label in model.config.id2label.items()}
        model.save_pretrained(folder)
        if self.facts["tokenizer"]:
            save_tokenizer(self.facts["tokenizer"], folder, chat_template=self.facts.get("chat_template"))


class TextClassifier(OnText, Classifier):
    def inputs(self, batch: Tensors) -> tuple[torch.Tensor, ...]:
        return token_inputs(batch)

    def logits(self, model: nn.Module, batch: Tensors) -> torch.Tensor:
        return text_logits(model, batch)
