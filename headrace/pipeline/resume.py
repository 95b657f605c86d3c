"""Decides whether some settings may go on from a saved timeline. Loaders, runs and predictions all ask here."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import yaml

from headrace.config.pipeline_settings import SomeSettings
from headrace.config.targets import walk
from headrace.errors import HeadraceError
from headrace.imports import application
from headrace.lake.index import Index
from headrace.pipeline.recipe import fingerprints, without_nan
from headrace.pipeline.timeline import Timeline
from headrace.tables.task_columns import joins_documents
from headrace.urls import redact_settings

# The other `auto` settings keep their usual value, or stop a run for which it is wrong.
_CHOSEN = ("shuffle.window_bytes", "shuffle.window_rows", "loader.drop_last", "snapshot.size", "buckets.values")
# These may change in the middle of a run. A recipe has the first kind again for each further field: "augment of NAME".
CHANGEABLE = (
    *("image_size", "augment", "val_augment", "views", "text.max_length", "text.mask_probability"),
    *("loader.batch_size", "loader.drop_last", "batch_mix", "batch_steps", "map", "val_map", "collate"),
    *("buckets.batch_size", "buckets.image_size"),
)
_CHOOSES_ROWS = re.compile(r"data(\.sources\..+)?\.(filter|weight)")
_VERSION = re.compile(r"data(\.sources\..+)?\.version")


class Refusal(NamedTuple):
    """The words before and after the list of changed settings."""

    opening: str
    way_out: str
    accepting: str = ""  # how to have changes accepted, if they can be


def accepted(
    saved: Timeline, settings: SomeSettings, recipe_of: Callable[[SomeSettings], dict[str, Any]], refusal: Refusal
) -> SomeSettings:
    """The settings to go on with, in which each `auto` has the value that it began with.

    Raises, listing the differences, unless their recipe is the saved one. `recipe_of` gives it as `recorded` does.
    """
    settings = as_begun(settings, saved.recipe)
    now = recipe_of(settings)
    if changes := differences(saved.recipe, now, saved.phases[-1].rows, settings):
        raise refused(changes, saved.recipe, now, refusal)
    return settings


def as_begun(settings: SomeSettings, recipe: dict[str, Any]) -> SomeSettings:
    if settings.shuffle.is_auto("sequences") and joins_documents(settings):
        shuffle = settings.shuffle.with_chosen(sequences=recipe["shuffle.sequences"])
        settings = settings.model_copy(update={"shuffle": shuffle})
    for key in _CHOSEN:
        section, name = key.split(".")
        if key in recipe and getattr(settings, section).is_auto(name):
            settings = settings.changed({key: recipe[key]})
    return settings


def differences(before: dict[str, Any], now: dict[str, Any], rows: Index, settings: Any) -> dict[str, str]:
    """As `changed_settings`, by entry. A resume may pin the versions of `rows`, which the run has read unasked."""
    of_sources = {f"data.sources.{name}.version": own.table_version for name, own in rows.sources.items()}
    read = of_sources or {"data.version": rows.table_version}
    before = before | {name: version for name, version in read.items() if now.get(name) is not None}
    accepts_code = hasattr(settings, "run") and settings.run.accept_changed_code
    return _lines(before, now, accept_changed_code=accepts_code)


def changed_settings(before: dict[str, Any], now: dict[str, Any], *, accept_changed_code: bool) -> list[str]:
    """A line for each difference between two recipes. A setting that was not saved, as it did not apply, is skipped."""
    return [f"  {line}" for line in _lines(before, now, accept_changed_code=accept_changed_code).values()]


def _lines(before: dict[str, Any], now: dict[str, Any], *, accept_changed_code: bool) -> dict[str, str]:
    before, code, lines = redact_settings(before), fingerprints(now), {}
    for name, value in now.items():
        if name not in before or before[name] == value or without_nan(before[name]) == without_nan(value):
            continue
        if name not in code:
            lines[name] = f"{name} was {json.dumps(before[name])}, and is now {json.dumps(value)}"
        elif not accept_changed_code and before[name] is not None:
            lines[name] = f"{name} changed, or a value that it uses (run.accept_changed_code=true accepts that)"
    return lines


def is_changeable(name: str) -> bool:
    """Whether an entry of a recipe is one of `CHANGEABLE`."""
    return name.partition(" of ")[0] in CHANGEABLE


def cannot_change(names: dict[str, str], before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Those of some changed entries that a run must keep."""
    fixed = {name: value for name, value in now.items() if not is_changeable(name)}
    fixed_code = {f"the code of {target['_target_']}" for target in walk(fixed)}

    def may_change(name: str) -> bool:
        if name in fingerprints(now):  # "the code of f", "… f (object 1 in map)" or "… the objects in map"
            _, found, setting = name.removesuffix(")").rpartition(" in ")
            return is_changeable(setting) if found else name not in fixed_code
        if name == "data.sources":  # a lone table is shuffled by another seed than a source
            return bool(before[name] and now[name])
        return is_changeable(name) or bool(
            _CHOOSES_ROWS.fullmatch(name) or (_VERSION.fullmatch(name) and now[name] is None)
        )

    return [name for name in names if not may_change(name)]


def refused(changes: dict[str, str], before: dict[str, Any], now: dict[str, Any], refusal: Refusal) -> HeadraceError:
    lines = [f"{refusal.opening} with other settings:", *(f"  {line}" for line in changes.values())]
    lines.append(f"Restore them, or {refusal.way_out}.")
    if refusal.accepting and (fixed := cannot_change(changes, before, now)):
        lines.append(f"A run cannot change {', '.join(fixed)}, even with {refusal.accepting}.")
    elif refusal.accepting:
        lines.append(f"Or go on with the new ones from the saved step, with {refusal.accepting}.")
    if "augment" in changes and (name := _shipped_augment(before["augment"])):
        lines.append(f"The run began with the transforms of augment={name}.")
    return HeadraceError("\n".join(lines))


def _shipped_augment(transforms: Any) -> str | None:
    """The value of `augment` that lists the same kinds of transform, if just one does."""

    def kinds(listed: Any) -> list[str]:
        return [target["_target_"] for target in walk(listed)]

    paths = application.folder("conf").glob("augment/*.yaml")
    names = [path.stem for path in paths if kinds(yaml.safe_load(path.read_text())) == kinds(transforms)]
    return names[0] if len(names) == 1 else None
