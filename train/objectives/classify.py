"""Classification by cross-entropy, judged by accuracy."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import torch
from torch import nn
from torch.nn import functional

from headrace.config.command_settings import Predict
from headrace.config.training_settings import Model
from headrace.errors import HeadraceError
from headrace.loader.device import Tensors
from headrace.samples.base import IGNORED
from train.objectives import confusion
from train.objectives.base import as_column, as_lists, cross_entropy
from train.objectives.on_images import OnImages, checked_share, mixed

_TOP = 5


class Classifier(OnImages):
    """Classifies images. Its arguments shape the training loss; validation's is always the plain cross-entropy.

    With `loss="bce"`, each class is a question of yes or no, and a mixed target above `bce_threshold` counts as yes.
    """

    monitor = "accuracy"
    predict_settings: tuple[str, ...] = ("top", "embeddings")

    def __init__(
        self,
        model: Model,
        facts: Mapping[str, Any],
        label_smoothing: float = 0,
        loss: str = "cross_entropy",
        bce_threshold: float = 0,
    ) -> None:
        if loss not in ("cross_entropy", "bce"):
            raise HeadraceError(f"task.objective.loss={loss} must be cross_entropy or bce.")
        if bce_threshold and loss != "bce":
            raise HeadraceError(f"task.objective.bce_threshold={bce_threshold} needs task.objective.loss=bce.")
        self._smoothing, self._is_binary = checked_share(label_smoothing, "label_smoothing"), loss == "bce"
        self._threshold = checked_share(bce_threshold, "bce_threshold")
        super().__init__(model, facts)

    def loss(self, model: nn.Module, batch: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        logits, valid = self.logits(model, batch).float(), batch["valid"]
        if not (self._is_binary or "mix_label" in batch):
            return cross_entropy(logits, batch["label"].masked_fill(~valid, IGNORED), self._smoothing), valid.sum()
        count = logits.shape[1]
        targets = mixed(batch, lambda labels: functional.one_hot(labels.clamp(min=0), count).float())
        targets = targets * (1 - self._smoothing) + self._smoothing / count
        if self._is_binary:
            targets = (targets > self._threshold).float() if self._threshold else targets
            losses = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(dim=1)
        else:
            losses = functional.cross_entropy(logits, targets, reduction="none")
        return (losses * valid).sum(), valid.sum()

    def evaluate(self, model: nn.Module, batch: Tensors) -> dict[str, Any]:
        logits, valid, count = self.logits(model, batch), batch["valid"], len(self.facts["classes"])
        predicted, labels = logits.argmax(dim=1), batch["label"].masked_fill(~valid, IGNORED)
        sums = {"loss": cross_entropy(logits, labels), "accuracy": (predicted == labels).sum()}
        if count > _TOP:
            sums["top5_accuracy"] = (logits.topk(_TOP).indices == labels[:, None]).sum()
        counted = valid & (predicted < count)  # a user's model may have outputs to spare
        return sums | {"terms": valid.sum(), "confusion": confusion.count(labels[counted], predicted[counted], count)}

    def predict(self, model: nn.Module, batch: Tensors, options: Predict) -> dict[str, pa.Array]:
        logits = self.logits(model, batch).float()[:, : len(self.facts["classes"])]
        order = logits.argsort(dim=1, descending=True, stable=True)[:, : options.top]
        scores = (logits.sigmoid() if self._is_binary else logits.softmax(dim=1)).gather(1, order)
        return {
            "prediction": self.labels(order[:, 0].tolist()),
            "score": as_column(scores[:, 0]),
            "top_classes": as_lists(self.labels(order.flatten().tolist()), [order.shape[1]] * len(order)),
            "top_scores": as_column(scores),
        }

    def show(self, model: nn.Module, batch: Tensors) -> tuple[Tensors, list[str]] | None:
        if "image" not in batch:
            return None
        predicted = self.logits(model, batch).argmax(1).tolist()
        return {}, [f"-> {self.facts['classes'][number]}" for number in predicted]
