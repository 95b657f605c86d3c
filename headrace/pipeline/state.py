"""The state that a user's own loop saves: a step, and the recipe and files under which that step means the same batch.

It is a dict of plain values, so it passes `json.dumps` and `torch.load`'s default checks.
"""

from collections.abc import Mapping
from typing import Any

from headrace.errors import HeadraceError
from headrace.lake.index import Index
from headrace.pipeline.history import index_as_text, index_from_text
from headrace.pipeline.recipe import changed_settings
from headrace.samples.tables import Tables

VERSION = 1
_KEYS = {"version", "step", "split", "recipe", "classes", "indexes"}


def pins(split: str, recipe: dict[str, Any], tables: Tables) -> dict[str, Any]:
    """All of a state but its step."""
    indexes = [index_as_text(index) for index in tables.indexes]
    return {"version": VERSION, "split": split, "recipe": recipe, "classes": list(tables.classes), "indexes": indexes}


def check(state: Any, split: str) -> None:
    """Raises unless it is a state of this split."""
    if isinstance(state, Mapping) and state.get("version", VERSION) != VERSION:
        raise HeadraceError(f"The state has format version {state['version']}; upgrade Headrace to load it.")
    if not isinstance(state, Mapping) or not state.keys() >= _KEYS:
        raise HeadraceError("That is not the state of a Headrace loader or feed. Give what its state_dict() returned.")
    if not isinstance(state["step"], int) or state["step"] < 0:
        raise HeadraceError(f"The state's step is {state['step']!r}, but steps count from 0.")
    if state["split"] != split:
        raise HeadraceError(f"That state is of the {state['split']} rows, and this pipeline has the {split} rows.")


def pinned_tables(state: Mapping[str, Any], recipe: dict[str, Any], *, accept_changed_code: bool) -> Tables:
    """The tables on which a state was saved. Raises unless that was under this recipe."""
    indexes = [index_from_text(text) for text in state["indexes"]]
    before = with_versions_read(state["recipe"], recipe, indexes[0])
    if changes := changed_settings(before, recipe, accept_changed_code=accept_changed_code):
        lines = ["Cannot resume from that state with other settings:", *changes, "Restore them, or start afresh."]
        raise HeadraceError("\n".join(lines))
    return Tables(indexes, list(state["classes"]), [])


def with_versions_read(before: dict[str, Any], now: dict[str, Any], index: Index) -> dict[str, Any]:
    """A saved recipe, as if it had pinned the versions that it read. A resume may pin those that it read unasked."""
    of_sources = {f"data.sources.{name}.version": own.table_version for name, own in index.sources.items()}
    read = of_sources or {"data.version": index.table_version}
    return before | {name: version for name, version in read.items() if now.get(name) is not None}
