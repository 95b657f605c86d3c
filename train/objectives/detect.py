"""Object detection with torchvision's detectors, judged by COCO's mean average precision."""

from collections.abc import Mapping
from contextlib import redirect_stdout
from io import StringIO
from typing import Any

import pyarrow as pa
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torchvision import models

from headrace.config.command_settings import Predict
from headrace.config.extras import require
from headrace.config.training_settings import Model
from headrace.errors import HeadraceError, suggest
from headrace.images.boxes import NO_BOX
from headrace.loader.device import Tensors
from train.models.vision import SMALL_CNN, conv_block, image_sides
from train.objectives.base import Objective, as_column, as_lists

_LEAST_SCORE = 0.05
_SHOWN_SCORE = 0.3  # a predicted box is drawn only if it scores more


def detector(config: Model, facts: Mapping[str, Any]) -> nn.Module:
    """Builds a detector, which takes images in 0..1 and normalises them itself. Its class 0 is the background."""
    args: dict[str, Any] = {"num_classes": len(facts["classes"]) + 1}
    if not config.name.startswith("ssd"):  # SSD models resize to a fixed size of their own
        args |= {"min_size": min(image_sides(facts)), "max_size": max(image_sides(facts))}
    args |= {"image_mean": facts["mean"], "image_std": facts["std"]} | config.args
    if config.name != SMALL_CNN:
        backbone_weights = "DEFAULT" if config.pretrained else None
        return models.get_model(config.name, weights=None, weights_backbone=backbone_weights, **args)
    width = 64
    backbone = nn.Sequential(
        *conv_block(3, 16, 2), *conv_block(16, 32, 2), *conv_block(32, width, 2), *conv_block(width, width)
    )
    backbone.out_channels = width  # type: ignore[assignment]
    anchors = models.detection.anchor_utils.AnchorGenerator(sizes=((8,),), aspect_ratios=((1.0,),))
    return models.detection.FCOS(backbone, anchor_generator=anchors, **{"score_thresh": 0.05} | args)


def _images(batch: Tensors) -> torch.Tensor:
    """Converts uint8 N×H×W×3 images to N×3×H×W floats in 0..1."""
    return batch["image"].permute(0, 3, 1, 2).float().div_(255)


def _targets(boxes: torch.Tensor, labels: torch.Tensor) -> list[dict[str, torch.Tensor]]:
    """Returns each row's boxes and labels in torchvision's form, without the padding.

    torchvision keeps class 0 for the background, and refuses a box that rounding has flattened.
    """
    kept = (labels != NO_BOX) & (boxes[..., 2:] > boxes[..., :2]).all(dim=2)
    return [{"boxes": boxes[row, keep], "labels": labels[row, keep] + 1} for row, keep in enumerate(kept)]


def _coco_records(row_id: int, row: Mapping[str, torch.Tensor], *, is_crowd: bool = False) -> list[dict[str, Any]]:
    """Converts one row's true or predicted boxes to COCO annotations."""
    scores = row["scores"].tolist() if "scores" in row else [1.0] * len(row["labels"])
    records = []
    for (x, y, right, bottom), label, score in zip(row["boxes"].tolist(), row["labels"].tolist(), scores, strict=True):
        width, height = right - x, bottom - y
        record = {"image_id": row_id, "category_id": label, "score": score, "iscrowd": int(is_crowd)}
        records.append(record | {"bbox": [x, y, width, height], "area": width * height})
    return records


class Detector(Objective):
    """Trains a detector with torchvision's interface, which returns its own losses in training mode."""

    monitor = "map"
    predict_settings = ("min_score",)
    predicts_positions = model_normalises = has_background_class = pretrained_changes_layers = True

    def __init__(self, model: Model, facts: Mapping[str, Any]) -> None:
        require("pycocotools", "task=detect")
        super().__init__(model, facts)

    def check_model(self) -> None:
        name, detectors = self.config.name, models.list_models(models.detection)
        known = [SMALL_CNN, *(own for own in detectors if not own.startswith(("mask", "keypoint")))]
        if name not in known:
            raise HeadraceError(f"model={name} is not one of torchvision's box detectors. {suggest(name, known)}")
        if name == SMALL_CNN and self.config.pretrained:
            raise HeadraceError("model=cnn has no pretrained weights. Name a detector, such as fcos_resnet50_fpn.")

    def build_model(self) -> nn.Module:
        return detector(self.config, self.facts)

    def loss(self, model: nn.Module, batch: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        """Gives the model only the valid rows, since a detector averages its losses over all that it is given."""
        valid, count = batch["valid"], batch["valid"].sum()
        used = valid if count else ~valid  # with no valid row the model still runs, and its loss is multiplied by 0
        rows = {name: batch[name][used] for name in ("image", "boxes", "box_labels")}
        return sum(model(list(_images(rows)), _targets(rows["boxes"], rows["box_labels"])).values()) * count, count

    def evaluate(self, model: nn.Module, batch: Tensors) -> dict[str, Any]:
        """Returns lists of row ids, true boxes and predicted boxes, which validation's `+` concatenates."""
        sums: dict[str, list[Any]] = {"images": [], "truth": [], "found": []}
        truths, predictions = _targets(batch["boxes"], batch["box_labels"]), model(list(_images(batch)))
        ignored = _targets(batch["ignored_boxes"], batch["ignored_labels"]) if "ignored_boxes" in batch else []
        for row, (row_id, valid) in enumerate(zip(batch["row_id"].tolist(), batch["valid"].tolist(), strict=True)):
            if valid:
                sums["images"].append(row_id)
                sums["truth"] += _coco_records(row_id, truths[row])
                sums["truth"] += _coco_records(row_id, ignored[row], is_crowd=True) if ignored else []
                sums["found"] += _coco_records(row_id, predictions[row])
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

        if all(record["iscrowd"] for record in sums["truth"]):
            return {"map": 0.0, "map_50": 0.0}
        with redirect_stdout(StringIO()):
            scoring = COCOeval(dataset(sums["truth"]), dataset(sums["found"]), "bbox")
            scoring.evaluate()
            scoring.accumulate()
            scoring.summarize()
        return {"map": float(scoring.stats[0]), "map_50": float(scoring.stats[1])}

    def predict(self, model: nn.Module, batch: Tensors, options: Predict) -> dict[str, pa.Array]:
        least, rows = _LEAST_SCORE if options.min_score is None else options.min_score, []
        for found, frame, size in zip(model(list(_images(batch))), batch["frame"], batch["stored_size"], strict=True):
            (origin, end), extent = frame.view(2, 2), size.flip(0)
            shares = (found["boxes"].view(-1, 2, 2) - origin) / (end - origin)  # of the stored image's sides
            corners = shares.clamp(0, 1).sort(dim=1).values * extent
            kept = (found["scores"] > least) & (found["labels"] > 0) & (corners[:, 1] > corners[:, 0]).all(dim=1)
            rows.append((found["labels"][kept] - 1, found["scores"][kept], corners[kept].flatten()))
        labels, scores, numbers = map(torch.cat, zip(*rows, strict=True))
        fields = [self.labels(labels.tolist()), as_column(scores), as_lists(as_column(numbers), [4] * len(labels))]
        boxes = pa.StructArray.from_arrays(fields, ["label", "score", "box"])
        return {"prediction": as_lists(boxes, [len(own[0]) for own in rows])}

    def show(self, model: nn.Module, batch: Tensors) -> tuple[Tensors, None]:
        predicted = model(list(_images(batch)))
        boxes = [row["boxes"][row["scores"] > _SHOWN_SCORE].float() for row in predicted]
        labels = [row["labels"][row["scores"] > _SHOWN_SCORE] - 1 for row in predicted]
        return {"boxes": pad_sequence(boxes, True), "box_labels": pad_sequence(labels, True, NO_BOX)}, None

    def traceable(self, model: nn.Module, batch: Tensors) -> tuple[nn.Module, tuple[torch.Tensor, ...]] | None:
        """Offers only the backbone, since the rest of a detector's graph depends on the data."""
        backbone = getattr(model, "backbone", None)
        return (backbone, (_images(batch)[:1],)) if backbone is not None else None
