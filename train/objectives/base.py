"""The base class of a task's model half: what the training loop needs to learn from the task's batches."""

import inspect
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from headrace.config.command_settings import Predict
from headrace.config.targets import resolve
from headrace.config.training_settings import Model
from headrace.errors import HeadraceError, first_line
from headrace.loader.device import Tensors
from headrace.urls import HIDDEN, redact_settings
from train.models.sizes import as_built
from train.objectives import confusion


class Objective(ABC):
    """The model half of a task: it builds the model, and computes the loss and the metrics.

    `facts` holds what the data half reports, and also `task`, `classes` and `counters`. The last names the batch arrays
    that hold a count for each row, which training adds up and reports.
    """

    monitor = "loss"  # the metric that picks the best epoch
    predict_settings: tuple[str, ...] = ()  # those of the section `predict` that act, besides `out` and `file_rows`
    predicts_positions = False  # whether `predict` needs the batch's `frame` and `stored_size`
    # The names of the columns that `predict` may return, which `data.keep` cannot have too.
    predicted_columns: tuple[str, ...] = (
        *("prediction", "score", "scores", "top_classes", "top_scores", "embedding", "text_embedding"),
    )
    uses_text_model = False  # whether `model.text` acts
    model_normalises = False  # whether the model takes images in 0..1, and applies their mean and std itself
    has_background_class = False  # whether the model's output 0 is one, before those of the classes
    pretrained_changes_layers = False  # whether a saved model can only be rebuilt under its own `model.pretrained`

    def __init__(self, model: Model, facts: Mapping[str, Any]) -> None:
        self.config, self.facts = model, facts
        self.counters: list[str] = facts["counters"]
        if model.target:
            resolve({"_target_": model.target}, "model._target_")
        else:
            self.check_model()

    @property
    def num_outputs(self) -> int:
        """The width of the model's head, which a user's model is given as `num_classes`."""
        return len(self.facts["classes"])

    def facts_with_one_more_output(self) -> Mapping[str, Any] | None:
        """The facts under which the model's head is one output wider, or None if the table does not decide that."""
        return {**self.facts, "classes": [*self.facts["classes"], "one more"]} if self.facts["classes"] else None

    def check_model(self) -> None:  # noqa: B027
        """Raises, before any model is built, if `model.name` is unknown."""

    def build_model(self) -> nn.Module:
        """Builds the model that `model.name` names. A task with models of its own overrides this."""
        raise HeadraceError(f"task={self.facts['task']} has no model of its own. Give yours with model._target_.")

    def create_model(self) -> nn.Module:
        """Builds the user's `model._target_` if there is one, and otherwise calls `build_model`.

        Besides `model.args`, the user's target is given `num_classes` and each fact, if it has a parameter of that
        name.
        """
        try:
            if not self.config.target:
                return self.build_model()
            factory = resolve({"_target_": self.config.target}, "model._target_")
            offered = {"num_classes": self.num_outputs, **as_built(self.facts)}
            accepted = {name: offered[name] for name in inspect.signature(factory).parameters if name in offered}
            return factory(**accepted | self.config.args)
        except (TypeError, ValueError, OSError, RuntimeError) as error:
            if "allocate memory" in str(error):
                raise
            raise HeadraceError(
                f"Cannot build model={self.config.label}: {first_line(error)} "
                "(see also model.args and model.pretrained)."
            ) from None

    def description(self) -> dict[str, Any]:
        """Returns what `model.pt` records beside the weights. Secrets in `model.args` are left out."""
        config = redact_settings(self.config.model_dump(by_alias=True))
        config["args"] = {name: value for name, value in config["args"].items() if value != HIDDEN}
        return {"model_name": self.config.label, "model_args": config["args"], "model_config": config, **self.facts}

    @abstractmethod
    def loss(self, model: nn.Module, batch: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the loss summed over the batch's valid rows, and the number of terms in that sum."""

    def step_weight(self, terms: torch.Tensor, batch_size: int) -> torch.Tensor | None:
        """How much a step with so many terms counts under `train.accumulate`. By default, all steps count alike."""
        return None

    def evaluate(self, model: nn.Module, batch: Tensors) -> dict[str, Any]:
        """Returns sums over the batch's valid rows. Validation adds them up, with `+`, over all batches and ranks."""
        total, count = self.loss(model, batch)
        return {"loss": total, "terms": count}

    def metrics(self, sums: Mapping[str, Any]) -> dict[str, float]:
        """Turns the totals of `evaluate` into metrics. By default, each number is divided by `terms`."""
        totals = {name: value for name, value in sums.items() if name != "terms" and not isinstance(value, Counter)}
        return {name: float(value) / max(1, int(sums["terms"])) for name, value in totals.items()}

    def per_class(self, sums: Mapping[str, Any]) -> dict[str, Any]:
        """Turns the totals of `evaluate` into figures for each class. By default, it reports any `confusion` counts."""
        counts = sums.get("confusion")
        return confusion.report(counts, self.facts["classes"]) if isinstance(counts, Counter) else {}

    def predict(self, model: nn.Module, batch: Tensors, options: Predict) -> dict[str, pa.Array]:
        """Returns the columns that `headrace predict` writes, such as `prediction`, with a value for every row."""
        raise NotImplementedError

    def labels(self, numbers: Any) -> pa.Array:
        """Turns class numbers into labels, of the type that the training table stored."""
        labels = pa.array(self.facts["classes"]).take(pa.array(numbers, pa.int64()))
        with suppress(KeyError, ValueError, pa.ArrowException):  # a type that has no name, such as a decimal
            return labels.cast(pa.type_for_alias(self.facts["label_type"].removeprefix("large_")))
        return labels

    def export(self, weights: Mapping[str, torch.Tensor], folder: Path) -> None:  # noqa: B027
        """Writes the final model in another library's format, as files that go beside `model.pt`."""

    def show(self, model: nn.Module, batch: Tensors) -> tuple[Tensors, list[str] | None] | None:
        """Returns predictions for TensorBoard's contact sheet of the batch, or None to draw no sheet.

        They are a pair: arrays to draw in place of the batch's own, and a note for each row or None.
        """
        return None

    def traceable(self, model: nn.Module, batch: Tensors) -> tuple[nn.Module, tuple[torch.Tensor, ...]] | None:
        """Returns a module and its inputs, from which TensorBoard draws the graph, or None to draw none."""
        return None


def cross_entropy(logits: torch.Tensor, targets: torch.Tensor, smoothing: float = 0) -> torch.Tensor:
    """The sum, in float32, over all targets that are not `IGNORED`."""
    return nn.functional.cross_entropy(logits.float(), targets, reduction="sum", label_smoothing=smoothing)


def as_lists(values: pa.Array, lengths: Any) -> pa.Array:
    """Cuts values that lie end to end into a list for each row."""
    return pa.ListArray.from_arrays(np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32), values)


def as_column(values: torch.Tensor) -> pa.Array:
    """A float32 for each row of N numbers, or a list for each row of N×K."""
    flat = pa.array(values.float().cpu().numpy().ravel())
    return flat if values.ndim == 1 else as_lists(flat, [values[0].numel()] * len(values))
