"""Decides whether some settings may go on from a saved timeline. Loaders, runs and predictions all ask here."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import yaml

from headrace.config.pipeline_settings import SomeSettings
from headrace.config.targets import walk
from headrace.errors import HeadraceError
from headrace.imports import application
from headrace.pipeline.recipe import fingerprints, without_nan
from headrace.pipeline.timeline import Timeline
from headrace.tables.task_columns import joins_documents
from headrace.urls import redact_settings

# The other `auto` settings keep their usual value, or stop a run for which it is wrong.
_CHOSEN = ("shuffle.window_bytes", "shuffle.window_rows", "loader.drop_last", "snapshot.size")


class Refusal(NamedTuple):
    """The words before and after the list of changed settings."""

    opening: str
    way_out: str


def accepted(
    saved: Timeline, settings: SomeSettings, recipe_of: Callable[[SomeSettings], dict[str, Any]], refusal: Refusal
) -> SomeSettings:
    """The settings to go on with, in which each `auto` has the value that it began with.

    Raises, listing the differences, unless their recipe is the saved one. `recipe_of` gives it as `recorded` does.
    """
    settings = _as_begun(settings, saved.recipe)
    now = recipe_of(settings)
    accepts_code = hasattr(settings, "run") and settings.run.accept_changed_code
    if changes := changed_settings(_with_versions_read(saved, now), now, accept_changed_code=accepts_code):
        lines = [f"{refusal.opening} with other settings:", *changes, f"Restore them, or {refusal.way_out}."]
        has_other_augment = any(change.startswith("  augment was") for change in changes)
        if has_other_augment and (name := _shipped_augment(saved.recipe["augment"])):
            lines.append(f"The run began with the transforms of augment={name}.")
        raise HeadraceError("\n".join(lines))
    return settings


def _as_begun(settings: SomeSettings, recipe: dict[str, Any]) -> SomeSettings:
    if settings.shuffle.is_auto("sequences") and joins_documents(settings):
        shuffle = settings.shuffle.with_chosen(sequences=recipe["shuffle.sequences"])
        settings = settings.model_copy(update={"shuffle": shuffle})
    for key in _CHOSEN:
        section, name = key.split(".")
        if key in recipe and getattr(settings, section).is_auto(name):
            settings = settings.changed({key: recipe[key]})
    return settings


def _with_versions_read(saved: Timeline, now: dict[str, Any]) -> dict[str, Any]:
    """The saved recipe, as if it had pinned the versions that it read. A resume may pin those that it read unasked."""
    index = saved.phases[-1].rows
    of_sources = {f"data.sources.{name}.version": own.table_version for name, own in index.sources.items()}
    read = of_sources or {"data.version": index.table_version}
    return saved.recipe | {name: version for name, version in read.items() if now.get(name) is not None}


def changed_settings(before: dict[str, Any], now: dict[str, Any], *, accept_changed_code: bool) -> list[str]:
    """A line for each difference between two recipes. A setting that was not saved, as it did not apply, is skipped."""
    before, code, lines = redact_settings(before), fingerprints(now), []
    for name, value in now.items():
        if name not in before or without_nan(before[name]) == without_nan(value):
            continue
        if name not in code:
            lines.append(f"  {name} was {json.dumps(before[name])}, and is now {json.dumps(value)}")
        elif not accept_changed_code:
            lines.append(f"  {name} changed, or a value that it uses (run.accept_changed_code=true accepts that)")
    return lines


def _shipped_augment(transforms: Any) -> str | None:
    """The value of `augment` that lists the same kinds of transform, if just one does."""

    def kinds(listed: Any) -> list[str]:
        return [target["_target_"] for target in walk(listed)]

    paths = application.folder("conf").glob("augment/*.yaml")
    names = [path.stem for path in paths if kinds(yaml.safe_load(path.read_text())) == kinds(transforms)]
    return names[0] if len(names) == 1 else None
