"""Object detection with torchvision's detectors, judged by COCO's mean average precision."""

from collections.abc import Mapping
from contextlib import redirect_stdout
from io import StringIO
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from pipelines.extras import require
from pipelines.images.objects import NO_BOX
from train.models.detection import check_detector, detector
from train.settings import Model
from train.tasks.base import Objective, Tensors

_SHOWN_SCORE = 0.3


def _images(batch: Tensors) -> torch.Tensor:
    return batch["image"].permute(0, 3, 1, 2).float().div_(255)


def _targets(batch: Tensors) -> list[dict[str, torch.Tensor]]:
    """torchvision keeps class 0 for the background, and refuses a box that rounding has flattened."""
    kept = (batch["box_labels"] != NO_BOX) & (batch["boxes"][..., 2:] > batch["boxes"][..., :2]).all(dim=2)
    rows = zip(batch["boxes"], batch["box_labels"], kept, strict=True)
    return [{"boxes": boxes[keep], "labels": labels[keep] + 1} for boxes, labels, keep in rows]


def _records(row_id: int, found: Mapping[str, torch.Tensor]) -> list[dict[str, Any]]:
    """In COCO's form."""
    scores = found["scores"].tolist() if "scores" in found else [1.0] * len(found["labels"])
    return [
        {"image_id": row_id, "category_id": label, "score": score, "iscrowd": 0}
        | {"bbox": [x, y, right - x, bottom - y], "area": (right - x) * (bottom - y)}
        for (x, y, right, bottom), label, score in zip(
            found["boxes"].tolist(), found["labels"].tolist(), scores, strict=True
        )
    ]


class Detector(Objective):
    monitor = "map"

    def __init__(self, model: Model, facts: Mapping[str, Any]) -> None:
        require("pycocotools", "task=detect")
        super().__init__(model, facts)

    def check_model(self) -> None:
        check_detector(self.config)

    def build_model(self) -> nn.Module:
        return detector(self.config, self.facts)

    def loss(self, model: nn.Module, batch: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        """A detector averages over all that it is given, so rows that are not valid stay out."""
        valid, count = batch["valid"], batch["valid"].sum()
        rows = {name: batch[name][valid if count else ~valid] for name in ("image", "boxes", "box_labels")}
        return sum(model(list(_images(rows)), _targets(rows)).values()) * count, count

    def evaluate(self, model: nn.Module, batch: Tensors) -> dict[str, Any]:
        sums: dict[str, list[Any]] = {"images": [], "truth": [], "found": []}
        rows = zip(batch["row_id"].tolist(), batch["valid"], _targets(batch), model(list(_images(batch))), strict=True)
        for row_id, valid, truth, found in rows:
            if valid:
                sums["images"].append(row_id)
                sums["truth"] += _records(row_id, truth)
                sums["found"] += _records(row_id, found)
        return sums

    def metrics(self, sums: Mapping[str, Any]) -> dict[str, float]:
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval

        def dataset(records: list[dict[str, Any]]) -> Any:
            coco = COCO()
            coco.dataset = {
                "images": [{"id": row_id} for row_id in sums["images"]],
                "categories": [{"id": label} for label in sorted({record["category_id"] for record in sums["truth"]})],
                "annotations": [record | {"id": number} for number, record in enumerate(records, 1)],
            }
            coco.createIndex()
            return coco

        if not sums["truth"]:
            return {"map": 0.0, "map_50": 0.0}
        with redirect_stdout(StringIO()):
            scoring = COCOeval(dataset(sums["truth"]), dataset(sums["found"]), "bbox")
            scoring.evaluate()
            scoring.accumulate()
            scoring.summarize()
        return {"map": float(scoring.stats[0]), "map_50": float(scoring.stats[1])}

    def show(self, model: nn.Module, batch: Tensors) -> tuple[Tensors, None]:
        found = model(list(_images(batch)))
        boxes = [row["boxes"][row["scores"] > _SHOWN_SCORE].float() for row in found]
        labels = [row["labels"][row["scores"] > _SHOWN_SCORE] - 1 for row in found]
        return {"boxes": pad_sequence(boxes, True), "box_labels": pad_sequence(labels, True, NO_BOX)}, None

    def traceable(self, model: nn.Module, batch: Tensors) -> tuple[nn.Module, tuple[torch.Tensor, ...]] | None:
        """Only the backbone: the rest of a detector depends on the data."""
        backbone = getattr(model, "backbone", None)
        return (backbone, (_images(batch)[:1],)) if backbone is not None else None
