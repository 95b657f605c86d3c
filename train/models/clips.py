"""A model of video clips: any image model on each frame, and a convolution along time."""

from collections.abc import Sequence

import torch
from torch import nn

from train.models.hub import logits_of

_WIDTH = 128


class OverFrames(nn.Module):
    """Maps normalised N×T×3×H×W floats to logits. `backbone` gives the features of images of the size `sides`."""

    def __init__(self, backbone: nn.Module, num_classes: int, sides: Sequence[int]) -> None:
        super().__init__()
        with torch.no_grad():
            features = logits_of(backbone.eval()(torch.zeros(1, 3, *sides))).shape[1]
        self.backbone = backbone.train()
        # A mean of the frames alone could not tell a movement from its reverse.
        self.along_time = nn.Sequential(nn.Conv1d(features, _WIDTH, 3, padding=1), nn.ReLU())
        self.head = nn.Linear(_WIDTH, num_classes)

    def forward(self, video: torch.Tensor) -> torch.Tensor:
        features = logits_of(self.backbone(video.flatten(0, 1))).unflatten(0, video.shape[:2])
        return self.head(self.along_time(features.mT).mean(dim=2))
