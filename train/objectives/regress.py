"""Regression by squared error, in units of each label's standard deviation."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from headrace.config.command_settings import Predict
from headrace.images.contact_sheet import label_text
from headrace.loader.device import Tensors
from train.models.hub import logits_of
from train.objectives.base import as_column
from train.objectives.on_images import OnImages, mixed


def _in_label_units(model: nn.Module, inputs: Any, output: Any, *, mean: Any, std: Any) -> torch.Tensor:
    """A forward hook. The layers learn numbers near 0, whatever the labels' scale, and the model gives labels."""
    values = logits_of(output).float()
    return values.view(len(values), *np.shape(mean)) * values.new_tensor(std) + values.new_tensor(mean)


class Regressor(OnImages):
    predict_settings = ("embeddings",)

    @property
    def num_outputs(self) -> int:
        return np.size(self.facts["label_mean"])

    def facts_with_one_more_output(self) -> Mapping[str, Any]:
        return {**self.facts, **dict.fromkeys(("label_mean", "label_std"), [1.0] * (self.num_outputs + 1))}

    def create_model(self) -> nn.Module:
        model, facts = super().create_model(), self.facts
        model.register_forward_hook(partial(_in_label_units, mean=facts["label_mean"], std=facts["label_std"]))
        return model

    def _scored(self, model: nn.Module, batch: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        """The summed loss, and the N×K errors, which are zero on rows that are not valid."""
        errors = (self.logits(model, batch) - mixed(batch)).view(-1, self.num_outputs) * batch["valid"][:, None]
        return (errors / errors.new_tensor(self.facts["label_std"])).square().mean(dim=1).sum(), errors

    def loss(self, model: nn.Module, batch: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        return self._scored(model, batch)[0], batch["valid"].sum()

    def evaluate(self, model: nn.Module, batch: Tensors) -> dict[str, Any]:
        loss, errors = self._scored(model, batch)
        labels = batch["label"][batch["valid"]].view(-1, self.num_outputs)
        centred, wide = labels.cpu().double().numpy() - self.facts["label_mean"], errors.cpu().double().numpy()
        sums = {"absolute": np.abs(wide), "squared": wide**2, "labels": centred, "squared_labels": centred**2}
        return {"loss": loss, "terms": batch["valid"].sum()} | {k: v.sum(axis=0) for k, v in sums.items()}

    def metrics(self, sums: Mapping[str, Any]) -> dict[str, float]:
        count = max(1, sums["terms"])
        variation = sums["squared_labels"] - sums["labels"] ** 2 / count
        return {
            "loss": sums["loss"] / count,
            "mean_absolute_error": float(sums["absolute"].mean() / count),
            "root_mean_squared_error": float(np.sqrt(sums["squared"].mean() / count)),
            "r2": float(np.mean(1 - sums["squared"] / np.where(variation > 0, variation, np.nan))),
        }

    def predict(self, model: nn.Module, batch: Tensors, options: Predict) -> dict[str, pa.Array]:
        return {"prediction": as_column(self.logits(model, batch))}

    def show(self, model: nn.Module, batch: Tensors) -> tuple[Tensors, list[str]]:
        return {}, [f"-> {label_text(own, [])}" for own in self.logits(model, batch).cpu().numpy()]
