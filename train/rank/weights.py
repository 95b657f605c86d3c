"""A model's starting point: the weights of an earlier `model.pt`, and which of them are frozen."""

import logging
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from headrace.errors import HeadraceError, suggest
from headrace.lake.storage import Storage
from headrace.urls import redact_url
from train.state.checkpoints import load_tensors

log = logging.getLogger("headrace")


def read_model_file(storage: Storage, url: str) -> dict[str, Any]:
    """Loads the file that `model.init_from` names, and checks that it holds a model."""
    way_out = "Give the model.pt or best.pt of a run."
    if not storage.exists(url) or not storage.stat(url):
        raise HeadraceError(redact_url(f"model.init_from={url} is not a file. {way_out}"))
    saved = load_tensors(storage, url, way_out=way_out)
    if not isinstance(saved.get("model"), Mapping):
        raise HeadraceError(redact_url(f"model.init_from={url} holds no `model`. {way_out}"))
    return saved


def start_from(model: nn.Module, saved: Mapping[str, Any], classes: Sequence[Any]) -> None:
    """Loads every saved tensor whose name and shape fit, so that a head for other classes starts fresh.

    Raises unless more than half of the model's tensors fit.
    """
    current = model.state_dict()
    fitting = {
        name: tensor
        for name, tensor in saved["model"].items()
        if name in current and current[name].shape == tensor.shape
    }
    if len(fitting) <= len(current) / 2:
        raise HeadraceError(
            f"model.init_from fits only {len(fitting)} of the model's {len(current)} tensors. It was saved from "
            f"model={saved.get('model_name')} with model.args={saved.get('model_args')}; set the same."
        )
    model.load_state_dict(fitting, strict=False)
    if fresh := sorted(current.keys() - fitting.keys()):
        log.info(f"model.init_from: {', '.join(fresh[:6])} do not fit and start fresh.")
    elif list(saved.get("classes", classes)) != list(classes):
        log.warning("model.init_from was trained on other classes, so its head must relearn them.")


def load_trained(model: nn.Module, saved: Mapping[str, Any]) -> nn.Module:
    """Loads all of the saved tensors, and returns the model in evaluation mode."""
    try:
        model.load_state_dict(saved["model"])
    except RuntimeError as error:
        reason = str(error).splitlines()[1].strip()[:200]
        raise HeadraceError(
            f"The weights do not fit model={saved.get('model_name')} ({reason}). If it was trained with code of your "
            "own, name that again."
        ) from None
    return model.eval()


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
            top_level_names = dict.fromkeys(name.partition(".")[0] for name in parameters)
            raise HeadraceError(f"model.freeze: {pattern} matches no parameter. {suggest(pattern, top_level_names)}")
        for parameter in matched:
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise HeadraceError("model.freeze leaves nothing to train. Narrow its patterns.")
    with_statistics = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
    return [module for module in with_statistics if module.weight is not None and not module.weight.requires_grad]
