"""The training loop of one rank. It takes any iterable of batches and knows nothing of Ray."""

import math
import random
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from pipelines.core.draws import derive
from pipelines.core.tickets import TRAINING, Course
from pipelines.targets import instantiate
from pipelines.tasks.base import Batch
from train.device import to_device, without_blank_rows
from train.events import Progress, Validated
from train.settings import RunSettings
from train.tasks.base import Objective

_PROGRESS_SECONDS = 0.25


def rate_factor(step: int, total_steps: int, warmup: float) -> float:
    """Linear warm-up, then a half cosine. A function of the step, so there is no scheduler to save."""
    warmup_steps = round(warmup * total_steps)
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    return (1 + math.cos(math.pi * (step - warmup_steps) / max(1, total_steps - warmup_steps))) / 2


def _seed(*parts: int | str) -> None:
    """Seeding every step makes dropout a function of the step, so there is no random state to save either."""
    key = int(derive(*parts)[0])
    random.seed(key)
    np.random.seed(key >> 32)
    torch.default_generator.manual_seed(key)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(key)


class Learner:
    """A model and its optimiser on one rank. Ranks cooperate if `torch.distributed` is initialised."""

    def __init__(self, settings: RunSettings, objective: Objective, device: torch.device) -> None:
        self._settings, self._objective, self._device = settings, objective, device
        self.rank = distributed.get_rank() if distributed.is_initialized() else 0
        self._world_size = distributed.get_world_size() if distributed.is_initialized() else 1
        _seed(settings.seed, "weights")
        self.model = objective.build_model().to(device)
        self._optimizer = instantiate(settings.optimizer, "optimizer", self.model.parameters())
        self._base_rates = [group["lr"] for group in self._optimizer.param_groups]
        self._trained: torch.nn.Module = self.model
        if self._world_size > 1:
            # Looking for unused parameters also stops DDP from regrouping gradients after its first step,
            # which would give a resumed run another order of addition.
            ids = [device] if device.type == "cuda" else None
            self._trained = DistributedDataParallel(self.model, device_ids=ids, find_unused_parameters=True)
        self.step = 0
        self.validated: Validated | None = None

    def state(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "model": {name: tensor.cpu().contiguous() for name, tensor in self.model.state_dict().items()},
            "optimizer": self._optimizer.state_dict()["state"],
            "validated": self.validated and self.validated._asdict(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """The optimiser's settings come from the config, so a resume may change them."""
        self.step = state["step"]
        self.model.load_state_dict(state["model"])
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state["optimizer"]})
        self.validated = state["validated"] and Validated(**state["validated"])

    def train_step(self, batch: Batch, total_steps: int) -> torch.Tensor:
        _seed(self._settings.seed, "step", self.step, self.rank)
        factor = rate_factor(self.step, total_steps, self._settings.train.warmup)
        for group, rate in zip(self._optimizer.param_groups, self._base_rates, strict=True):
            group["lr"] = rate * factor
        self._trained.train()
        total, terms = self._objective.loss(self._trained, to_device(without_blank_rows(batch), self._device))
        sums = torch.stack([total.detach().float(), terms.float()])
        if self._world_size > 1:  # ranks may hold different numbers of terms, and DDP averages over ranks
            distributed.all_reduce(sums)
        count = sums[1].clamp(min=1)
        (total * self._world_size / count).backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.step += 1
        return sums[0] / count

    @torch.no_grad()
    def validate(self, batches: Iterable[Batch]) -> Validated:
        if self._world_size > 1:
            for buffer in self.model.buffers():  # every rank scores the model that is saved: rank 0's
                distributed.broadcast(buffer, 0)
        self.model.eval()
        sums: dict[str, Any] = {}
        for batch in batches:
            scores = self._objective.evaluate(self.model, to_device(batch, self._device))
            _add(sums, {"rows": int(batch["valid"].sum()), **scores})
        gathered: list[Any] = [{name: v.item() if torch.is_tensor(v) else v for name, v in sums.items()}]
        if self._world_size > 1:
            own, gathered = gathered[0], [None] * self._world_size
            distributed.all_gather_object(gathered, own)
        sums = {}
        for part in gathered:
            _add(sums, part)
        self.validated = Validated(self.step, sums.pop("rows"), self._objective.metrics(sums))
        return self.validated


def _add(sums: dict[str, Any], more: dict[str, Any]) -> None:
    for name, value in more.items():
        sums[name] = sums[name] + value if name in sums else value


def fit(
    learner: Learner,
    batches: Iterable[Batch],
    course: Course,
    settings: RunSettings,
    *,
    save: Callable[[dict[str, Any]], None],
    tell: Callable[[Progress | Validated], None],
) -> None:
    """Consumes the course's batches in order. Only rank 0 calls `save` and `tell`."""
    stream: Iterator[Batch] = iter(batches)
    total_steps = settings.train.epochs * course.steps_per_epoch
    seconds = wait_seconds = told_at = 0.0
    leader = learner.rank == 0
    for split, steps in course.legs():
        if split != TRAINING:
            validated = learner.validate(next(stream) for _ in steps)
            if leader:
                tell(validated)
                save(learner.state())
            continue
        for step in steps:
            began = time.perf_counter()
            batch = next(stream)
            fetched = time.perf_counter()
            loss = learner.train_step(batch, total_steps)
            ended, last = time.perf_counter(), step == steps[-1]
            if step > course.start_step:  # the first step is mostly start-up
                seconds, wait_seconds = seconds + ended - began, wait_seconds + fetched - began
            if leader and (last or ended > told_at + _PROGRESS_SECONDS):
                samples = (step - course.start_step) * settings.loader.batch_size
                tell(Progress(learner.step, loss.item(), samples, seconds, wait_seconds))
                told_at = ended
            # A leg's last checkpoint waits for its validation, so that a resume never skips one.
            if leader and (not course.val_steps if last else learner.step % settings.train.checkpoint_every == 0):
                save(learner.state())
    next(stream, None)  # lets the stream finish and free its actors
