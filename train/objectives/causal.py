"""Causal language modelling on packed sequences, for `task=clm` and `task=sft`, judged by its loss."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import nn
from torch.nn import functional

from headrace.config.command_settings import Predict
from headrace.errors import HeadraceError
from headrace.loader.device import Tensors
from headrace.loader.packed import looks_across_documents, packing_options, uses_flash_attention
from headrace.samples.base import IGNORED
from train.models.hub import logits_of
from train.models.text import SMALL_TRANSFORMER
from train.objectives.base import cross_entropy
from train.objectives.row_losses import summed_losses
from train.objectives.text import OnText

_LARGEST_EXPONENT = 700  # beyond it, a float overflows
_ROUNDING = 1e-4  # of a change in logits


def _logits(model: nn.Module, input_ids: torch.Tensor, position_ids: torch.Tensor) -> torch.Tensor:
    return logits_of(model(input_ids, position_ids=position_ids, **packing_options(model, position_ids)))


def _logits_alone(model: nn.Module, input_ids: torch.Tensor, position_ids: torch.Tensor) -> torch.Tensor:
    """For a model of transformers, with a sequence for each row. It numbers the positions in its own way."""
    return logits_of(model(input_ids, use_cache=False))


class CausalLanguageModel(OnText):
    """The loss is a mean over all tokens that have a label: across ranks, and across `train.accumulate` steps."""

    kind = "CausalLM"
    predicted_columns = ("loss", "perplexity", "num_tokens", "scored_tokens")

    @property
    def _scores_hub_model(self) -> bool:
        """`predict` packs nothing, so it also takes the models that cannot keep documents apart."""
        return "window" in self.facts and not self.config.target and self.config.name != SMALL_TRANSFORMER

    def build_model(self) -> nn.Module:
        model = super().build_model()
        if self._scores_hub_model:
            if _probed(model, _looks_ahead):
                raise HeadraceError(
                    f"model={self.config.name} sees the tokens that it is to predict, so its losses would mean "
                    "nothing. Choose a causal model, such as a Llama or GPT-2."
                )
        elif "position_ids" not in inspect.signature(model.forward).parameters or _probed(
            model, looks_across_documents
        ):
            raise HeadraceError(
                f"model={self.config.name} does not keep packed documents apart by their position_ids, so each would "
                "see the one before it. Choose a model that does, such as a Llama or GPT-2."
            )
        return model

    def loss(self, model: nn.Module, batch: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        logits = _logits(model, batch["input_ids"], batch["position_ids"])
        labels = batch["labels"].masked_fill(~batch["valid"][:, None], IGNORED)
        following = functional.pad(labels[:, 1:], (0, 1), value=IGNORED)  # shifting the logits would copy them
        return cross_entropy(logits.flatten(0, 1), following.flatten()), (following != IGNORED).sum()

    def step_weight(self, terms: torch.Tensor, batch_size: int) -> torch.Tensor:
        return terms / (batch_size * self.facts["max_length"])

    def metrics(self, sums: Mapping[str, Any]) -> dict[str, float]:
        metrics = super().metrics(sums)
        return metrics | {"perplexity": math.exp(min(metrics["loss"], _LARGEST_EXPONENT))}

    def predict(self, model: nn.Module, batch: Tensors, options: Predict) -> dict[str, pa.Array]:
        """The batch has each row whole, as `headrace.fields.whole_rows` makes it."""
        ids, width, device = batch["input_ids"], self.facts["window"], batch["valid"].device
        logits = partial(_logits_alone if self._scores_hub_model else _logits, model)
        totals, counts = summed_losses(logits, ids, batch["labels"], width=width, device=device)
        losses = totals / np.maximum(counts, 1)
        lengths = np.array([0 if own is None else len(own) for own in ids])
        values = losses, np.exp(np.minimum(losses, _LARGEST_EXPONENT)), lengths, counts
        return dict(zip(self.predicted_columns, map(pa.array, values), strict=True))


@torch.no_grad()
def _looks_ahead(model: nn.Module) -> bool:
    """Tries whether the first token's logits change with the second."""
    logits = logits_of(model.eval()(torch.tensor([[2, 2], [2, 3]]), use_cache=False))
    return bool((logits[0, 0] - logits[1, 0]).norm() > _ROUNDING * (logits[0, 1] - logits[1, 1]).norm())


def _probed(model: nn.Module, probe: Callable[[nn.Module], bool]) -> bool:
    """The model is still on the CPU, where FlashAttention has no kernels, so plain attention is tried in its place."""
    config: Any = getattr(model, "config", None)
    if not uses_flash_attention(config):
        return probe(model)
    wanted, config._attn_implementation = config._attn_implementation, "eager"
    does_look = probe(model)
    config._attn_implementation = wanted
    return does_look
