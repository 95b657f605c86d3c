"""The timeline of a run: the recipe and the rows under which each step means one batch. It is the only saved state.

A loader's `state_dict` is a timeline and a step, as plain values that pass `json.dumps` and `torch.load`'s default
checks. A run's folder and a folder of predictions each keep one too.
"""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from headrace import migrate
from headrace.errors import HeadraceError
from headrace.lake.index import Index
from headrace.lake.labels import Label
from headrace.lake.saved_index import load_indexes, save_indexes
from headrace.order.base import Progress
from headrace.tables.indexed import Tables

VERSION = 2
_KEYS = {"version", "step", "split", "recipe", "classes", "indexes"}


@dataclass(frozen=True)
class Phase:
    """Epochs that read the same training rows. A run has several phases only if `data.refresh` finds changes."""

    rows: Index
    first_step: int = 0
    first_epoch: int = 0
    # Where each of `data.sources` stands at the first step, lane by lane. Empty means at its very start.
    starts: Mapping[str, list[Progress]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Timeline:
    recipe: dict[str, Any]
    classes: list[Label]
    field_classes: Mapping[str, list[Label]] = field(default_factory=dict)  # of the fields that have their own
    phases: tuple[Phase, ...]
    validation: Sequence[Index] = ()  # one, or none
    settled_epochs: int = 1  # under `data.refresh`, those whose files have been chosen

    @classmethod
    def of(cls, recipe: dict[str, Any], tables: Tables) -> Self:
        training, *validation = tables.indexes
        return cls(
            recipe=recipe,
            classes=tables.classes,
            field_classes=tables.field_classes,
            phases=(Phase(training),),
            validation=validation,
        )

    def phase_at(self, step: int) -> Phase:
        return next(phase for phase in reversed(self.phases) if phase.first_step <= max(0, step))

    def phase_of(self, epoch: int) -> Phase:
        return next(phase for phase in reversed(self.phases) if phase.first_epoch <= max(0, epoch))

    def tables(self, phase: Phase) -> Tables:
        return Tables([phase.rows, *self.validation], self.classes, [], self.field_classes)

    def settled(self, epoch: int, phase: Phase | None) -> Self:
        """The timeline in which the files of this epoch have been chosen. If they are new, `phase` begins with it."""
        phases = self.phases
        if phase:
            phases = (*phases[:-1], replace(phases[-1], rows=_without_weights(phases[-1].rows)), phase)
        return replace(self, phases=phases, settled_epochs=epoch + 1)

    def as_state(self, split: str) -> dict[str, Any]:
        """All of a state but its step. The indexes share one archive, which stores what they have in common once."""
        tables: list[Index] = []

        def offsets(index: Index) -> list[list[str | int]]:
            """The name of each source, or "" for a lone table, with its offset in the archive."""
            first = len(tables)
            tables.extend(index.tables)
            return [[name, offset] for offset, name in enumerate(index.sources or [""], first)]

        phases = [
            {
                "first_step": phase.first_step,
                "first_epoch": phase.first_epoch,
                "rows": offsets(phase.rows),
                "starts": {name: list(map(list, lanes)) for name, lanes in phase.starts.items()},
            }
            for phase in self.phases
        ]
        validation = offsets(*self.validation) if self.validation else None
        return {
            "version": VERSION,
            "split": split,
            "recipe": self.recipe,
            "classes": list(self.classes),
            **({"field_classes": dict(self.field_classes)} if self.field_classes else {}),
            "indexes": [base64.b64encode(save_indexes(tables)).decode()],
            "history": {"phases": phases, "validation": validation, "settled_epochs": self.settled_epochs},
        }

    @classmethod
    def of_state(cls, state: Any, split: str) -> Self:
        """Raises unless it is given the state of a loader or feed on this split."""
        if isinstance(state, Mapping) and state.get("version", VERSION) not in (1, VERSION):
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

        def index_at(offsets: list[tuple[str, int]]) -> Index:
            sources = {name: tables[offset] for name, offset in offsets}
            return sources.get("") or Index.joined(sources)

        def phase(rows: Any, starts: dict[str, Any], **place: int) -> Phase:
            starts = {name: [Progress(*lane) for lane in lanes] for name, lanes in starts.items()}
            return Phase(index_at(rows), starts=starts, **place)

        return cls(
            recipe=state["recipe"],
            classes=list(state["classes"]),
            field_classes={name: list(own) for name, own in state.get("field_classes", {}).items()},
            phases=tuple(phase(**saved) for saved in history["phases"]),
            validation=[index_at(history["validation"])] if history["validation"] else [],
            settled_epochs=history["settled_epochs"],
        )


def _without_weights(index: Index) -> Index:
    """They take memory for each row, and are read again if a past phase is ever needed."""
    return replace(index, row_weights=None, sources={key: _without_weights(own) for key, own in index.sources.items()})
