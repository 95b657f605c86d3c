"""Carries a trained head over to another list of classes. A class keeps its own rows, and a new one starts fresh."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

Shapes = Mapping[str, torch.Size]


def shapes_of(model: nn.Module) -> Shapes:
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


def _unique_numbers(names: Sequence[str]) -> dict[str, int]:
    counts = Counter(names)
    return {name: number for number, name in enumerate(names) if counts[name] == 1}


def _has_no_names(facts: Mapping[str, Any]) -> bool:
    return list(facts["classes"]) == list(range(len(facts["classes"])))


def _stores_numbers(facts: Mapping[str, Any]) -> bool:
    """Whether the table holds class numbers, as masks do, and a column of Hugging Face's `ClassLabel`."""
    return facts.get("task") == "segment" or facts.get("label_type", "").startswith(("int", "uint"))


def shared_classes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[int, int]:
    """Maps each class's number in the facts `now` to its number in those `before`, if it was a class there.

    Classes are matched by name. They are matched by number only if both lists are of one length, and one has bare
    numbers where the other has names for its numbers.
    """
    old, new = [str(label) for label in before["classes"]], [str(label) for label in now["classes"]]
    unmoved = {number: number for number in range(len(new))}
    if old == new:
        return unmoved
    exact, caseless = _unique_numbers(old), _unique_numbers([name.casefold() for name in old])
    shared = {
        number: old_number
        for number, name in enumerate(new)
        if (old_number := exact.get(name, caseless.get(name.casefold()))) is not None
    }
    by_number = (_has_no_names(before) and _stores_numbers(now)) or (_has_no_names(now) and _stores_numbers(before))
    return unmoved if not shared and by_number and len(old) == len(new) else shared


def copy_classes(
    head: torch.Tensor, trained: torch.Tensor, shared: Mapping[int, int], rows_each: int = 1, *, adjacent: bool = False
) -> None:
    """Copies the `trained` rows of the `shared` classes into a tensor of a head.

    A detector has several rows for each class. They are `adjacent`, or else the classes repeat for each anchor.
    """

    def by_class(rows: torch.Tensor) -> torch.Tensor:
        return rows.unflatten(0, (-1, rows_each)) if adjacent else rows.unflatten(0, (rows_each, -1)).transpose(0, 1)

    by_class(head)[list(shared)] = by_class(trained)[list(shared.values())].to(head.dtype)


@torch.no_grad()
def match_published_head(
    model: nn.Module,
    layers: Sequence[str],
    published: Sequence[Any],
    facts: Mapping[str, Any],
    load_published: Callable[[], nn.Module],
) -> None:
    """Gives the head's `layers` the rows of the `published` classes that the task has too, and fresh rows otherwise.

    The libraries keep a published head if it has the right number of outputs, whatever they stand for, and otherwise
    drop all of it. `load_published` gives the model with its own head.
    """
    if not layers or not published:
        return
    outputs, classes = len(model.get_parameter(f"{layers[0]}.weight")), facts["classes"]
    before, was_kept = {"classes": published, "label_type": "int64"}, outputs == len(published)
    if classes and len(classes) != outputs:  # `model.args` chose the head
        return
    # Unlike a saved model's, a published model's bare numbers say nothing about a table with another count of classes.
    shared = shared_classes(before, facts) if was_kept or not _has_no_names(before) else {}
    if not shared and not was_kept:
        return
    source = model if was_kept else load_published()
    for name in layers:
        layer: Any = model.get_submodule(name)
        trained = {key: tensor.clone() for key, tensor in source.get_submodule(name).named_parameters()}
        if was_kept:
            layer.reset_parameters()
        for key, tensor in layer.named_parameters():
            copy_classes(tensor, trained[key], shared)
