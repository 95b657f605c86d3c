"""A model's starting point: the weights of an earlier `model.pt`, and which of them are frozen."""

import zlib
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from headrace.errors import HeadraceError, suggest
from headrace.order.draws import derive
from headrace.samples.global_random import seed_globals
from train.models.text import SMALL_TRANSFORMER
from train.objectives.base import Objective
from train.rank.carry_over import starting_model


def _checksums(model: nn.Module) -> dict[str, int]:
    return {
        name: zlib.crc32(tensor.detach().contiguous().flatten().view(torch.uint8).numpy().data)
        for name, tensor in model.named_parameters()
    }


def check_nothing_is_left_random(objective: Objective, start: Mapping[str, Any] | None) -> None:
    """Raises if `model.freeze` holds random weights, or if `model.pretrained` has nothing to load.

    The model is built under two seeds, and what differs is random. So a model that loads its own weights is judged too.
    """
    config = objective.config
    may_load_nothing = config.pretrained and not start and (config.target or config.name == SMALL_TRANSFORMER)
    if not config.freeze and not may_load_nothing:
        return
    seed_globals(int(derive("one draw")[0]))
    first = _checksums(starting_model(objective, start))
    seed_globals(int(derive("another draw")[0]))
    model = starting_model(objective, start)
    random = {name for name, checksum in _checksums(model).items() if checksum != first[name]}
    weights = {name for name, tensor in model.named_parameters() if tensor.ndim > 1 and tensor.any()}
    if may_load_nothing and weights <= random:
        raise HeadraceError(
            f"model.pretrained=true loads no weights into model={config.label}. Name a model that has published ones, "
            "or leave that out."
        )
    if frozen := [name for name in _matching(model, config.freeze) if name in random]:
        way_out = "Narrow its patterns"
        if not start and not config.pretrained:
            way_out = "Set model.pretrained=true or model.init_from, or leave model.freeze out"
        raise HeadraceError(
            f"model.freeze would keep {len(frozen):,} tensor(s) at random values that nothing has loaded, such as "
            f"{frozen[0]}. {way_out}."
        )


def trained_model(objective: Objective, saved: Mapping[str, Any]) -> nn.Module:
    """Builds the model with all of the saved tensors, in evaluation mode."""
    model = objective.create_model()
    try:
        model.load_state_dict(saved["model"])
    except RuntimeError as error:
        reason = str(error).splitlines()[1].strip()[:200]
        raise HeadraceError(
            f"The weights do not fit model={saved.get('model_name')} ({reason}). If it was trained with code of your "
            "own, name that again."
        ) from None
    return model.eval()


def _matching(model: nn.Module, patterns: Sequence[str]) -> dict[str, nn.Parameter]:
    """The parameters that a pattern matches, or that lie in a module it matches."""
    parameters, matching = dict(model.named_parameters()), dict[str, nn.Parameter]()
    for pattern in patterns:
        names = [name for name in parameters if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
        if not names:
            top_level_names = dict.fromkeys(name.partition(".")[0] for name in parameters)
            raise HeadraceError(f"model.freeze: {pattern} matches no parameter. {suggest(pattern, top_level_names)}")
        matching |= {name: parameters[name] for name in names}
    return matching


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    for parameter in _matching(model, patterns).values():
        parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise HeadraceError("model.freeze leaves nothing to train. Narrow its patterns.")


def frozen_norms(model: nn.Module) -> list[nn.Module]:
    """The frozen modules that keep running statistics, which must stay in evaluation mode."""
    with_statistics = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
    return [module for module in with_statistics if module.weight is not None and not module.weight.requires_grad]
