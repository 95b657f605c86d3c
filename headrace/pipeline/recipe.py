"""The recipe of a pipeline: the settings that decide its batches, which a resume must keep.

Every setting is in it, unless its section lists it in `outside_recipe`. So a new one cannot be forgotten.
"""

import json
from collections.abc import Mapping
from typing import Any

from headrace.config.pipeline_settings import PLANNABLE, PipelineSettings, SourceTable
from headrace.config.section import Section
from headrace.config.targets import recipe_entries
from headrace.fields.added import task_class
from headrace.tables.task_columns import columns_read, joins_documents, roles_found, selections
from headrace.urls import redact_settings

_OF_EACH_TABLE = {*SourceTable.model_fields, "val_fraction"}


def table_recipe(settings: PipelineSettings) -> dict[str, Any]:
    """The part of the recipe that is known without reading the table, by setting name.

    `Samples.recipe` gives the task's own part.
    """
    recipe: dict[str, Any] = {}
    for name in PipelineSettings.model_fields:
        if name not in settings.outside_recipe:
            value = getattr(settings, name)
            recipe |= value.recipe(name) if isinstance(value, Section) else {name: value}
    recipe = {key: value for key, value in recipe.items() if key.removeprefix("data.") not in _OF_EACH_TABLE}
    for own in settings.each_table():
        recipe |= _of_table(own)
    recipe["fields"] = {name: str(own.get("_target_")).rpartition(".")[2] for name, own in settings.fields.items()}
    if not joins_documents(settings):
        del recipe["shuffle.sequences"]
    return recipe


def _of_table(settings: PipelineSettings) -> dict[str, Any]:
    """The settings that choose from one table, each in a form that does not depend on how it was written."""
    data, columns = settings.data, columns_read(settings)
    roles = {*columns, *set(task_class(settings).optional_roles) - roles_found(settings)}
    filters = [selection.filter and selection.filter.canonical for selection in selections(settings)]
    own = {name: value for name, value in data if name in _OF_EACH_TABLE and name not in data.outside_recipe}
    own |= {
        "filter": filters[0],
        "val_filter": filters[1] if data.val_filter else None,
        "val_path": data.val_path and "set",
        **{f"columns.{role}": columns.get(role) for role in sorted(roles)},
    }
    return {data.setting(name): value for name, value in own.items()}


def recorded(recipe: Mapping[str, Any], saved: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """A recipe as it is saved: JSON values without secrets, and a fingerprint of each piece of the user's code.

    To compare it with one that was `saved`, pass that.
    """
    entries = (entry for setting, value in recipe.items() for entry in recipe_entries(setting, value, saved).items())
    return redact_settings(dict(entries))


def whole_recipe(
    settings: PipelineSettings, of_task: Mapping[str, Any], saved: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The `recorded` recipe, given the task's part at step 0. A planned setting has its whole plan."""
    plans = {key: plan for key, plan in settings.plans.items() if key in PLANNABLE}
    return recorded(table_recipe(settings) | dict(of_task) | plans, saved)


def fingerprints(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Those entries of a recorded recipe."""
    return {name: value for name, value in recipe.items() if name.startswith("the code of")}


def without_nan(value: Any) -> Any:
    """A JSON value with null for NaN and infinity, which JSON lacks."""
    return json.loads(json.dumps(value), parse_constant=lambda _: None)


def as_json(settings: dict[str, Any]) -> dict[str, Any]:
    """Some settings as JSON values, without secrets."""
    return redact_settings(json.loads(json.dumps(settings, default=repr)))
