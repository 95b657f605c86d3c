"""Turns losses into weight updates: schedule, loss scaling, accumulation, clipping and the moving average."""

import copy
import inspect
import json
import warnings
from typing import Any

import torch
from torch import nn

from headrace.config.section import Target
from headrace.config.targets import instantiate, resolve
from headrace.config.training_settings import Train
from headrace.errors import HeadraceError
from headrace.pipeline.recipe import as_json
from headrace.pipeline.step_sizes import StepSizes
from train.rank.growth import grown_like

_AVERAGE_RAMP_UPDATES = 10


@torch.no_grad()
def _average_into(average: nn.Module, latest: nn.Module, decay: float) -> None:
    """Floats are blended, and other buffers are copied. Tied weights count once."""
    pairs = zip([*average.parameters(), *average.buffers()], [*latest.parameters(), *latest.buffers()], strict=True)
    blended, others = [], []
    for own, other in pairs:
        if own.is_floating_point():
            blended.append(own)
            others.append(other)
        else:
            own.copy_(other)
    torch._foreach_lerp_(blended, others, 1 - decay)


class Updater:
    """Owns the optimizer, and updates the weights once in every `train.accumulate` steps.

    The schedule counts updates, not steps. It is either a Torch scheduler class, or a function like those of
    `train.schedules`. If the size of a step changes, it goes on counting updates of the run's first size, and so
    follows the samples or tokens.
    """

    def __init__(
        self,
        model: nn.Module,
        config: Train,
        *,
        optimizer: Target,
        schedule: Target,
        total_steps: int,
        sizes: StepSizes | None = None,
    ) -> None:
        """`model` must be on its device already. `total_steps` is the length of the run, which the schedule spans."""
        self._config, self._total_steps, self.sizes = config, total_steps, sizes or StepSizes()
        self._update_size = self.sizes.at(0) * config.accumulate
        self._total_updates = -(-self.sizes.total(total_steps) // self._update_size)
        self._parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        device = next(model.parameters()).device
        self._optimizer = instantiate(optimizer, "optimizer", self._groups(model))
        self.model = model
        # What is validated and saved: under `train.ema_decay`, a moving average of the weights and buffers.
        self.final_model = copy.deepcopy(model).requires_grad_(False) if config.ema_decay else model
        self._group_weight = torch.zeros((), device=device)  # the mean weight of the group's steps, so far
        self._base_rates = [group["lr"] for group in self._optimizer.param_groups]
        self._scaler = torch.amp.GradScaler(device.type, enabled=config.precision == "fp16")
        self._scheduler_settings = json.dumps(as_json({"schedule": schedule, "optimizer": optimizer}), sort_keys=True)
        self._scheduler: Any = None
        self._rate_factor: Any = None
        if inspect.isclass(kind := resolve(schedule, "schedule")):
            takes = inspect.signature(kind).parameters
            lengths = {name: self._total_updates for name in ("total_steps", "T_max") if name in takes}
            self._scheduler = instantiate(lengths | schedule, "schedule", self._optimizer)
        else:
            self._rate_factor = instantiate(schedule, "schedule")
        self.step_rate = self.rate  # of the update that the latest step belongs to

    def _groups(self, model: nn.Module) -> list[Any]:
        """The optimizer's parameters. Norms and biases are those of one axis, and those that a timm model names."""
        if self._config.decay_norms_and_biases:
            return list(self._parameters.values())
        named = {
            f"{prefix}.{name}".lstrip(".")
            for prefix, module in model.named_modules()
            for name in getattr(module, "no_weight_decay", tuple)()
        }
        spared = {name for name, parameter in self._parameters.items() if parameter.ndim < 2 or name in named}
        return [
            {"params": [p for name, p in self._parameters.items() if name not in spared]},
            {"params": [p for name, p in self._parameters.items() if name in spared], "weight_decay": 0.0},
        ]

    @property
    def rate(self) -> float:
        """The learning rate of the first parameter group."""
        return self._optimizer.param_groups[0]["lr"]

    def _scheduled(self, update: int) -> int:
        """The place of an update in the schedule. It is the update's own number, unless the size of a step changed."""
        return self.sizes.total(update * self._config.accumulate) // self._update_size

    def learn(self, loss: torch.Tensor, step: int, weight: torch.Tensor | None = None) -> None:
        """Backpropagates a step's loss, and updates the weights if the step is the last of its accumulation group.

        Gradients are averaged over the ranks at every step, so that rank 0's checkpoint is complete between updates
        too. If each step has a `weight`, which should be near 1, the group's gradient is their weighted mean. Steps of
        different sizes count by their size.
        """
        accumulate = self._config.accumulate
        update, step_in_group = divmod(step, accumulate)
        self._set_rates(update)
        group_steps = min(accumulate, self._total_steps - update * accumulate)  # the run's last group may be short
        weight = weight if accumulate > 1 else None
        # The sizes of the group's steps so far, as multiples of its first.
        first = step - step_in_group
        *earlier, size = (self.sizes.at(own) / self.sizes.at(first) for own in range(first, step + 1))
        if {*earlier, size} != {1}:
            if weight is None:  # then the earlier steps may have left no weight
                weight, self._group_weight = loss.new_ones(()), loss.new_tensor(sum(earlier) / group_steps)
            weight = weight * size
        if weight is not None:
            loss = loss * weight
            self._group_weight = weight / group_steps + (self._group_weight if step_in_group else 0)
        self._scaler.scale(loss / group_steps).backward()
        if step_in_group + 1 >= group_steps:
            if weight is not None:
                gradients = [p.grad for p in self._parameters.values() if p.grad is not None]
                torch._foreach_div_(gradients, torch.where(self._group_weight > 0, self._group_weight, 1))
            self._update_weights(update)

    def _set_rates(self, update: int) -> None:
        if self._rate_factor:
            factor = self._rate_factor(self._scheduled(update), self._total_updates)
            for group, rate in zip(self._optimizer.param_groups, self._base_rates, strict=True):
                group["lr"] = rate * factor
        self.step_rate = self.rate

    def _update_weights(self, update: int) -> None:
        if self._config.clip_grad_norm:
            self._scaler.unscale_(self._optimizer)
            nn.utils.clip_grad_norm_(self._parameters.values(), self._config.clip_grad_norm)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        if decay := self._config.ema_decay:  # it is lower early on, so that the starting weights soon stop counting
            _average_into(self.final_model, self.model, min(decay, (1 + update) / (_AVERAGE_RAMP_UPDATES + update)))
        for _ in range(self._scheduled(update), min(self._scheduled(update + 1), self._total_updates)):
            self._advance_scheduler()

    def _advance_scheduler(self) -> None:
        if self._scheduler:
            try:
                self._scheduler.step()
            except ValueError as error:
                raise HeadraceError(f"schedule has run out ({error}). Lengthen it, in a new run.dir.") from None

    def state(self) -> dict[str, Any]:
        """Returns the updater's part of a checkpoint, with any gradients accumulated since the last update."""
        return {
            "optimizer": self._optimizer.state_dict(),
            "gradients": {name: p.grad for name, p in self._parameters.items() if p.grad is not None},
            "group_weight": self._group_weight.item(),
            "scaler": self._scaler.state_dict(),
            "scheduler": self._scheduler and self._scheduler.state_dict(),
            "scheduler_settings": self._scheduler_settings,
            "total_updates": self._total_updates,
        }

    def grown(self, state: dict[str, Any]) -> dict[str, Any]:
        """What `state` returned, made to fit a model that now has more positions."""
        parameters = [parameter for group in self._optimizer.param_groups for parameter in group["params"]]
        statistics = {
            number: {name: grown_like(parameters[number], value) for name, value in own.items()}
            for number, own in state["optimizer"]["state"].items()
        }
        gradients = {name: grown_like(self._parameters[name], own) for name, own in state["gradients"].items()}
        return state | {"optimizer": state["optimizer"] | {"state": statistics}, "gradients": gradients}

    def restore(self, state: dict[str, Any]) -> None:
        """Loads what `state` returned, from a checkpoint that also has its `step`.

        The optimizer's settings come from the config, so that a resume may change them. Under a Torch scheduler they
        come from the checkpoint. But a scheduler that is new, or whose run has changed its length, starts afresh and is
        advanced to that step.
        """
        has_same_settings = state["scheduler_settings"] in (None, self._scheduler_settings)
        has_same_length = state["total_updates"] in (None, self._total_updates)
        if self._scheduler and state["scheduler"] and has_same_settings and has_same_length:
            self._optimizer.load_state_dict(state["optimizer"])
            self._scheduler.load_state_dict(state["scheduler"])
        else:
            self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state["optimizer"]["state"]})
            with warnings.catch_warnings(action="ignore"):  # Torch warns that the optimizer has not stepped
                for _ in range(self._scheduled(state["step"] // self._config.accumulate) if self._scheduler else 0):
                    self._advance_scheduler()
        for name, gradient in state["gradients"].items():
            self._parameters[name].grad = torch.empty_like(self._parameters[name]).copy_(gradient)
        self._group_weight.fill_(state["group_weight"])
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
