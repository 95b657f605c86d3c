"""Loads Hugging Face models, by name or from a folder."""

from typing import Any

import torch
from torch import nn

from headrace.config.extras import optional


def from_hub(kind: str, name: str, *, pretrained: bool, **options: Any) -> nn.Module:
    """Builds a float32 model with the transformers auto class that `kind` names. Code from the hub is never run.

    `options` override values of the model's config.
    """
    transformers = optional("transformers", f"model={name}")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **options)
    auto = getattr(transformers, kind)
    if not pretrained:
        return auto.from_config(config, trust_remote_code=False).float()
    return auto.from_pretrained(name, config=config, ignore_mismatched_sizes=True, trust_remote_code=False).float()


def logits_of(output: Any) -> torch.Tensor:
    """Returns the logits from a model's output, which Hugging Face models wrap in an object."""
    return getattr(output, "logits", output)
