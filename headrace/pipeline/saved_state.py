"""Writes and reads a timeline's fields as plain values, which pass `json.dumps` and `torch.load`'s checks."""

import base64
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

from headrace import migrate
from headrace.errors import HeadraceError
from headrace.lake.index import Index
from headrace.lake.labels import Label
from headrace.lake.saved_index import load_indexes, save_indexes
from headrace.order.base import Progress
from headrace.order.owed import Owed
from headrace.pipeline.phase import Phase

VERSION = 3
_KEYS = {"version", "step", "split", "recipe", "classes", "indexes"}


def write(
    split: str,
    *,
    recipe: dict[str, Any],
    classes: list[Label],
    field_classes: Mapping[str, list[Label]],
    phases: Sequence[Phase],
    validation: Sequence[Index],
    settled_epochs: int,
) -> dict[str, Any]:
    """The indexes share one archive, which stores what they have in common once."""
    tables: dict[Index, int] = {}

    def offsets(index: Index) -> list[list[str | int]]:
        """The name of each source, or "" for a lone table, with its offset in the archive."""
        return [[name, tables.setdefault(own, len(tables))] for name, own in (index.sources or {"": index}).items()]

    recipes: dict[str, int] = {}  # which neighbouring phases mostly share

    def plain(phase: Phase) -> dict[str, Any]:
        number = recipes.setdefault(json.dumps(phase.recipe), len(recipes))
        # As text, a phase's starts cost nothing to load or copy unless they are needed.
        own = {"rows": offsets(phase.rows), "starts": json.dumps(dict(phase.starts)), "changes": list(phase.changes)}
        others = {name: value for name, value in vars(phase).items() if name != "buckets" or value}
        return others | own | {"recipe": number}

    history = {"phases": list(map(plain, phases)), "validation": offsets(*validation) if validation else None}
    return {
        "version": VERSION,
        "split": split,
        "recipe": recipe,
        "classes": list(classes),
        **({"field_classes": dict(field_classes)} if field_classes else {}),
        "indexes": [base64.b64encode(save_indexes(list(tables))).decode()],
        "history": history | {"recipes": list(map(json.loads, recipes)), "settled_epochs": settled_epochs},
    }


def read(state: Any, split: str) -> dict[str, Any]:
    """Raises unless it is given the state of a loader or feed on this split."""
    if isinstance(state, Mapping) and state.get("version", VERSION) not in range(1, VERSION + 1):
        raise HeadraceError(f"The state has format version {state['version']}; upgrade Headrace to load it.")
    if not isinstance(state, Mapping) or not state.keys() >= _KEYS:
        raise HeadraceError("That is not the state of a Headrace loader or feed. Give what state_dict() returned.")
    if not isinstance(state["step"], int) or state["step"] < 0:
        raise HeadraceError(f"The state's step is {state['step']!r}, but steps count from 0.")
    if state["split"] != split:
        raise HeadraceError(f"That state is of the {state['split']} rows, and this pipeline has the {split} rows.")
    state = migrate.state(dict(state))
    archives, history = (base64.b64decode(f"{text}===") for text in state["indexes"]), state["history"]
    tables = [index for archive in archives for index in load_indexes(archive, "The state")]

    @cache
    def index_at(*offsets: tuple[str, int]) -> Index:
        sources = {name: tables[offset] for name, offset in offsets}
        return sources.get("") or Index.joined(sources)

    def phase(rows: Any, starts: str, recipe: int, changes: list[str], **others: Any) -> Phase:
        own = {"starts": _Starts(starts), "recipe": history["recipes"][recipe], "changes": tuple(changes)}
        return Phase(index_at(*map(tuple, rows)), **own, **others)

    return {
        "recipe": state["recipe"],
        "classes": list(state["classes"]),
        "field_classes": {name: list(own) for name, own in state.get("field_classes", {}).items()},
        "phases": tuple(phase(**saved) for saved in history["phases"]),
        "validation": [index_at(*map(tuple, history["validation"]))] if history["validation"] else [],
        "settled_epochs": history["settled_epochs"],
    }


class _Starts(Mapping[str, list[Progress]]):
    """`Phase.starts`, parsed when they are first asked for."""

    def __init__(self, text: str) -> None:
        self._text = text

    @cached_property
    def _parsed(self) -> dict[str, list[Progress]]:
        starts = {name: [Progress(*lane) for lane in lanes] for name, lanes in json.loads(self._text).items()}
        return {
            name: [lane._replace(owed=[Owed.of_json(list(own)) for own in lane.owed]) for lane in lanes]
            for name, lanes in starts.items()
        }

    def __getitem__(self, name: str) -> list[Progress]:
        return self._parsed[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._parsed)

    def __len__(self) -> int:
        return len(self._parsed)
