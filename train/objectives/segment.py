"""Semantic segmentation by cross-entropy over the pixels, judged by the mean intersection over union."""

from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np
import pyarrow as pa
import torch
from torch import nn
from torch.nn import functional

from headrace.config.command_settings import Predict
from headrace.config.training_settings import Model
from headrace.loader.device import Tensors
from train.models.segmentation import check_segmenter, segmenter
from train.objectives import confusion
from train.objectives.on_images import OnImages, checked_share

_RESIZED_VALUES = 2**26  # of one image's scores at a time


class Segmenter(OnImages):
    """The model gives N×C×h×w scores, which are resized to the image. Validation counts the output's pixels."""

    monitor = "miou"
    predicts_positions = True

    def __init__(self, model: Model, facts: Mapping[str, Any], label_smoothing: float = 0) -> None:
        self._smoothing = checked_share(label_smoothing, "label_smoothing")
        super().__init__(model, facts)

    def check_model(self) -> None:
        check_segmenter(self.config)

    def build_model(self) -> nn.Module:
        return segmenter(self.config, self.facts)

    def logits(self, model: nn.Module, batch: Tensors) -> torch.Tensor:
        scores = model(*self.inputs(batch))
        if isinstance(scores, Mapping):  # as torchvision's and Hugging Face's models give them
            scores = scores["out" if "out" in scores else "logits"]
        return functional.interpolate(scores.float(), batch["image"].shape[1:3], mode="bilinear")

    def _counted(self, batch: Tensors) -> torch.Tensor:
        return (batch["mask"] != self.facts["ignore"]) & batch["valid"][:, None, None]

    def _loss(self, logits: torch.Tensor, batch: Tensors, smoothing: float) -> tuple[torch.Tensor, torch.Tensor]:
        counted = self._counted(batch)
        targets = batch["mask"].masked_fill(~counted, -1)
        total = functional.cross_entropy(logits, targets, ignore_index=-1, reduction="sum", label_smoothing=smoothing)
        return total, counted.sum()

    def loss(self, model: nn.Module, batch: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        return self._loss(self.logits(model, batch), batch, self._smoothing)

    def evaluate(self, model: nn.Module, batch: Tensors) -> dict[str, Any]:
        logits, counted = self.logits(model, batch), self._counted(batch)
        total, pixels = self._loss(logits, batch, 0)
        pairs = confusion.count(batch["mask"][counted], logits.argmax(dim=1)[counted], self.num_outputs)
        return {"loss": total, "terms": pixels, "confusion": pairs}

    def metrics(self, sums: Mapping[str, Any]) -> dict[str, float]:
        pixels, ignored = max(1, sums["terms"]), self.facts["classes"][self.facts["ignore"] :][:1]
        overlaps = [own["iou"] for own in self.per_class(sums)["classes"] if own["class"] not in ignored]
        right = sum(count for (truth, predicted), count in sums["confusion"].items() if truth == predicted)
        return {
            "loss": sums["loss"] / pixels,
            "miou": float(np.mean(overlaps or [0])),
            "pixel_accuracy": right / pixels,
        }

    def per_class(self, sums: Mapping[str, Any]) -> dict[str, Any]:
        return confusion.report(sums["confusion"], self.facts["classes"])

    def predict(self, model: nn.Module, batch: Tensors, options: Predict) -> dict[str, pa.Array]:
        rows = zip(self.logits(model, batch), batch["frame"], batch["stored_size"].tolist(), strict=True)
        masks = [self._stored_mask(scores, frame, *np.maximum(size, 1).tolist()) for scores, frame, size in rows]
        return {"prediction": pa.array([cv2.imencode(".png", mask)[1].tobytes() for mask in masks], pa.large_binary())}

    def _stored_mask(self, scores: torch.Tensor, frame: torch.Tensor, height: int, width: int) -> np.ndarray:
        """The class of each of the stored image's pixels. Those that the model did not see are `ignore`."""
        # `grid_sample` counts from −1 to 1 across the scores.
        ends = frame.view(2, 2).float() / frame.new_tensor(scores.shape[:0:-1]).float() * 2 - 1
        xs, ys = (
            ends[0, axis].lerp(ends[1, axis], (torch.arange(side, device=ends.device) + 0.5) / side)
            for axis, side in enumerate((width, height))
        )
        strips = []
        for own_ys in ys.split(max(1, _RESIZED_VALUES // (width * len(scores)))):
            grid = torch.stack(torch.meshgrid(xs, own_ys, indexing="xy"), dim=2)
            resized = functional.grid_sample(scores[None], grid[None], padding_mode="border", align_corners=False)[0]
            strips.append(resized.max(dim=0).indices.masked_fill((grid.abs() > 1).any(dim=2), self.facts["ignore"]))
        return torch.cat(strips).cpu().numpy().astype(np.min_scalar_type(max(len(scores) - 1, self.facts["ignore"])))

    def show(self, model: nn.Module, batch: Tensors) -> tuple[Tensors, None]:
        return {"mask": self.logits(model, batch).argmax(dim=1)}, None
