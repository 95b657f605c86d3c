"""Loads Hugging Face models, by name or from a folder."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from headrace.config.extras import optional
from headrace.errors import HeadraceError
from train.models.heads import match_published_head, shapes_of

_NOT_ALWAYS_PUBLISHED = ("pooler", "mask_token")  # parts of a body that only some tasks train


def from_hub(kind: str, name: str, facts: Mapping[str, Any], *, pretrained: bool, **options: Any) -> nn.Module:
    """Builds a float32 model with the transformers auto class that `kind` names. Code from the hub is never run.

    `options` override values of the model's config.
    """
    transformers = optional("transformers", f"model={name}")
    auto = getattr(transformers, kind)
    load_config = partial(transformers.AutoConfig.from_pretrained, name, trust_remote_code=False)
    load_model = partial(auto.from_pretrained, name, trust_remote_code=False)
    config = load_config(**options)
    if not pretrained:
        return auto.from_config(config, trust_remote_code=False).float()
    model, report = load_model(config=config, ignore_mismatched_sizes=True, output_loading_info=True)
    head = _head_layers(auto, config) if options.get("num_labels") else []
    _check_body_was_loaded(model, name, report, head)
    if "window" in facts and (left := _not_loaded(report) & dict(model.named_parameters()).keys()):
        raise HeadraceError(  # rows are to be scored, so no training will follow
            f"The published weights of model={name} have no {min(left)}, so its losses would be random. Choose a "
            "model that was saved with its language-modelling head."
        )
    if head:
        match_published_head(model, head, _classes(load_config()), facts, load_model)
    return model.float()


def _classes(config: Any) -> list[Any]:
    """A config's labels, or their numbers if it has only the placeholders of transformers."""
    labels = [label for _, label in sorted((config.id2label or {}).items())]
    is_unnamed = all(label == f"LABEL_{number}" for number, label in enumerate(labels))
    return list(range(len(labels))) if is_unnamed else labels


def _head_layers(auto: Any, config: Any) -> list[str]:
    """The layers that have an output for each label, which are those that grow with one more."""
    own, wider = copy.deepcopy(config), copy.deepcopy(config)
    wider.num_labels = config.num_labels + 1
    with torch.device("meta"):
        shapes, wider_shapes = (shapes_of(auto.from_config(each, trust_remote_code=False)) for each in (own, wider))
    return sorted({name.rpartition(".")[0] for name in shapes if shapes[name][:1] != wider_shapes[name][:1]})


def _not_loaded(report: Mapping[str, Any]) -> set[str]:
    return {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}


def _check_body_was_loaded(model: Any, name: str, report: Mapping[str, Any], head: list[str]) -> None:
    """Raises if weights of the body were left random, which transformers only mentions."""
    not_loaded = _not_loaded(report)
    for key, tensor in model.named_parameters():
        is_of_body = key.startswith(f"{model.base_model_prefix}.") and key.rpartition(".")[0] not in head
        is_optional = any(part in key for part in _NOT_ALWAYS_PUBLISHED)
        if key in not_loaded and is_of_body and tensor.ndim > 1 and not is_optional:
            raise HeadraceError(
                f"The published weights of model={name} have no {key} of shape {list(tensor.shape)}, so it would be "
                "random. Leave out the model.args that change the architecture, or set model.pretrained=false."
            )


def logits_of(output: Any) -> torch.Tensor:
    """Returns the logits from a model's output, which Hugging Face models wrap in an object."""
    return getattr(output, "logits", output)
