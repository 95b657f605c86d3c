"""A model in training, on one rank. Ranks cooperate if `torch.distributed` is initialised."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from pipelines.core.draws import derive
from pipelines.core.errors import HeadraceError, suggest
from pipelines.global_random import seed_generators
from train import weights
from train.events import Validated, metric_sign
from train.settings import RunSettings
from train.tasks.base import Objective, Tensors
from train.updates import Updater

_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def _seed(*parts: int | str) -> None:
    """Seeding every step makes dropout a function of the step, so there is no random state to save."""
    key = int(derive(*parts)[0])
    seed_generators(key)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(key)


def _add(sums: dict[str, Any], more: Mapping[str, Any]) -> None:
    for name, value in more.items():
        sums[name] = sums[name] + value if name in sums else value


class Learner:
    def __init__(
        self,
        settings: RunSettings,
        objective: Objective,
        device: torch.device,
        *,
        total_steps: int,
        start: Mapping[str, Any] | None = None,
    ) -> None:
        """`start` is the content of a `model.pt`."""
        self._settings, self.objective, self.device = settings, objective, device
        self.rank = distributed.get_rank() if distributed.is_initialized() else 0
        self._world_size = distributed.get_world_size() if distributed.is_initialized() else 1
        _seed(settings.seed, "weights")
        self.model = objective.create_model()
        if start:
            weights.start_from(self.model, start, objective.facts["classes"])
        self._frozen_statistics = weights.freeze(self.model, settings.model.freeze)
        self.model.to(device)
        if not any(parameter.ndim > 4 for parameter in self.model.parameters()):
            self.model.to(memory_format=torch.channels_last)
        self.updater = Updater(settings, self.model, device, total_steps)
        self._trained: torch.nn.Module = self.model
        if self._world_size > 1:
            # Looking for unused parameters also stops DDP from regrouping gradients after its first step,
            # which would give a resumed run another order of addition.
            ids = [device] if device.type == "cuda" else None
            self._trained = DistributedDataParallel(self.model, device_ids=ids, find_unused_parameters=True)
        self.step = 0
        self.validated: Validated | None = None
        self.best: dict[str, Any] | None = None  # of the validations at the end of an epoch
        self._counts = torch.zeros(len(objective.counters), dtype=torch.int64, device=device)

    def weights(self) -> dict[str, torch.Tensor]:
        return {name: tensor.cpu().contiguous() for name, tensor in self.model.state_dict().items()}

    def state(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "model": self.weights(),
            "validated": self.validated and self.validated._asdict(),
            "best": self.best,
            "counts": dict(zip(self.objective.counters, self._counts.tolist(), strict=True)),
            **self.updater.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.step, self.best = state["step"], state["best"]
        self.model.load_state_dict(state["model"])
        self.updater.restore(state)
        self.validated = state["validated"] and Validated(**state["validated"])
        self._counts = self._counts.new_tensor([state["counts"][name] for name in self.objective.counters])

    def autocast(self) -> torch.autocast:
        dtype = _DTYPES[self._settings.train.precision]
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None)

    def train_step(self, batch: Tensors) -> torch.Tensor:
        """Returns the loss of the global batch."""
        _seed(self._settings.seed, "step", self.step, self.rank)
        self._trained.train()
        for module in self._frozen_statistics:
            module.eval()
        with self.autocast():
            total, terms = self.objective.loss(self._trained, batch)
        counts = [(batch[name] * batch["valid"]).sum() for name in self.objective.counters]
        sums = torch.stack([value.detach().float() for value in (total, terms, *counts)])
        if self._world_size > 1:  # ranks may hold different numbers of terms, and DDP averages over ranks
            distributed.all_reduce(sums)
        self._counts += sums[2:].long()
        count = sums[1].clamp(min=1)
        self.updater.learn(total * self._world_size / count, self.step)
        self.step += 1
        return sums[0] / count

    @torch.no_grad()
    def validate(self, batches: Iterable[Tensors]) -> Validated:
        if self._world_size > 1:
            for buffer in self.model.buffers():  # every rank scores the model that is saved: rank 0's
                if buffer.is_contiguous():
                    distributed.broadcast(buffer, 0)
        self.model.eval()
        sums: dict[str, Any] = {}
        for batch in batches:
            with self.autocast():
                _add(sums, {"rows": batch["valid"].sum(), **self.objective.evaluate(self.model, batch)})
        gathered: list[Any] = [{name: v.item() if torch.is_tensor(v) else v for name, v in sums.items()}]
        if self._world_size > 1:
            own, gathered = gathered[0], [None] * self._world_size
            distributed.all_gather_object(gathered, own)
        sums = {}
        for part in gathered:
            _add(sums, part)
        self.validated = Validated(self.step, sums.pop("rows"), self.objective.metrics(sums))
        return self.validated

    def note_epoch(self, validated: Validated) -> bool:
        """Whether this is the best epoch so far."""
        asked = self._settings.train.monitor
        name = self.objective.monitor if asked == "auto" else asked
        if name not in validated.metrics:
            raise HeadraceError(f"train.monitor={name} is not a metric. {suggest(name, validated.metrics)}")
        value, sign = validated.metrics[name], metric_sign(name, self._settings.train.monitor_mode)
        if value != value or (self.best and self.best["metric"] == name and sign * value <= sign * self.best["value"]):
            return False
        self.best = {"metric": name, "value": value, "step": self.step}
        return True
