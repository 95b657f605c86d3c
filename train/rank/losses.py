"""Keeps each step's loss on its device until the next report, so that a GPU need not be waited for at every step."""

import math
from typing import NamedTuple

import torch

from headrace.errors import HeadraceError


class StepLoss(NamedTuple):
    step: int  # the number of steps done, this one included
    loss: float  # of the global batch
    rate: float  # the learning rate


class PendingLosses:
    def __init__(self) -> None:
        self._pending: list[tuple[int, torch.Tensor, float]] = []

    def add(self, step: int, loss: torch.Tensor, rate: float) -> None:
        self._pending.append((step, loss, rate))

    def take(self) -> list[StepLoss]:
        """The losses since the last call. Reading them waits for the device, once for all."""
        pending, self._pending = self._pending, []
        if not pending:
            return []
        steps, losses, rates = zip(*pending, strict=True)
        return list(map(StepLoss, steps, torch.stack(losses).tolist(), rates))


def check_finite(losses: list[StepLoss]) -> None:
    for step, loss, _ in losses:
        if not math.isfinite(loss):
            raise HeadraceError(
                f"The loss is {loss} at step {step - 1}. Lower optimizer.lr, or set train.clip_grad_norm; the last "
                f"checkpoint is from before. `headrace describe` with this run.dir and describe.step={step - 1} shows "
                "the step's rows."
            )
