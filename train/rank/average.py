"""An exponential moving average of a model's weights and buffers."""

import copy

import torch
from torch import nn

_RAMP_UPDATES = 10


class Average:
    """`model` holds the average. Early on the decay is lower, so that the starting weights soon stop counting."""

    def __init__(self, trained: nn.Module, decay: float) -> None:
        self._trained, self._decay = trained, decay
        self.model = copy.deepcopy(trained).requires_grad_(False)

    @torch.no_grad()
    def update(self, number: int) -> None:
        """Takes in the weights after the optimizer's update of this number, from 0."""
        decay = min(self._decay, (1 + number) / (_RAMP_UPDATES + number))
        averages, latest = [], []
        for average, tensor in zip(_tensors(self.model), _tensors(self._trained), strict=True):
            if average.is_floating_point():
                averages.append(average)
                latest.append(tensor)
            else:
                average.copy_(tensor)
        torch._foreach_lerp_(averages, latest, 1 - decay)


def _tensors(model: nn.Module) -> list[torch.Tensor]:
    """Tied weights come once."""
    return [*model.parameters(), *model.buffers()]
