"""Trains and validates a model on one rank. The ranks cooperate if `torch.distributed` is initialised."""

import logging
import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from headrace.config.training_settings import RunSettings, Train
from headrace.errors import HeadraceError, suggest
from headrace.loader.device import Tensors
from headrace.migrate import Stored
from headrace.order.draws import derive
from headrace.pipeline.step_sizes import StepSizes
from headrace.samples.global_random import seed_globals
from train.events import Validated, metric_sign
from train.models.sizes import built_sizes
from train.objectives.base import Objective
from train.rank.carry_over import starting_model
from train.rank.growth import grown_weights
from train.rank.updates import Updater
from train.rank.weights import freeze, frozen_norms

log = logging.getLogger("headrace")

_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def autocast(device: torch.device, precision: str) -> torch.autocast:
    return torch.autocast(device.type, _DTYPES[precision], enabled=precision != "fp32")


def _seed_generators(*parts: int | str) -> None:
    """Seeds the global generators. Doing so at every step makes dropout repeatable with no random state to save."""
    key = int(derive(*parts)[0])
    seed_globals(key)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(key)


def _total(parts: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Adds up the entries of each name, in order."""
    sums: dict[str, Any] = {}
    for part in parts:
        for name, value in part.items():
            sums[name] = sums[name] + value if name in sums else value
    return sums


def _each_source(batch: Tensors) -> list[tuple[int, Tensors]]:
    """The batch once for each source in it, with only that source's rows valid. Few batches have more than one."""
    sources = batch["source"][batch["valid"]].unique().tolist()
    return [(source, batch | {"valid": batch["valid"] & (batch["source"] == source)}) for source in sources]


def _with_contiguous_inputs(model: torch.nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(value.contiguous() if torch.is_tensor(value) else value for value in inputs)


def weights_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """In Torch's default memory order, on the model's device."""
    return {name: tensor.contiguous() for name, tensor in model.state_dict().items()}


class Learner:
    """One rank's model, its optimizer, and the progress that a checkpoint saves with them."""

    def __init__(self, objective: Objective, updater: Updater, config: Train, *, seed: int, batch_size: int) -> None:
        self.objective, self.updater = objective, updater
        self.model, self.final_model = updater.model, updater.final_model
        self._config, self._seed, self._batch_size = config, seed, batch_size
        self.device = next(self.model.parameters()).device
        self.rank = distributed.get_rank() if distributed.is_initialized() else 0
        self._world_size = distributed.get_world_size() if distributed.is_initialized() else 1
        self._frozen_norms = frozen_norms(self.model)
        self._is_layout_settled = not objective.config.target  # Headrace's own models all take channels-last
        self.step = 0  # the number of steps done
        self.validated: Validated | None = None  # the latest validation
        self.best: dict[str, Any] | None = None  # the metric, value, step and epoch of the best validation
        self._counts = torch.zeros(len(objective.counters), dtype=torch.int64, device=self.device)

    @cached_property
    def _training_model(self) -> Any:
        """The model inside DDP and `torch.compile`, which no saved file sees. All ranks must first read it together."""
        model = self.model
        if self._world_size > 1:
            # Looking for unused parameters also stops DDP from regrouping gradients after its first step,
            # which would give a resumed run another order of addition.
            ids = [self.device] if self.device.type == "cuda" else None
            model = DistributedDataParallel(model, device_ids=ids, find_unused_parameters=True)
        return torch.compile(model) if self._config.compile else model

    def _settle_layout(self, batch: Tensors) -> None:
        """Tries a user's model on its first batch of images, and gives up channels-last if it calls `view` on that."""
        was_settled, self._is_layout_settled = self._is_layout_settled, True
        if was_settled or not batch.keys() & {"image", "view_0"}:
            return
        try:
            _seed_generators(self._seed, "step", self.step, self.rank)  # a lazy module draws its weights here
            with torch.no_grad(), autocast(self.device, self._config.precision):
                self.objective.loss(self.model.eval(), batch)
        except Exception as error:  # any other error is for the real step to show, if it has it too
            if "view size is not compatible" in str(error):
                log.info("The model calls `view` on its images, so it does not use the faster channels-last layout.")
                for model in {self.model, self.final_model}:
                    model.to(memory_format=torch.contiguous_format)
                    model.register_forward_pre_hook(_with_contiguous_inputs)

    def state(self) -> dict[str, Any]:
        """Returns the content of a checkpoint, which `restore` takes back. The next step changes its tensors."""
        return {
            "step": self.step,
            "model": weights_of(self.model),
            **({"average": weights_of(self.final_model)} if self._config.ema_decay else {}),
            "validated": self.validated and self.validated._asdict(),
            "best": self.best,
            "counts": dict(zip(self.objective.counters, self._counts.tolist(), strict=True)),
            "built_for": built_sizes(self.objective.facts),
            **self.updater.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.step, self.best = state["step"], state["best"]
        if state["built_for"] != built_sizes(self.objective.facts):
            fresh = self.model.state_dict()
            weights = {name: grown_weights(state[name], fresh) for name in ("model", "average") if name in state}
            state = self.updater.grown(state) | weights
        self.model.load_state_dict(state["model"])
        if self._config.ema_decay:
            self.final_model.load_state_dict(state.get("average", state["model"]))
        self.updater.restore(state)
        self.validated = state["validated"] and Validated(**state["validated"])
        self._counts = self._counts.new_tensor([state["counts"].get(name, 0) for name in self.objective.counters])

    def train_step(self, batch: Tensors) -> torch.Tensor:
        """Trains on this rank's part of a step, and returns the global batch's mean loss. Every rank must call it."""
        self._settle_layout(batch)
        _seed_generators(self._seed, "step", self.step, self.rank)
        self._training_model.train()
        for module in self._frozen_norms:
            module.eval()
        with autocast(self.device, self._config.precision):
            total, terms = self.objective.loss(self._training_model, batch)
        counts = [(batch[name] * batch["valid"]).sum() for name in self.objective.counters]
        sums = torch.stack([value.detach().float() for value in (total, terms, batch["valid"].sum(), *counts)])
        if self._world_size > 1:  # ranks may hold different numbers of terms, and DDP averages over ranks
            distributed.all_reduce(sums)
        self._counts += sums[3:].long()
        global_terms = sums[1].clamp(min=1)
        weight = self.objective.step_weight(sums[1], self._batch_size)
        if weight is None and "bucket" in batch:  # whose batches differ in size
            weight = sums[2] / self.updater.sizes.at(self.step)
        self.updater.learn(total * self._world_size / global_terms, self.step, weight)
        self.step += 1
        return sums[0] / global_terms

    @torch.no_grad()
    def validate(self, batches: Iterable[Tensors]) -> Validated:
        """Scores this rank's batches, and returns the metrics of all ranks together. Every rank must call it."""
        if self._world_size > 1:
            # Waits for all ranks, since an error here would end the run while rank 0 is still saving its checkpoint.
            distributed.all_reduce(token := self._counts.new_zeros(1))
            token.item()
            for buffer in self.final_model.buffers():  # every rank scores the model that is saved: rank 0's
                if buffer.is_contiguous():
                    distributed.broadcast(buffer, 0)
        self.final_model.eval()
        sources = self.objective.facts.get("sources", [])
        by_source: list[dict[str, Any]] = [{} for _ in sources or [None]]
        for batch in batches:
            self._settle_layout(batch)
            for source, own in _each_source(batch) if sources else [(0, batch)]:
                with autocast(self.device, self._config.precision):
                    sums = {"rows": own["valid"].sum(), **self.objective.evaluate(self.final_model, own)}
                by_source[source] = _total([by_source[source], sums])
        by_source = [self._sum_over_ranks(sums) for sums in by_source]
        totals = _total(by_source)
        rows = totals.pop("rows")
        metrics, source_rows = self.objective.metrics(totals), {}
        for name, sums in zip(sources, by_source, strict=False):  # without `data.sources`, the one entry has no name
            if sums:
                source_rows[name] = sums.pop("rows")
                metrics |= {f"{name}/{metric}": value for metric, value in self.objective.metrics(sums).items()}
        per_class = self.objective.per_class(totals)
        self.validated = Validated(self.step, rows, metrics, source_rows or None, per_class or None)
        return self.validated

    def _sum_over_ranks(self, sums: Mapping[str, Any]) -> dict[str, Any]:
        """Adds up every rank's sums, in the order of the ranks. Tensors become plain numbers."""
        own = {name: value.item() if torch.is_tensor(value) else value for name, value in sums.items()}
        gathered = [own] * self._world_size
        if self._world_size > 1:
            distributed.all_gather_object(gathered, own)
        return _total(gathered)

    def note_validation(self, validated: Validated, epoch: int) -> bool:
        """Returns whether a validation, after so many whole epochs, is the best so far. If so, it becomes `best`."""
        config = self._config
        name = self.objective.monitor if config.monitor == "auto" else config.monitor
        if name not in validated.metrics:
            raise HeadraceError(f"train.monitor={name} is not a metric. {suggest(name, validated.metrics)}")
        value, sign = validated.metrics[name], metric_sign(name, config.monitor_mode)
        if math.isnan(value):
            return False
        # A resume may monitor another metric, whose values cannot be compared with the saved best.
        if self.best and self.best["metric"] == name and sign * value <= sign * self.best["value"]:
            return False
        self.best = {"metric": name, "value": value, "step": self.step, "epoch": epoch}
        return True


def build_learner(
    settings: RunSettings,
    objective: Objective,
    device: torch.device,
    total_steps: int,
    start: Stored | None = None,
    sizes: StepSizes | None = None,
) -> Learner:
    """Builds the model on `device`. `start` is the content of a `model.pt` to take the first weights from."""
    _seed_generators(settings.seed, "weights")
    model = starting_model(objective, start)
    freeze(model, settings.model.freeze)
    model.to(device)
    if not any(parameter.ndim > 4 for parameter in model.parameters()):
        model.to(memory_format=torch.channels_last)
    config = settings.train
    updater = Updater(
        model, config, optimizer=settings.optimizer, schedule=settings.schedule, total_steps=total_steps, sizes=sizes
    )
    return Learner(objective, updater, config, seed=settings.seed, batch_size=settings.loader.batch_size)
