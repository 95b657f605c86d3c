"""Rebuilds a saved model, for `headrace.load_model`."""

from typing import Any

from torch import nn

from headrace.config.targets import instantiate
from headrace.config.training_settings import RunSettings
from headrace.lake.storage import Storage
from train.objectives.base import Objective
from train.objectives.custom import Custom
from train.rank.weights import load_trained, read_model_file
from train.state.saved_model import as_trained


def saved_objective(settings: RunSettings, saved: dict[str, Any]) -> Objective:
    """The model half of a saved model's task. `settings` are as `as_trained` gives them."""
    facts = {name: value for name, value in saved.items() if name != "model"}
    if settings.task.name == "raw":  # its loss is not needed
        return Custom(settings.model, facts, loss=lambda model, batch: None)
    return instantiate(settings.task.objective or {}, "task.objective", settings.model, facts)


def open_model(settings: RunSettings) -> tuple[nn.Module, RunSettings, dict[str, Any]]:
    """Returns the module of `model.init_from`, and the settings and facts by which to preprocess its inputs."""
    saved = read_model_file(Storage(settings.storage, settings.cache), str(settings.model.init_from))
    settings = as_trained(settings, saved)
    objective = saved_objective(settings, saved)
    unnormalised = {"mean": [0] * 3, "std": [1] * 3} if objective.model_normalises else {}
    return load_trained(objective.create_model(), saved), settings, {**objective.facts, **unnormalised}
