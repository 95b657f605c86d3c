"""Starts a model from the weights of an earlier `model.pt`: all of its body, and its head class by class."""

import copy
import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from headrace.errors import HeadraceError
from train.models.heads import Shapes, copy_classes, shapes_of, shared_classes
from train.models.text import Encoder
from train.models.vision import timm_architecture
from train.objectives.base import Objective

log = logging.getLogger("headrace")

Growth = tuple[int, ...]  # by how much each axis of a head's tensor grows with one more class


def starting_model(objective: Objective, saved: Mapping[str, Any] | None) -> nn.Module:
    """Builds the model, with the weights of any `saved` one. Raises if they are those of another architecture."""
    model, facts = objective.create_model(), objective.facts
    if not saved:
        return model
    before = {"task": facts["task"], "classes": facts["classes"], **saved}
    current, trained = model.state_dict(), _with_positions_resized(model, saved["model"])
    common, shared = current.keys() & trained.keys(), shared_classes(before, facts)
    is_unchanged = before["task"] == facts["task"] and list(before["classes"]) == list(facts["classes"])
    head: dict[str, Growth] = {}
    if not is_unchanged or any(current[name].shape != trained[name].shape for name in common):
        head = _growing_tensors(model, objective) or _guessed_head(model, objective, before, trained)
    _check_architecture(objective, before, shapes_of(model), trained, set(head))
    loaded = {name: trained[name] for name in common - head.keys()}
    if head and shared:
        classes = len(facts["classes"])
        log.info(f"model.init_from: {len(shared):,} of the {classes:,} classes keep their trained weights.")
        if objective.has_background_class:
            shared = {0: 0} | {new + 1: old + 1 for new, old in shared.items()}
        for name in common & head.keys():
            added = classes - len(before["classes"])
            loaded[name] = _carried(name, current[name], trained[name], head[name], shared, added)
    elif head:
        log.info("model.init_from: its head was for other outputs, so this one starts fresh.")
    model.load_state_dict(loaded, strict=False)
    return model


def _with_positions_resized(model: nn.Module, trained: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The small transformer has a row for each of `text.max_length` positions. Those that it had before are kept."""
    resized = dict(trained)
    for path, module in model.named_modules():
        name = f"{path}.positions.weight".lstrip(".")
        if isinstance(module, Encoder) and name in trained:
            fresh = module.positions.weight.detach()
            if fresh.shape[1:] == trained[name].shape[1:]:
                resized[name] = torch.cat([trained[name][: len(fresh)], fresh[len(trained[name]) :]])
    return resized


def _growing_tensors(model: nn.Module, objective: Objective) -> dict[str, Growth]:
    """The head's tensors, which show when the model is built with one output more."""
    if (facts := objective.facts_with_one_more_output()) is None:
        return {}
    wider = copy.copy(objective)
    wider.facts = facts
    shapes = shapes_of(model)
    return {
        name: tuple(wide - own for wide, own in zip(shape, shapes[name], strict=True))
        for name, shape in shapes_of(wider.create_model()).items()
        if shapes.get(name, shape) != shape
    }


def _guessed_head(
    model: nn.Module, objective: Objective, before: Mapping[str, Any], trained: Mapping[str, torch.Tensor]
) -> dict[str, Growth]:
    """The head of a model whose outputs the table does not decide, such as a user's that takes no `num_classes`."""
    classes = list(objective.facts["classes"])
    rows = {name: len(tensor) for name, tensor in model.named_parameters() if tensor.ndim > 1}
    resized = [name for name in rows if name in trained and len(trained[name]) != rows[name]]
    if classes:
        weights = [name for name in rows if rows[name] == len(classes)][-1:]
        if not weights and list(before["classes"]) != classes:
            raise HeadraceError(
                f"model.init_from was trained on other classes, and model={objective.config.label} has no layer with "
                "an output for each class, in which to match them. Let it take `num_classes`, and leave that out of "
                "model.args."
            )
    elif objective.config.target:
        weights = [name for name in list(rows)[-1:] if name in resized]
    else:  # such as the two heads of task=image_text under task=clip
        weights = [name for name in resized if len(trained[name]) == len(before["classes"])]
    layers = {name.rpartition(".")[0] for name in weights}
    return {
        name: (1, *[0] * (len(shape) - 1))
        for name, shape in shapes_of(model).items()
        if name.rpartition(".")[0] in layers and shape
    }


def _carried(
    name: str, fresh: torch.Tensor, trained: torch.Tensor, growth: Growth, shared: Mapping[int, int], added: int
) -> torch.Tensor:
    """One of a head's tensors, with the trained rows of the `shared` classes. The head has `added` more than before."""
    axes = [axis for axis, step in enumerate(growth) if step]
    expected = [size - added * step for size, step in zip(fresh.shape, growth, strict=True)]
    if len(axes) != 1 or list(trained.shape) != expected or fresh.shape[axes[0]] % growth[axes[0]]:
        return fresh  # it has no rows that belong to one class
    (axis,), carried = axes, fresh.clone()
    adjacent = "bbox_pred" in name  # Faster R-CNN's four numbers of a box for each class
    copy_classes(carried.movedim(axis, 0), trained.movedim(axis, 0), shared, growth[axis], adjacent=adjacent)
    return carried


def _check_architecture(
    objective: Objective, before: Mapping[str, Any], shapes: Shapes, trained: Mapping[str, torch.Tensor], head: set[str]
) -> None:
    """Raises unless both models have one body. Under another task, each may have whole parts that the other lacks."""
    common = shapes.keys() & trained.keys()
    # A detector's batch norms count no batches if its backbone was pretrained.
    unpaired = {name for name in shapes.keys() ^ trained.keys() if not name.endswith("num_batches_tracked")}
    if before["task"] != objective.facts["task"] and len(common) > len(shapes) / 2:
        common_parts = {name.partition(".")[0] for name in common}
        unpaired = {name for name in unpaired if name.partition(".")[0] in common_parts and "pooler" not in name}
    differing = sorted(unpaired | {name for name in common - head if shapes[name] != trained[name].shape})
    architectures = {timm_architecture(name) for name in (before.get("model_name", ""), objective.config.label)}
    if not differing and (None in architectures or len(architectures) == 1):
        return
    evidence = f": {len(differing):,} tensors differ, such as {differing[0]}" if differing else ""
    settings = {"task": before["task"], "model": before.get("model_name"), "model.args": before.get("model_args")}
    settings |= {"image_size": before.get("image_size"), "text.vocab_size": before.get("vocab_size")}
    config = before.get("model_config", {})
    if "image_size" in before and "vocab_size" in before:
        settings["model.text"] = config.get("text")
    if objective.pretrained_changes_layers:
        settings["model.pretrained"] = config.get("pretrained")
    listed = " ".join(f"{name}={value}" for name, value in settings.items() if value is not None)
    raise HeadraceError(f"model.init_from holds another architecture{evidence}. It was saved with {listed}.")
