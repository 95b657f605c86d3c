"""Models that embed two views of one thing close together: two crops of an image, or an image and its caption."""

import math
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from train.models.hub import logits_of

EMBEDDING_WIDTH = 128
_MOST_SCALE = 100


class Projected(nn.Module):
    """Gives an image's features. Given several views, it gives for each the projection on which SimCLR trains."""

    def __init__(self, backbone: nn.Module, image_size: int | list[int]) -> None:
        super().__init__()
        with torch.no_grad():
            width = logits_of(backbone.eval()(torch.zeros(1, 3, *np.broadcast_to(image_size, 2)))).shape[1]
        self.backbone = backbone.train()
        self.projector = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, EMBEDDING_WIDTH))

    def forward(self, *views: torch.Tensor) -> torch.Tensor | list[torch.Tensor]:
        features = [logits_of(self.backbone(view)) for view in views]
        return [self.projector(own) for own in features] if len(views) > 1 else features[0]


class DualEncoder(nn.Module):
    """Gives the unit embeddings of images. Given texts too, it gives both, and the learned scale of products."""

    def __init__(self, image: nn.Module, text: nn.Module) -> None:
        super().__init__()
        self.image, self.text, self.log_scale = image, text, nn.Parameter(torch.tensor(math.log(1 / 0.07)))

    def encode_text(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return functional.normalize(logits_of(self.text(input_ids, attention_mask=attention_mask)).float())

    def forward(
        self, image: torch.Tensor, input_ids: torch.Tensor | None = None, attention_mask: torch.Tensor | None = None
    ) -> Any:
        images = functional.normalize(logits_of(self.image(image)).float())
        if input_ids is None or attention_mask is None:
            return images
        return images, self.encode_text(input_ids, attention_mask), self.log_scale.exp().clamp(max=_MOST_SCALE)
