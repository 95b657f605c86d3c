"""Turns losses into weight updates: schedule, loss scaling, accumulation and clipping."""

import inspect
import math
from typing import Any

import torch
from torch import nn

from pipelines.core.errors import HeadraceError
from pipelines.settings import Target
from pipelines.targets import instantiate, resolve
from train.settings import RunSettings


class Updater:
    """One update for every `train.accumulate` steps. A schedule counts updates."""

    def __init__(self, settings: RunSettings, model: nn.Module, device: torch.device, total_steps: int) -> None:
        self._config, self._total_steps = settings.train, total_steps
        self._parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._optimizer = instantiate(settings.optimizer, "optimizer", list(self._parameters.values()))
        self._base_rates = [group["lr"] for group in self._optimizer.param_groups]
        self._scaler = torch.amp.GradScaler(device.type, enabled=settings.train.precision == "fp16")
        is_torchs = inspect.isclass(resolve(settings.schedule, "schedule"))
        self._scheduler = (
            instantiate(self._with_length(settings.schedule), "schedule", self._optimizer) if is_torchs else None
        )
        self._factor = None if is_torchs else instantiate(settings.schedule, "schedule")

    @property
    def _total_updates(self) -> int:
        return math.ceil(self._total_steps / self._config.accumulate)

    def _with_length(self, schedule: Target) -> Target:
        parameters = inspect.signature(resolve(schedule, "schedule")).parameters
        return {name: self._total_updates for name in ("total_steps", "T_max") if name in parameters} | schedule

    @property
    def rate(self) -> float:
        return self._optimizer.param_groups[0]["lr"]

    def learn(self, loss: torch.Tensor, step: int) -> None:
        """Gradients are averaged over the ranks at every step, so that a checkpoint between updates is whole."""
        every = self._config.accumulate
        update, place = divmod(step, every)
        group_steps = min(every, self._total_steps - update * every)
        self._scaler.scale(loss / group_steps).backward()
        if place + 1 < group_steps:
            return
        if self._factor:
            factor = self._factor(update, self._total_updates)
            for group, rate in zip(self._optimizer.param_groups, self._base_rates, strict=True):
                group["lr"] = rate * factor
        if self._config.clip_grad_norm:
            self._scaler.unscale_(self._optimizer)
            nn.utils.clip_grad_norm_(self._parameters.values(), self._config.clip_grad_norm)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        if self._scheduler:
            try:
                self._scheduler.step()
            except ValueError as error:
                raise HeadraceError(f"schedule has run out ({error}). Lengthen it, in a new run.dir.") from None

    def state(self) -> dict[str, Any]:
        return {
            "optimizer": self._optimizer.state_dict(),
            "gradients": {name: p.grad for name, p in self._parameters.items() if p.grad is not None},
            "scaler": self._scaler.state_dict(),
            "scheduler": self._scheduler and self._scheduler.state_dict(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """The optimiser's settings come from the config, so a resume may change them; unless Torch schedules them."""
        if self._scheduler and state["scheduler"]:
            self._optimizer.load_state_dict(state["optimizer"])
            self._scheduler.load_state_dict(state["scheduler"])
        else:
            self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state["optimizer"]["state"]})
        for name, gradient in state["gradients"].items():
            self._parameters[name].grad = torch.empty_like(self._parameters[name]).copy_(gradient)
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
