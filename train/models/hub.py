"""Hugging Face models, by name or folder."""

from typing import Any

import torch
from torch import nn

from pipelines.extras import optional


def from_hub(kind: str, name: str, *, pretrained: bool, **options: Any) -> nn.Module:
    """`kind` names one of transformers' auto classes. Code from the hub is never run."""
    transformers = optional("transformers", f"model={name}")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **options)
    auto = getattr(transformers, kind)
    if not pretrained:
        return auto.from_config(config, trust_remote_code=False).float()
    return auto.from_pretrained(name, config=config, ignore_mismatched_sizes=True, trust_remote_code=False).float()


def logits_of(output: Any) -> torch.Tensor:
    """Hugging Face models wrap theirs."""
    return getattr(output, "logits", output)
