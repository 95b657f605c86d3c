"""Finds the settings of any phase of a timeline, from those that the user gives now and that phase's recipe."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from headrace.config.pipeline_settings import BatchMix, SomeSettings, SourceTable
from headrace.config.plans import with_plans
from headrace.config.targets import INSTANCE, held, instance, walk
from headrace.fields.added import task_class
from headrace.pipeline.resume import is_changeable
from headrace.tables.indexed import Tables

_OF_THE_ORDER = ("loader.batch_size", "loader.drop_last", "text.max_length", "buckets.batch_size")
_DROPPED = {"0": 0}  # the weight that a recipe has for a source that the settings no longer name


def with_sources_of(settings: SomeSettings, recipe: Mapping[str, Any], tables: Tables) -> SomeSettings:
    """The settings with a recipe's sources first, in its order. One that they lack stays, with a weight of 0."""
    given = {name: source for name, source in settings.data.sources.items() if not source.is_dropped}
    if not (given and recipe["data.sources"]):
        return settings
    sources = {name: given.get(name) or _dropped(name, recipe, tables) for name in recipe["data.sources"]}
    return settings.changed({"data.sources": sources | given})


def _dropped(name: str, recipe: Mapping[str, Any], tables: Tables) -> SourceTable:
    prefix, (training, *validation) = f"data.sources.{name}.", tables.by_source()[name].indexes
    columns = {
        key.removeprefix(f"{prefix}columns."): own for key, own in recipe.items() if key.startswith(f"{prefix}columns.")
    }
    return SourceTable(
        path=training.root,
        weight=0,
        columns={role: column for role, column in columns.items() if column},
        version=training.table_version,
        val_path=validation[0].root if validation else None,
        is_dropped=True,
    )


def entries_of_dropped(settings: SomeSettings, recipe: Mapping[str, Any]) -> dict[str, Any]:
    """The recipe's entries for the sources that have been dropped, which keep all but their weight."""
    prefixes = tuple(f"data.sources.{name}." for name, source in settings.data.sources.items() if source.is_dropped)
    kept = {key: value for key, value in recipe.items() if prefixes and key.startswith(prefixes)}
    return kept | {f"{prefix}weight": _DROPPED for prefix in prefixes}


def for_order(settings: SomeSettings, recipe: Mapping[str, Any]) -> SomeSettings:
    """The settings under which the order is a recipe's. Its transforms and functions are left as they are."""
    values = {key: value for key, value in recipe.items() if key.partition(" of ")[0] in _OF_THE_ORDER}
    plans = {key: _by_step(plan) for key, plan in values.items() if isinstance(plan, dict)}
    kept = {key: plan for key, plan in settings.plans.items() if key not in values}
    weights = {name: _by_step(recipe[f"data.sources.{name}.weight"]) or None for name in recipe["data.sources"]}
    sources = {name: settings.data.sources[name].changed({"weight": weight}) for name, weight in weights.items()}
    settings = _with_values(settings, {key: value for key, value in values.items() if key not in plans})
    return settings.changed({"data.sources": sources, "plans": kept | plans})


def as_recorded(
    settings: SomeSettings, of_task: dict[str, Any], given: Mapping[str, Any], recipe: Mapping[str, Any]
) -> SomeSettings:
    """The settings that have a `recipe`, from those that have the `given` one. `of_task` is their task's, unrecorded.

    An object of the user's script can only be taken from those. Where they lack it, they keep what they have.
    """
    live = {
        (target["_target_"], target[INSTANCE].fingerprint): target
        for target in walk([dict(settings) | {"fields": None}, of_task])
        if target.get(INSTANCE)
    }
    values, settings = {}, for_order(settings.at(0), recipe)
    plans = {key: plan for key, plan in settings.plans.items() if key in _OF_THE_ORDER}
    for key, value in recipe.items():
        if key == "image_size" and isinstance(value, dict):
            plans[key] = {step: _as_size(size) for step, size in _by_step(value).items()}
            values[key] = plans[key][0]
        elif is_changeable(key) and key.partition(" of ")[0] not in _OF_THE_ORDER and not _is_same(key, given, recipe):
            values[key] = _as_setting(key, value, recipe, live)
    values = {key: value for key, value in values.items() if value is not ...}
    return with_plans(_with_values(settings.at(0), values), plans)


def _by_step(plan: Mapping[str, Any]) -> dict[int, Any]:
    return {int(step): value for step, value in plan.items()}


def _as_size(size: int | list[int]) -> int | tuple[int, ...]:
    return size if isinstance(size, int) else size[0] if size[0] == size[1] else tuple(size)


def _is_same(key: str, given: Mapping[str, Any], recipe: Mapping[str, Any]) -> bool:
    code = [name for name in recipe if name.endswith(f" in {key})")]
    return key in given and all(given.get(name) == recipe[name] for name in (key, *code))


def _as_setting(key: str, value: Any, recipe: Mapping[str, Any], live: Mapping[tuple[str, str], Any]) -> Any:
    """A recipe's value as the settings hold it, or `...` if it has an object that is not among the `live` ones."""
    if key == "batch_mix":
        return BatchMix(**value or {})
    if key.startswith("image_size"):
        return _as_size(value)
    objects = [target for target in walk(value) if INSTANCE in target]
    names = [f"the code of {target['_target_']} (object {n} in {key})" for n, target in enumerate(objects, 1)]
    found = [live.get((target["_target_"], recipe.get(name, ""))) for target, name in zip(objects, names, strict=True)]

    def with_objects(own: Any) -> Any:
        if isinstance(own, dict):
            return found.pop(0) if INSTANCE in own else {name: with_objects(item) for name, item in own.items()}
        return list(map(with_objects, own)) if isinstance(own, list) else own

    if None in found:
        return ...
    return tuple(with_objects(value)) if isinstance(value, list) else with_objects(value)


def _with_values(settings: SomeSettings, values: dict[str, Any]) -> SomeSettings:
    """Gives each value to the field that has one of its own, or else to the setting."""
    fields, met, of_settings = dict(settings.fields), set[str](), {k: v for k, v in values.items() if " of " not in k}
    for name, field in task_class(settings).fields.items():
        own = {}
        for attribute, declared in field.settings().items():
            key = f"{declared.key} of {name}" if declared.key in met else declared.key
            met.add(declared.key)
            if key in values and name in fields and getattr(field, attribute) is not ...:
                own[attribute] = values[key]
                of_settings.pop(key, None)
            elif key in values:
                of_settings[declared.key] = values[key]
        if own:
            target = fields[name]
            fields[name] = held(replace(instance(target), **own)) if INSTANCE in target else target | own
    return settings.changed(of_settings | {"fields": fields})
