"""The ways to come by all that a phase's pipeline is built from: anew, from a state, or from another phase."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from headrace.config.pipeline_settings import PipelineSettings
from headrace.lake.storage import Storage
from headrace.pipeline import past_settings, resume
from headrace.pipeline.indexing import index_tables
from headrace.pipeline.opened import Opened
from headrace.pipeline.phase import Phase
from headrace.pipeline.phases import with_future
from headrace.pipeline.recipe import fingerprints, table_recipe, whole_recipe
from headrace.pipeline.steering import Given, Resume, steered, with_snapshot_size
from headrace.pipeline.timeline import Timeline
from headrace.tables.field_classes import with_field_classes
from headrace.tables.indexed import Tables, still_valid

log = logging.getLogger("headrace")

Pipeline = Any  # whose module imports this one
_REFUSAL = resume.Refusal("Cannot resume from that state", "start afresh", "accept_changes=True")


class Opening(NamedTuple):
    given: Given
    opened: Opened[Any]
    timeline: Timeline
    phase: Phase
    settings: PipelineSettings  # that have the phase's recipe
    lacking: tuple[str, ...] = ()  # see `Pipeline.lacking`


def new(settings: PipelineSettings, tables: Tables | None) -> Opening:
    storage = Storage(settings.storage, settings.cache)
    tables = with_field_classes(settings, storage, tables or index_tables(settings, storage))
    opened = Opened(settings.at(0), storage, tables)
    given = _given(opened, opened.settings)
    timeline = Timeline.of(given.recipe, tables)
    timeline = with_future(replace(timeline, phases=()), opened, opened.settings, timeline.phases[0])
    return Opening(given, opened, timeline, timeline.phases[0], opened.settings)


def _given(opened: Opened[Any], settings: PipelineSettings) -> Given:
    task_recipe = opened.task_recipe(settings)
    return Given(settings, task_recipe, whole_recipe(settings, task_recipe), {})


def as_saved(settings: PipelineSettings, timeline: Timeline, phase: Phase) -> Opening:
    """One phase of a timeline as it stands. The settings are those of any of its phases."""
    last = timeline.phases[-1]
    settings = resume.as_begun(settings.at(0), timeline.recipe_of(last))
    if timeline.is_steered:
        settings = past_settings.with_sources_of(settings, timeline.recipe_of(last), timeline.tables(last))
        return of_phase(Given(settings, {}, {}, None), timeline, phase)
    storage = Storage(settings.storage, settings.cache)
    opened = Opened(settings, storage, still_valid(timeline.tables(phase), settings, storage))
    given = _given(opened, settings)
    return Opening(given, opened, replace(timeline, recipe=given.recipe), phase, settings)


def of_phase(given: Given, timeline: Timeline, phase: Phase, checked: Tables | None = None) -> Opening:
    """Any phase of a timeline. `checked` has its tables, if those have been found unchanged already."""
    settings, recipe, is_given = given.settings, timeline.recipe_of(phase), phase.recipe == given.changed
    if not is_given:
        settings = past_settings.as_recorded(settings, given.task_recipe, given.recipe, recipe)
    storage = Storage(settings.storage, settings.cache)
    opened = Opened(
        settings.at(phase.first_step), storage, checked or still_valid(timeline.tables(phase), settings, storage)
    )
    return Opening(
        given, opened, timeline, phase, settings, () if is_given else _lacking(given, opened, settings, recipe)
    )


def _lacking(given: Given, opened: Opened[Any], settings: PipelineSettings, recipe: dict[str, Any]) -> tuple[str, ...]:
    """The entries of a recipe that the settings which were found for it do not have."""
    now = whole_recipe(settings, opened.task_recipe(settings), recipe)
    now |= {name: own for name, own in fingerprints(given.recipe).items() if name in now and not name.endswith(")")}
    changed = resume.differences(recipe, now, opened.tables.indexes[0], settings)
    code = {name for name in changed if name in fingerprints(now)} - {*resume.cannot_change(changed, recipe, now)}
    return tuple(name.removeprefix("the code of ") for name in changed if name in code or resume.is_changeable(name))


def refreshed(pipe: Pipeline, phase: Phase) -> Opening:
    """The phase that `data.refresh` has found to follow the pipeline's. What is planned after it is worked out anew."""
    step, timeline = phase.first_step, pipe.timeline.up_to(phase.first_step).without_weights()
    samples_before, tokens_before = pipe.phase.totals_before(step)
    phase = replace(phase, recipe=pipe.phase.recipe, samples_before=samples_before, tokens_before=tokens_before)
    opening = of_phase(pipe.given, timeline, phase)
    timeline = with_future(
        replace(timeline, settled_epochs=phase.first_epoch + 1), opening.opened, opening.settings, phase
    )
    return opening._replace(timeline=timeline, phase=timeline.phase_at(step))


def restored(pipe: Pipeline, state: Mapping[str, Any], *, accept_changes: bool) -> Opening | None:
    """See `Pipeline.restored`. It returns None if the pipeline goes on from the state as it is."""
    saved, given = Timeline.of_state(state, pipe.split.name), pipe.given
    wish = Resume(
        saved=saved,
        step=state["step"] if pipe.split.training else saved.phases[-1].first_step,
        refusal=_REFUSAL,
        accept_changes=accept_changes,
        also={},
        code=fingerprints(given.recipe),  # since calls may have changed what the user's code refers to
        is_legacy=state["version"] == 1,
    )
    is_steered, task_recipe = saved.is_steered or pipe.timeline.is_steered, given.task_recipe
    if not pipe.split.training:
        task_recipe, wish = pipe.split.samples.recipe(), replace(wish, accept_changes=accept_changes or is_steered)
    settings = wish.settings(given.settings)
    changes = wish.changes(settings, with_snapshot_size(task_recipe, given.settings, settings))
    if not pipe.split.training and (changes or is_steered):  # validation has nothing to carry across a change
        return None
    pinned = saved.tables(saved.phase_at(wish.step))
    has_same_rows = pinned.fingerprints() == pipe.tables.fingerprints()
    has_same_choices = table_recipe(pipe.settings).items() <= table_recipe(settings).items()  # for each `auto`
    has_same_buckets = saved.phase_at(wish.step).buckets == pipe.phase.buckets or not pipe.split.training
    if has_same_rows and has_same_choices and has_same_buckets and not (changes or is_steered or pipe.refreshes):
        is_logged = any(table.table_version is not None for table in pinned.indexes[0].tables)
        step = wish.step if pipe.split.training else None
        checked = still_valid(pinned, settings, pipe.storage, step=step) if is_logged else pinned
        if not any(table.left_out for table in checked.indexes[0].tables):
            return None
    if pipe.split.training:
        timeline, opened, given = steered(wish, given.settings, task_recipe)
        opening = Opening(given, opened, timeline, timeline.phase_at(wish.step), given.settings)
    else:
        opening = of_phase(given._replace(settings=settings), saved, saved.phases[-1])
    if not has_same_rows and not pipe.refreshes:
        _warn_of_other_rows(pipe, opening.timeline)
    return opening


def _warn_of_other_rows(pipe: Pipeline, timeline: Timeline) -> None:
    has_same_classes = (timeline.classes, timeline.field_classes) == (
        pipe.timeline.classes,
        pipe.timeline.field_classes,
    )
    changed = "rows" if has_same_classes else "rows and classes"
    kept = "keep the ids that they began with" if timeline.is_steered else "keep to the old ones"
    log.warning(
        f"The table's {changed} have changed since that state was saved, and the resumed batches {kept}. So take "
        "`classes`, `sources`, `validation`, `batch` and `locate` from loader.pipe, or pipe.restored(state)."
    )
