"""Segmentation models: a light decoder on a small CNN or on any of timm's backbones, or torchvision's by name."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from headrace.config.training_settings import Model
from train.models.hub import from_hub
from train.models.vision import SMALL_CNN, conv_block, timm_model, timm_name

TORCHVISION_SEGMENTERS = ("fcn_", "deeplabv3_", "lraspp_")  # how their names begin


class SmallBackbone(nn.Module):
    """Gives features at 1/2, 1/4, 1/8 and 1/16 of the image's size."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.widths = [width, 2 * width, 4 * width, 8 * width]
        self.stages = nn.ModuleList(
            nn.Sequential(*conv_block(inputs, outputs, stride=2), *conv_block(outputs, outputs))
            for inputs, outputs in zip([3, *self.widths], self.widths, strict=False)
        )

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        return [images := stage(images) for stage in self.stages]


class Pyramid(nn.Module):
    """Adds up a backbone's features from the coarsest to the finest, and scores each pixel: N×C×H×W."""

    def __init__(self, backbone: nn.Module, widths: Sequence[int], num_classes: int, width: int) -> None:
        super().__init__()
        self.backbone, self.sides = backbone, nn.ModuleList(nn.Conv2d(own, width, 1) for own in widths)
        self.head = nn.Sequential(*conv_block(width, width), nn.Conv2d(width, num_classes, 1))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        *finer, total = [side(own) for side, own in zip(self.sides, self.backbone(images), strict=True)]
        for features in reversed(finer):
            total = features + functional.interpolate(total, features.shape[2:], mode="bilinear")
        return functional.interpolate(self.head(total), images.shape[2:], mode="bilinear")


def segmenter(config: Model, facts: Mapping[str, Any]) -> nn.Module:
    name, num_classes = timm_name(config.name), len(facts["classes"])
    if name == SMALL_CNN:
        small = SmallBackbone(**config.args)
        return Pyramid(small, small.widths, num_classes, small.widths[1])
    if name is None:
        options = {"num_labels": num_classes} | config.args
        return from_hub("AutoModelForSemanticSegmentation", config.name, facts, pretrained=config.pretrained, **options)
    if name.startswith(TORCHVISION_SEGMENTERS):
        from torchvision import models

        weights = "DEFAULT" if config.pretrained else None
        return models.get_model(name, weights=None, weights_backbone=weights, num_classes=num_classes, **config.args)
    backbone = timm_model(name, config, facts, features_only=True)
    widths = backbone.feature_info.channels()
    return Pyramid(backbone, widths, num_classes, max(64, widths[0]))
