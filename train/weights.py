"""A model's starting point: the weights of an earlier `model.pt`, and which of them are frozen."""

import logging
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from pipelines.core.errors import HeadraceError, suggest
from pipelines.lake.storage import Storage, shown
from train.checkpoints import load_tensors

log = logging.getLogger("headrace")


def read_model_file(storage: Storage, url: str) -> dict[str, Any]:
    way_out = "Give the model.pt or best.pt of a run."
    if not storage.exists(url) or not storage.stat(url):
        raise HeadraceError(shown(f"model.init_from={url} is not a file. {way_out}"))
    saved = load_tensors(storage, url, way_out=way_out)
    if not isinstance(saved.get("model"), Mapping):
        raise HeadraceError(shown(f"model.init_from={url} holds no `model`. {way_out}"))
    return saved


def start_from(model: nn.Module, saved: Mapping[str, Any], classes: Sequence[Any]) -> None:
    """Takes every tensor that fits, so that a head for other classes starts fresh."""
    own = model.state_dict()
    fitting = {name: t for name, t in saved["model"].items() if name in own and own[name].shape == t.shape}
    if len(fitting) <= len(own) / 2:
        raise HeadraceError(
            f"model.init_from fits only {len(fitting)} of the model's {len(own)} tensors. It was saved from "
            f"model={saved.get('model_name')} with model.args={saved.get('model_args')}; set the same."
        )
    model.load_state_dict(fitting, strict=False)
    if fresh := sorted(own.keys() - fitting.keys()):
        log.info(f"model.init_from: {', '.join(fresh[:6])} do not fit and start fresh.")
    elif list(saved.get("classes", classes)) != list(classes):
        log.warning("model.init_from was trained on other classes, so its head must relearn them.")


def freeze(model: nn.Module, patterns: Sequence[str]) -> list[nn.Module]:
    """Freezes the parameters that a pattern matches, or that lie in a module it matches.

    Returns the frozen modules that keep running statistics, which must stay in evaluation mode.
    """
    parameters = dict(model.named_parameters())
    for pattern in patterns:
        matched = [
            p for name, p in parameters.items() if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
        ]
        if not matched:
            tops = dict.fromkeys(name.partition(".")[0] for name in parameters)
            raise HeadraceError(f"model.freeze: {pattern} matches no parameter. {suggest(pattern, tops)}")
        for parameter in matched:
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise HeadraceError("model.freeze leaves nothing to train. Narrow its patterns.")
    with_statistics = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
    return [module for module in with_statistics if module.weight is not None and not module.weight.requires_grad]
