"""Detectors: torchvision's FCOS on a small backbone, or any of torchvision's by name."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torchvision import models

from headrace.config.training_settings import Model
from train.models.vision import SMALL_CNN, conv_block, image_sides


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
