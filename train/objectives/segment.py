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
from headrace.samples.base import IGNORED
from train.models.segmentation import TORCHVISION_SEGMENTERS, segmenter
from train.objectives import confusion
from train.objectives.base import cross_entropy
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
        if not self.config.name.startswith(TORCHVISION_SEGMENTERS):
            super().check_model()

    def build_model(self) -> nn.Module:
        return segmenter(self.config, self.facts)

    def logits(self, model: nn.Module, batch: Tensors) -> torch.Tensor:
        scores = model(*self.inputs(batch))
        if isinstance(scores, Mapping):  # as torchvision's and Hugging Face's models give them
            scores = scores["out" if "out" in scores else "logits"]
        return functional.interpolate(scores.float(), batch["image"].shape[1:3], mode="bilinear")

    def loss(self, model: nn.Module, batch: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        targets = self._targets(batch)
        return cross_entropy(self.logits(model, batch), targets, self._smoothing), (targets != IGNORED).sum()

    def _targets(self, batch: Tensors) -> torch.Tensor:
        mask = batch["mask"]
        return mask.masked_fill((mask == self.facts["ignore"]) | ~batch["valid"][:, None, None], IGNORED)

    def evaluate(self, model: nn.Module, batch: Tensors) -> dict[str, Any]:
        logits, targets = self.logits(model, batch), self._targets(batch)
        counted = targets != IGNORED
        truth, predicted = targets[counted], logits.argmax(dim=1)[counted]
        sums = {"loss": cross_entropy(logits, targets), "pixel_accuracy": (truth == predicted).sum()}
        return sums | {"terms": len(truth), "confusion": confusion.count(truth, predicted, self.num_outputs)}

    def metrics(self, sums: Mapping[str, Any]) -> dict[str, float]:
        means, ignored = super().metrics(sums), self.facts["classes"][self.facts["ignore"] :][:1]
        overlaps = [own["iou"] for own in self.per_class(sums)["classes"] if own["class"] not in ignored]
        return {"loss": means["loss"], "miou": float(np.mean(overlaps or [0]))} | means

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
