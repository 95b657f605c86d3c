"""The recipe of a pipeline: the settings that decide its batches, which a resume must keep."""

import json
import re
from typing import Any

from headrace.config.pipeline_settings import PipelineSettings, SomeSettings
from headrace.config.targets import code_digests
from headrace.migrate import current_names
from headrace.samples.task_columns import columns_read, joins_documents, selections, task_class
from headrace.urls import redact_settings

# Settings that older recipes lack, each with the value that gives the batches of those runs.
_BEFORE_THEY_EXISTED = {
    "data.nulls": "objects",
    "data.lists": "objects",
    "data.fill_value": 0,
    "data.list_length": None,
    "batch_steps": [],
    "data.image_bits": 16,
    "data.version": None,
    "data.sources": [],
    "data.refresh": False,
    "data.val_key": None,
    "data.classes": None,
    "data.columns.text_pair": None,
    "text.bucket": False,
    "batch_mix": None,
    "shuffle.lanes": 1,
    "shuffle.sequences": False,
    "train.decay_norms_and_biases": True,
}
# The other `auto` settings keep their usual value, or stop a run for which it is wrong.
_CHOSEN = ("shuffle.window_bytes", "shuffle.window_rows", "loader.drop_last", "snapshot.size")


def _rows_and_columns(settings: PipelineSettings) -> dict[str, Any]:
    """The settings that choose from one table. Its path is not among them, since a table may move."""
    data, columns = settings.data, columns_read(settings)
    filters = [selection.filter and selection.filter.canonical for selection in selections(settings)]
    chosen = {
        "version": data.version,
        "filter": filters[0],
        "val_filter": filters[1] if data.val_filter else None,
        "val_path": data.val_path and "set",
        "val_fraction": data.val_fraction,
        **{f"columns.{role}": columns.get(role) for role in sorted({*columns, *task_class(settings).optional_roles})},
    }
    return {data.setting(name): value for name, value in chosen.items()}


def table_recipe(settings: PipelineSettings) -> dict[str, Any]:
    """The part of the recipe that is known without reading the table, as JSON values by setting name.

    `Samples.recipe` gives the task's own part.
    """
    data = settings.data
    left_out = {"dir", "size"} if settings.snapshot.is_auto("size") else {"dir"}  # the task then chooses the size
    snapshot = settings.snapshot.model_dump(exclude=left_out) if settings.snapshot.enabled else {"enabled": False}
    code = code_digests([settings.task.samples, snapshot.get("steps")], "task.samples")
    code |= code_digests(settings.batch_steps, "batch_steps")
    recipe = {
        "seed": settings.seed,
        "task": settings.task.name,
        "task.samples": settings.task.samples,
        "data.sources": list(data.sources),
        **{f"data.sources.{name}.weight": source.schedule for name, source in data.sources.items()},
        **{name: value for own in settings.each_table() for name, value in _rows_and_columns(own).items()},
        "data.refresh": data.refresh,
        "data.val_key": data.val_key,
        "data.classes": data.classes,
        "data.keep": data.keep,
        **{f"data.{name}": getattr(data, name) for name in ("nulls", "lists", "fill_value", "list_length")},
        "batch_steps": settings.batch_steps,
        "batch_mix": settings.batch_mix.model_dump() if settings.batch_mix.is_on else None,
        "loader.batch_size": settings.loader.batch_size,
        "loader.drop_last": settings.loader.drop_last,
        **{f"sampling.{name}": value for name, value in settings.sampling},
        **{f"shuffle.{name}": value for name, value in settings.shuffle if name != "sequences"},
        **({"shuffle.sequences": settings.shuffle.sequences} if joins_documents(settings) else {}),
        **{f"snapshot.{name}": value for name, value in snapshot.items()},
        **{f"the code of {name}": digest for name, digest in code.items()},
    }
    return as_json(recipe)


def as_begun(settings: SomeSettings, recipe: dict[str, Any]) -> SomeSettings:
    """The settings, with each `auto` that Headrace chooses set to the value that it had in a saved recipe."""
    if settings.shuffle.sequences == "auto" and joins_documents(settings):
        sequences = (_BEFORE_THEY_EXISTED | recipe)["shuffle.sequences"]
        settings = settings.model_copy(update={"shuffle": settings.shuffle.with_chosen(sequences=sequences)})
    for key in _CHOSEN:
        section, name = key.split(".")
        if key in recipe and (own := getattr(settings, section)).is_auto(name):
            settings = settings.model_copy(update={section: own.model_copy(update={name: recipe[key]})})
    return settings


def as_json(recipe: dict[str, Any]) -> dict[str, Any]:
    """The recipe as it is saved, without secrets. A transform object is described by its `repr`, less any address."""
    text = json.dumps(recipe, default=lambda value: re.sub(r" at 0x\w+|__mp_main__\.|__main__\.", "", repr(value)))
    return redact_settings(json.loads(text))


def _comparable(value: Any) -> Any:
    """A setting under today's names, and with null for NaN and infinity, as `run.json` has them."""
    return json.loads(json.dumps(current_names(value)), parse_constant=lambda _: None)


def changed_settings(before: dict[str, Any], now: dict[str, Any], *, accept_changed_code: bool) -> list[str]:
    """A line for each difference between a saved recipe and the present one.

    A setting that was not saved because it did not apply is skipped.
    """
    before, lines = _BEFORE_THEY_EXISTED | redact_settings(before), []
    for name, value in as_json(now).items():
        if name not in before or _comparable(before[name]) == _comparable(value):
            continue
        if not name.startswith("the code of"):
            lines.append(f"  {name} was {json.dumps(before[name])}, and is now {json.dumps(value)}")
        elif not accept_changed_code:
            lines.append(f"  {name} changed (run.accept_changed_code=true accepts that)")
    return lines
