"""What the objectives have in common whose model maps a whole image to a row of numbers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from headrace.errors import HeadraceError
from headrace.loader.device import Tensors
from headrace.loader.images import Normalizer
from train.models.hub import logits_of
from train.models.vision import check_image_model, image_model
from train.objectives.base import Objective


class OnImages(Objective):
    """A subclass for other inputs overrides the model's methods and `inputs`."""

    def check_model(self) -> None:
        check_image_model(self.config)

    def build_model(self) -> nn.Module:
        return image_model(self.config, self.facts, self.num_outputs)

    def normalised(self, images: torch.Tensor) -> torch.Tensor:
        return Normalizer(self.facts["mean"], self.facts["std"])(images)

    def inputs(self, batch: Tensors) -> tuple[torch.Tensor, ...]:
        """Returns the model's positional arguments for a batch."""
        return (self.normalised(batch["image"]),)

    def logits(self, model: nn.Module, batch: Tensors) -> torch.Tensor:
        return logits_of(model(*self.inputs(batch)))

    def traceable(self, model: nn.Module, batch: Tensors) -> tuple[nn.Module, tuple[torch.Tensor, ...]] | None:
        return model, self.inputs(batch)


def mixed(batch: Tensors, of_labels: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.float) -> torch.Tensor:
    """A function of each row's `label`, blended under `batch_mix` with the same function of its `mix_label`."""
    own = of_labels(batch["label"])
    if "mix_label" not in batch:
        return own
    return own.lerp(of_labels(batch["mix_label"]), batch["mix_weight"].view(-1, *[1] * (own.ndim - 1)))


def checked_share(value: Any, name: str) -> float:
    if not (isinstance(value, int | float) and 0 <= value < 1):
        raise HeadraceError(f"task.objective.{name}={value} must be from 0 to below 1.")
    return value
