"""The sizes for which a model is built. They differ from its batches' once a run has changed those."""

from collections.abc import Mapping
from typing import Any

SIZES = ("image_size", "max_length")  # the facts that may decide the shapes of a model's weights


def as_built(facts: Mapping[str, Any]) -> dict[str, Any]:
    """The facts from which to build the model. Those under `built_for` take the place of the batches' own."""
    return {**facts, **facts.get("built_for", {})}


def built_sizes(facts: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in as_built(facts).items() if name in SIZES}


def after(before: Mapping[str, Any], facts: Mapping[str, Any]) -> dict[str, Any]:
    """The facts of a phase, whose model goes on from one that had the `built_sizes` of `before`.

    A model keeps the layers of its first image size, and has positions for the longest sequence so far.
    """
    built = dict(before)
    if built.get("max_length") and facts.get("max_length"):
        built["max_length"] = max(built["max_length"], facts["max_length"])
    differing = {name: value for name, value in built.items() if value and facts.get(name) not in (None, value)}
    return {**facts, "built_for": differing} if differing else dict(facts)
