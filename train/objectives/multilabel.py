"""Any number of classes for each image, by binary cross-entropy, judged by mean average precision."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import nn
from torch.nn import functional

from headrace.config.command_settings import Predict
from headrace.images.contact_sheet import label_text
from headrace.loader.device import Tensors
from train.objectives import confusion
from train.objectives.base import as_column, as_lists
from train.objectives.on_images import OnImages, mixed

_YES = 0.5  # the score above which a class counts as predicted


def _average_precision(scores: np.ndarray, truth: np.ndarray) -> float:
    """The mean, over the true rows, of the precision among all rows that score at least as much."""
    every, true = np.sort(scores), np.sort(scores[truth])
    return float(np.mean((len(true) - np.searchsorted(true, true)) / (len(every) - np.searchsorted(every, true))))


class Tagger(OnImages):
    monitor = "map"
    predict_settings = ("min_score", "embeddings")

    def _loss(self, logits: torch.Tensor, batch: Tensors) -> torch.Tensor:
        losses = functional.binary_cross_entropy_with_logits(logits.float(), mixed(batch), reduction="none")
        return (losses.mean(dim=1) * batch["valid"]).sum()

    def loss(self, model: nn.Module, batch: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        return self._loss(self.logits(model, batch), batch), batch["valid"].sum()

    def evaluate(self, model: nn.Module, batch: Tensors) -> dict[str, Any]:
        logits, valid = self.logits(model, batch), batch["valid"]
        scores, truth = logits.float().sigmoid()[valid].cpu().numpy(), batch["label"][valid].bool().cpu().numpy()
        return {"loss": self._loss(logits, batch), "terms": valid.sum(), "scores": [scores], "truth": [truth]}

    def metrics(self, sums: Mapping[str, Any]) -> dict[str, float]:
        said, truth = np.concatenate(sums["scores"]) > _YES, np.concatenate(sums["truth"])
        precisions = [own["average_precision"] for own in self.per_class(sums)["classes"] if own["count"]]
        return {
            "loss": sums["loss"] / max(1, sums["terms"]),
            "map": float(np.mean(precisions or [0])),
            "f1": float(2 * (said & truth).sum() / max(1, said.sum() + truth.sum())),
        }

    def per_class(self, sums: Mapping[str, Any]) -> dict[str, Any]:
        each, columns = [], (np.concatenate(sums["scores"]).T, np.concatenate(sums["truth"]).T)
        for label, scores, truth in zip(self.facts["classes"], *columns, strict=True):
            if (said := scores > _YES).any() or truth.any():
                hits, true, predicted = np.sum([said & truth, truth, said], axis=1).tolist()
                figures = confusion.figures(label, hits=hits, true=true, predicted=predicted)
                each.append(figures | {"average_precision": _average_precision(scores, truth) if true else None})
        return {"classes": each}

    def predict(self, model: nn.Module, batch: Tensors, options: Predict) -> dict[str, pa.Array]:
        scores, order = self.logits(model, batch).float().sigmoid().sort(dim=1, descending=True, stable=True)
        kept = scores > (_YES if options.min_score is None else options.min_score)
        lengths = kept.sum(dim=1).tolist()
        return {
            "prediction": as_lists(self.labels(order[kept].tolist()), lengths),
            "scores": as_lists(as_column(scores[kept]), lengths),
        }

    def show(self, model: nn.Module, batch: Tensors) -> tuple[Tensors, list[str]]:
        flags = (self.logits(model, batch) > 0).cpu().numpy()
        return {}, [f"-> {label_text(own, self.facts['classes'])}" for own in flags]
