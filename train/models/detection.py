"""Detectors: torchvision's FCOS on a small backbone, or any of torchvision's by name."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from pipelines.core.errors import HeadraceError, suggest
from train.models.vision import SMALL_CNN, conv_block
from train.settings import Model


def check_detector(config: Model) -> None:
    from torchvision import models

    known = [SMALL_CNN, *(n for n in models.list_models(models.detection) if not n.startswith(("mask", "keypoint")))]
    if config.name not in known:
        raise HeadraceError(
            f"model={config.name} is not one of torchvision's box detectors. {suggest(config.name, known)}"
        )
    if config.name == SMALL_CNN and config.pretrained:
        raise HeadraceError("model=cnn has no pretrained weights. Name a detector, such as fcos_resnet50_fpn.")


def detector(config: Model, facts: Mapping[str, Any]) -> nn.Module:
    """Takes images in 0..1 and normalises them itself. Its class 0 is the background."""
    from torchvision import models

    size = facts["image_size"] if isinstance(facts["image_size"], list) else [facts["image_size"]]
    args: dict[str, Any] = {"num_classes": len(facts["classes"]) + 1}
    if not config.name.startswith("ssd"):  # those resize to a size of their own
        args |= {"min_size": min(size), "max_size": max(size)}
    args |= {"image_mean": facts["mean"], "image_std": facts["std"]} | config.args
    if config.name != SMALL_CNN:
        backbone = "DEFAULT" if config.pretrained else None
        return models.get_model(config.name, weights=None, weights_backbone=backbone, **args)
    width = 64
    small = nn.Sequential(
        *conv_block(3, 16, 2), *conv_block(16, 32, 2), *conv_block(32, width, 2), *conv_block(width, width)
    )
    small.out_channels = width  # type: ignore[assignment]
    anchors = models.detection.anchor_utils.AnchorGenerator(sizes=((8,),), aspect_ratios=((1.0,),))
    return models.detection.FCOS(small, anchor_generator=anchors, **{"score_thresh": 0.05} | args)
