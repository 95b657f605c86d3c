"""The timeline of a run: the recipe and the rows under which each step means one batch. It is the only saved state.

A loader's `state_dict` is a timeline and a step; see `saved_state.py`. A run's folder and a folder of predictions each
keep one too.
"""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from operator import attrgetter
from typing import Any, Self

from headrace.lake.index import Index
from headrace.lake.labels import Label
from headrace.order.batcher import Batcher
from headrace.pipeline import saved_state
from headrace.pipeline.phase import Phase
from headrace.tables.indexed import Tables


@dataclass(frozen=True, kw_only=True)
class Timeline:
    recipe: dict[str, Any]  # with which the run began
    classes: list[Label]
    field_classes: Mapping[str, list[Label]] = field(default_factory=dict)  # of the fields that have their own
    phases: tuple[Phase, ...]  # planned ones too. Of several that begin at one step, the last counts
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

    @classmethod
    def of_state(cls, state: Any, split: str) -> Self:
        """Raises unless it is given the state of a loader or feed on this split."""
        return cls(**saved_state.read(state, split))

    def as_state(self, split: str) -> dict[str, Any]:
        """All of a state but its step."""
        return saved_state.write(split, **vars(self))

    @property
    def is_steered(self) -> bool:
        """Whether it has a change of settings or rows, planned or accepted, other than those of `data.refresh`."""
        return any(phase.changes for phase in self.phases)

    def recipe_of(self, phase: Phase) -> dict[str, Any]:
        return self.recipe | dict(phase.recipe)

    def tables(self, phase: Phase) -> Tables:
        """A phase has no validation rows of the sources that were added after it."""
        validation = list(self.validation)
        if validation and not validation[0].sources.keys() <= phase.rows.sources.keys():
            own = {name: index for name, index in validation[0].sources.items() if name in phase.rows.sources}
            validation = [Index.joined(own)] if own else []
        return Tables([phase.rows, *validation], self.classes, [], self.field_classes)

    # Finding a step.

    def _last_up_to(self, value: Any, key: Callable[[Phase], Any]) -> Phase:
        return self.phases[max(0, bisect_right(self.phases, value, key=key) - 1)]

    def phase_at(self, step: int) -> Phase:
        return self._last_up_to(max(0, step), attrgetter("first_step"))

    def phase_of(self, epoch: int) -> Phase:
        """The phase in which an epoch begins."""
        return self._last_up_to((max(0, epoch), False), attrgetter("first_epoch", "is_rest"))

    def next_change(self, step: int) -> int | None:
        """The first step after this one at which a phase begins."""
        later = bisect_right(self.phases, step, key=attrgetter("first_step"))
        return self.phases[later].first_step if later < len(self.phases) else None

    def epoch_of(self, step: int) -> int:
        phase = self.phase_at(step)
        return phase.first_epoch + (step - phase.first_step) // phase.epoch_steps

    def first_step_of(self, epoch: int) -> int:
        """Under `data.refresh`, the epochs whose files have yet to be chosen are taken to get no new ones."""
        phase = self.phase_of(epoch)
        return phase.first_step + (epoch - phase.first_epoch) * phase.epoch_steps

    def steps_in(self, epoch: int) -> int:
        return self.first_step_of(epoch + 1) - self.first_step_of(epoch)

    def has_like_epochs(self, first_epoch: int = 0) -> bool:
        """Whether all epochs from this one on have as many steps."""
        epochs = {phase.first_epoch + later for phase in self.phases for later in (0, 1)}
        return len({self.steps_in(max(epoch, first_epoch)) for epoch in epochs}) == 1

    def samples_before(self, step: int) -> int:
        """Every step counts as a full batch."""
        return self.phase_at(step).totals_before(step)[0]

    def tokens_before(self, step: int) -> int:
        """In packed sequences, padding included."""
        return self.phase_at(step).totals_before(step)[1]

    def step_with_tokens(self, tokens: int) -> int:
        """The most steps of packed sequences that hold no more than so many tokens."""
        phase = self._last_up_to(tokens, attrgetter("tokens_before"))
        return phase.first_step + (tokens - phase.tokens_before) // (phase.batch_size * phase.sample_tokens)

    # Changing it.

    def measured(self, phase: Phase, batcher: Batcher) -> Self:
        """Fills in the sizes that phases lack if they were saved without. Those all have one batch size."""
        if phase.epoch_steps:
            return self
        phases, size, tokens = [], batcher.mean_batch_size, batcher.order.sequence_length
        for own, following in pairwise([*self.phases, None]):
            assert own
            steps = batcher.steps_per_epoch if own is phase else own.epoch_steps
            if following and not steps:
                steps = (following.first_step - own.first_step) // (following.first_epoch - own.first_epoch)
            own = replace(own, samples_before=own.first_step * size, tokens_before=own.first_step * size * tokens)
            phases.append(replace(own, epoch_steps=steps, batch_size=size, sample_tokens=tokens))
        return replace(self, phases=tuple(phases))

    def up_to(self, step: int) -> Self:
        """Without the phases that begin after a step. Under `data.refresh`, later epochs choose their files again."""
        phases = self.phases[: bisect_right(self.phases, step, key=attrgetter("first_step"))]
        return replace(self, phases=phases, settled_epochs=min(self.settled_epochs, self.epoch_of(step) + 1))

    def without_changes_from(self, step: int) -> Self:
        """Without the first change that was accepted at this step or later, and all that followed it."""
        for number, phase in enumerate(self.phases):
            if phase.is_accepted and phase.first_step >= step:
                begun = max(1, self.epoch_of(phase.first_step - 1) + 1) if phase.first_step else 1
                return replace(self, phases=self.phases[:number], settled_epochs=min(self.settled_epochs, begun))
        return self

    def with_tables(self, changed: Mapping[Index, Index]) -> Self:
        """The timeline with other indexes for some single tables, in every phase that reads them."""
        known = dict(changed)

        def now(index: Index) -> Index:
            if index not in known and any(table in changed for table in index.sources.values()):
                known[index] = Index.joined({key: now(table) for key, table in index.sources.items()})
            return known.get(index, index)

        phases = tuple(replace(phase, rows=now(phase.rows)) for phase in self.phases)
        return replace(self, phases=phases, validation=list(map(now, self.validation))) if changed else self

    def without_weights(self) -> Self:
        """They take memory for each row, and are read again if a past phase is ever needed."""
        tables = {table for phase in self.phases for table in phase.rows.tables if table.row_weights is not None}
        return self.with_tables({table: replace(table, row_weights=None) for table in tables if table.weighting})
