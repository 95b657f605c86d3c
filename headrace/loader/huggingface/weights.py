"""Restores the weights that a model saves under other names than its own.

`save_pretrained` writes the names of a model's original format. The Trainer of transformers 5.27 does not translate
them back, so it would resume a ViT, for one, with its encoder untrained, and only log "missing keys".
"""

from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel
from transformers.modeling_utils import unwrap_model

from headrace.errors import HeadraceError


def finish_loading(model: Any, folder: str, warn: Callable[[Any], None], loaded: Any) -> None:
    """`loaded` is what `load_state_dict` returned for the checkpoint in `folder`. `warn` is the Trainer's use of it."""
    if not (loaded.missing_keys and loaded.unexpected_keys):
        return warn(loaded)
    model = unwrap_model(getattr(model, "_orig_mod", model))
    missing = loaded.missing_keys
    if isinstance(model, PreTrainedModel):
        kind: Any = type(model)  # whose annotations know only of a lone model as the result
        saved, report = kind.from_pretrained(folder, config=model.config, dtype=model.dtype, output_loading_info=True)
        if not (missing := sorted(report["missing_keys"])):
            model.load_state_dict(saved.state_dict())
            return None
    raise HeadraceError(f"{folder} has no weights for {missing[0]}. Give the Trainer the model that it was saved from.")
