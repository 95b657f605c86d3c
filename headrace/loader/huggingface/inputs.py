"""Turns a loader's batch into the arguments of a model."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from transformers.modeling_utils import unwrap_model
from transformers.trainer_utils import unwrap_peft_model

from headrace.batching.split import Split
from headrace.batching.values import each_leaf, updated
from headrace.errors import HeadraceError
from headrace.loader.device import Tensors
from headrace.loader.packed import BOUNDARIES

_RENAMED = {"image": "pixel_values", "label": "labels"}


def parameters_of(model: Any) -> Mapping[str, inspect.Parameter]:
    """Those of the model's own `forward`, inside any wrappers."""
    model = unwrap_model(model)
    return inspect.signature(unwrap_peft_model(getattr(model, "_orig_mod", model)).forward).parameters


class ModelInputs:
    """Makes a split's batches into inputs, which keep the batch's class, such as `BatchEncoding`.

    `also_used` names what the Trainer uses beside the model's arguments, or is None if nothing is to be removed.
    """

    def __init__(self, split: Split, model: Any, *, label_names: list[str], also_used: Collection[str] | None) -> None:
        parameters = parameters_of(model)
        self._split, self._asked_for = split, {*parameters, *label_names}
        self._main_input = getattr(model, "main_input_name", "")
        self._takes_any = any(own.kind is own.VAR_KEYWORD for own in parameters.values())
        self._used = None if also_used is None else {*self._asked_for, *also_used}
        if split.mix and self._is_unused("mix_label") and "label" in split.padding:
            raise HeadraceError(
                "Mixed images would be trained on only one of their two labels. Set remove_unused_columns=False, and "
                "use mix_label and mix_weight in a compute_loss of your own, or leave the mixing out."
            )

    def __call__(self, batch: Tensors) -> tuple[Tensors, int]:
        """Returns the inputs and their number of real rows. If that is 0, they hold only stand-ins."""
        inputs, rows = updated(batch, {}), int(batch["valid"].sum())
        added = ["row_id", "valid", "source", *(["bucket"] if self._split.batcher.buckets else [])]
        for name in self._split.sample_map.added if self._split.sample_map else added:
            inputs.pop(name, None)
        for old, new in _RENAMED.items():
            if old in inputs and new not in inputs and (new in self._asked_for or old not in self._asked_for):
                inputs[new] = inputs.pop(old)
        for name in list(inputs):
            if self._is_unused(name):
                del inputs[name]
            else:
                inputs[name] = each_leaf(_as_tensor, inputs[name])
        if isinstance(inputs.get(self._main_input), np.ndarray):
            raise HeadraceError(
                f"`{self._main_input}` holds Python objects, such as lists of differing lengths, and the model needs a "
                "tensor. Give headrace.load the data collator that you would give the Trainer, as `collate`."
            )
        if 0 < rows < len(batch["valid"]):
            inputs = updated(inputs, {name: _real_rows(name, own, batch["valid"]) for name, own in inputs.items()})
        if "position_ids" in batch:
            inputs = updated(inputs, self._packing(batch, inputs, rows))
        return inputs, rows

    def _is_unused(self, name: str) -> bool:
        """The stock Trainer removes a table's columns before it collates, so whatever a collator adds is kept."""
        if self._split.samples.packs_rows and name in BOUNDARIES:
            return not (self._takes_any or name in self._asked_for)
        if self._used is None or name in self._used:
            return False
        return not self._split.keeps_values or name in self._split.keep

    def _packing(self, batch: Tensors, inputs: Tensors, rows: int) -> Tensors:
        if self._split.samples.packs_rows and getattr(inputs.get("attention_mask"), "ndim", 0) == 2:
            raise HeadraceError(
                "A packed batch has an attention_mask, with which its documents would see each other. Leave it out "
                "of what `map` or `collate` returns: position_ids keep the documents and the padding apart."
            )
        packing = {"position_ids": inputs.get("position_ids", batch["position_ids"])}
        packing |= {name: int(inputs[name]) for name in ("max_length_q", "max_length_k") if name in inputs}
        if self._takes_any or "use_cache" in self._asked_for:
            packing["use_cache"] = False  # a cache switches packing off
        if not rows and self._split.samples.packs_rows and {"labels", "input_ids"} <= {*inputs}:
            packing["labels"] = inputs["input_ids"]  # a mean over no labels is NaN, which no weight makes 0
        return packing


def _as_tensor(value: Any) -> Any:
    return torch.tensor(value) if isinstance(value, np.ndarray) and value.dtype.kind in "buifc" else value


def _real_rows(name: str, value: Any, valid: torch.Tensor) -> Any:
    """For a batch that the loader has left whole, because `batch_steps` made something that it could not cut."""
    if not (isinstance(value, list) or getattr(value, "ndim", 0) > 0):
        return value
    if len(value) != len(valid):
        raise HeadraceError(
            f"A batch has rows that are not `valid`, and they cannot be taken out, since `{name}` does not have an "
            "entry for each row. Drop such rows with data.filter."
        )
    places = valid.nonzero()[:, 0].tolist()
    return [value[place] for place in places] if isinstance(value, list) else value[places]
