"""Goes on from a saved timeline at some step. Whatever has changed since, settings or rows, begins a phase there."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from headrace.config.pipeline_settings import PipelineSettings
from headrace.errors import HeadraceError
from headrace.lake.index import Index
from headrace.lake.storage import Storage
from headrace.pipeline import past_settings, resume
from headrace.pipeline.narrowing import with_new_selections
from headrace.pipeline.opened import Opened
from headrace.pipeline.orders import training_batcher
from headrace.pipeline.phases import following, with_future
from headrace.pipeline.recipe import fingerprints, whole_recipe
from headrace.pipeline.timeline import Timeline
from headrace.tables.indexed import Tables, source_of, still_valid

log = logging.getLogger("headrace")


class Given(NamedTuple):
    """What the user has given, from which the settings of every phase are found."""

    settings: PipelineSettings  # with the plans, and with what was chosen for each `auto`
    task_recipe: dict[str, Any]  # at step 0, before it is `recorded`
    recipe: dict[str, Any]  # the whole, with the fingerprints that the user's code had before any call
    changed: Mapping[str, Any] | None  # the `Phase.recipe` of the phases that have these settings, if that is known


@dataclass(frozen=True, kw_only=True)
class Resume:
    """A wish to go on from a saved timeline."""

    saved: Timeline
    step: int
    refusal: resume.Refusal
    accept_changes: bool
    also: Mapping[str, Any]  # further entries of the recipe, which never change
    code: Mapping[str, Any]  # the fingerprints, if this process has taken them already
    is_legacy: bool = False  # whether the saved ones are of another kind

    def settings(self, given: PipelineSettings) -> PipelineSettings:
        """The settings with each `auto` as it began, and with the run's sources in their order."""
        timeline = self.saved.without_changes_from(self.step)
        recipe = timeline.recipe_of(phase := timeline.phase_at(self.step))
        settings = resume.as_begun(given.at(0), recipe)
        if self.accept_changes or self.saved.is_steered:
            return past_settings.with_sources_of(settings, recipe, timeline.tables(phase))
        return settings

    def changes(self, settings: PipelineSettings, task_recipe: Mapping[str, Any]) -> dict[str, str]:
        """How the settings differ from those before the step, in words, by entry. Raises unless that is allowed."""
        timeline = self.saved.without_changes_from(self.step)
        before = timeline.recipe_of(phase := timeline.phase_at(self.step))
        now = self.recipe(settings, task_recipe, before, compared=True) | dict(self.also)
        if not (changes := resume.differences(before, now, phase.rows, settings)):
            return changes
        recorded = self.saved.phase_at(self.step)  # which has them already, if they were accepted at this very step
        if not (
            self.accept_changes or resume.differences(self.saved.recipe_of(recorded), now, recorded.rows, settings)
        ):
            return changes
        if not self.accept_changes:
            raise resume.refused(changes, before, now, self.refusal)
        if fixed := resume.cannot_change(changes, before, now):
            raise resume.refused({name: changes[name] for name in fixed}, before, now, self.refusal)
        return changes

    def recipe(
        self,
        settings: PipelineSettings,
        task_recipe: Mapping[str, Any],
        before: dict[str, Any],
        *,
        compared: bool = False,
    ) -> dict[str, Any]:
        now = whole_recipe(settings, task_recipe, before if compared else None)
        code = {} if compared and self.is_legacy else dict(self.code)
        return now | code | past_settings.entries_of_dropped(settings, before)


def steered(
    wish: Resume, given: PipelineSettings, task_recipe: dict[str, Any] | None = None
) -> tuple[Timeline, Opened[PipelineSettings], Given]:
    """The timeline to go on with, its opened tables at that step, and what was given.

    Changes that were accepted at the step or later are worked out again, so a run may go back to an earlier checkpoint.
    """
    step, settings, storage = wish.step, wish.settings(given), Storage(given.storage, given.cache)
    changes = wish.changes(settings, with_snapshot_size(task_recipe or {}, given, settings))
    timeline = _rewound(wish.saved.without_changes_from(step), settings, step)
    phase, was_cut = timeline.phase_at(step), len(timeline.phases) < len(wish.saved.phases)
    before, saved = timeline.recipe_of(phase), timeline.tables(phase)
    # Under data.refresh, an epoch that has yet to choose its files will not have the deleted rows anyway.
    is_chosen = not settings.data.refresh or not phase.epoch_steps or timeline.epoch_of(step) < timeline.settled_epochs
    tables = still_valid(saved, settings, storage, step=step if is_chosen else None)
    if any(name.endswith(".filter") or name == "data.sources" for name in changes):
        tables = with_new_selections(settings, storage, tables, step)
    opened = Opened(settings.at(step), storage, tables)
    if task_recipe is None:
        task_recipe = opened.task_recipe(settings) | _wanted_snapshot_size(opened, given, settings)
    task_recipe = with_snapshot_size(task_recipe, given, settings)
    lines = [*wish.changes(settings, task_recipe).values(), *_rows_left_out(settings, tables, step)]
    lines += _moved_rows(timeline, opened, step)
    now = wish.recipe(settings, task_recipe, before)
    if not lines:
        if not timeline.is_steered:
            timeline = replace(timeline, recipe=now)
        if was_cut:
            timeline = with_future(timeline.up_to(step), opened, settings)
        return timeline, opened, Given(settings, task_recipe, now, phase.recipe)
    for line in lines:
        log.info(f"From step {step:,}: {line}.")
    old = past_settings.for_order(settings, before).at(step)
    if not phase.epoch_steps:
        timeline = timeline.measured(phase, training_batcher(old, opened.orders(old), phase, step - 1))
    timeline, rows = _with_tables(timeline.up_to(step), saved, tables)
    begun = following(opened, timeline.phases[-1], old, settings.at(step), step)
    new = replace(
        begun, rows=rows, recipe=_changed_entries(timeline.recipe, now), changes=tuple(lines), is_accepted=True
    )
    return with_future(timeline, opened, settings, new), opened, Given(settings, task_recipe, now, new.recipe)


def _wanted_snapshot_size(opened: Opened[Any], given: PipelineSettings, settings: PipelineSettings) -> dict[str, Any]:
    """The size that a new run would choose for its snapshot."""
    if not (given.snapshot.enabled and given.snapshot.is_auto("size")):
        return {}
    size = opened.snapshot_size_for(settings.model_copy(update={"snapshot": given.snapshot}))
    return {"snapshot.size": size} if size else {}


def with_snapshot_size(recipe: dict[str, Any], given: PipelineSettings, settings: PipelineSettings) -> dict[str, Any]:
    """The run's snapshot serves smaller images too. For larger ones `auto` differs from it, and so is refused."""
    if given.snapshot.is_auto("size") and (size := recipe.get("snapshot.size")):
        return recipe | {"snapshot.size": max(size, settings.snapshot.size or 0)}
    return recipe


def _rewound(timeline: Timeline, settings: PipelineSettings, step: int) -> Timeline:
    """Takes back what was left out at this step or later. Deleted rows stay out, from here on, unless it is pinned."""
    changed, own = dict[Index, Index](), settings.by_source() or {"": settings}
    for rows in {*(phase.rows for phase in timeline.phases), *timeline.validation}:
        for key, table in (rows.sources or {"": rows}).items():
            source = own.get(source_of(key, own))
            left_out = table.left_out.rewound(step, keeps_deleted=not source or source.data.version is None)
            if left_out is not table.left_out:
                changed[table] = changed.get(table) or replace(table, left_out=left_out)
    return timeline.with_tables(changed)


def _rows_left_out(settings: PipelineSettings, tables: Tables, step: int) -> Iterator[str]:
    for key, own in tables.by_source().items():
        left_out, path = (
            own.indexes[0].left_out,
            f"data.sources.{key.rpartition('@')[0] or key}" if key else "data.path",
        )
        count, deleted = (len(rows.at(step)) - len(rows.at(step - 1)) for rows in (left_out, left_out.deleted()))
        if deleted:
            yield f"{deleted:,} rows that {path} has since deleted or changed are left out"
        if count > deleted:
            yield f"{count - deleted:,} rows of {path} are left out by the filter"


def _moved_rows(timeline: Timeline, opened: Opened[Any], step: int) -> list[str]:
    """Says if rows now lie in other buckets. Raises within an epoch, since it cannot be told which it has given."""
    saved = timeline.phase_at(step).buckets
    if all(saved.get(key, own) == own for key, own in opened.bucket_digests.items()):
        return []
    line = f"files that cells name have changed, and buckets.by={opened.settings.buckets.by} puts them in other buckets"
    if step and (opened.settings.data.sources or step != timeline.first_step_of(timeline.epoch_of(step))):
        raise HeadraceError(
            f"Since step {step:,} was saved, {line}. The rest of this epoch would repeat some rows and miss others. "
            "Restore the files, or begin a new run from the saved weights."
        )
    return [line]


def _with_tables(timeline: Timeline, saved: Tables, now: Tables) -> tuple[Timeline, Index]:
    """Records the rows that are left out, and the new sources. Returns the timeline, and its training rows from now."""
    before, changed, each = saved.by_source(), dict[Index, Index](), dict[str, list[Index]]()
    for key, own in now.by_source().items():
        each[key] = list(own.indexes)
        for number, old in enumerate(before[key].indexes if key in before else ()):
            if len(own.indexes[number].left_out) > len(old.left_out):
                changed[old] = replace(old, left_out=own.indexes[number].left_out)
            each[key][number] = changed.get(old, old)
    timeline = timeline.with_tables(changed)
    if each.keys() == before.keys():
        return timeline, timeline.phases[-1].rows
    validation = {key: indexes[1] for key, indexes in each.items() if len(indexes) > 1}
    rows = Index.joined({key: indexes[0] for key, indexes in each.items()})
    return replace(timeline, validation=[Index.joined(validation)] if validation else []), rows


def _changed_entries(begun: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """The `Phase.recipe` that makes `now` of the recipe with which the run began. Code that is gone has None."""
    gone = dict.fromkeys(fingerprints(begun).keys() - now.keys())
    return dict(sorted(gone.items())) | {
        name: own for name, own in now.items() if name not in begun or begun[name] != own
    }
