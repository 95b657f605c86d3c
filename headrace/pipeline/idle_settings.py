"""Finds the settings that were changed but cannot act. Each belongs to the fields that declare it."""

import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

from headrace import fields
from headrace.batching import batch_mix
from headrace.config.pipeline_settings import PipelineSettings
from headrace.config.section import Section
from headrace.config.shipped import defaults
from headrace.errors import HeadraceError, suggest
from headrace.fields.added import task_class
from headrace.imports import application
from headrace.tables.task_columns import columns_read, joins_documents

log = logging.getLogger("headrace")

# The transforms of `augment=imagenet`, the default, and of `augment=none`.
_NOT_ASKED_FOR: tuple[list[str], ...] = (["RandomResizedCrop", "HorizontalFlip"], ["SmallestMaxSize", "CenterCrop"], [])


def check(settings: PipelineSettings, *, has_validation: bool) -> None:
    """Refuses transforms and columns that the task would not use, and warns of any other idle setting.

    Those others are only warned of, since one config often serves several tasks.
    """
    task, name, loader = task_class(settings), f"task={settings.task.name}", settings.loader
    idle = dict.fromkeys(_unread_columns(settings, name), name)
    if settings.buckets.batch_size and "loader.batch_size" in settings.plans:
        raise HeadraceError("The plan of loader.batch_size cannot act, since buckets.batch_size takes its place.")
    if settings.buckets.image_size and "image_size" in settings.plans:
        raise HeadraceError("The plan of image_size cannot act, since buckets.image_size takes its place.")
    if settings.batch_mix.is_on:
        batch_mix.check(settings.batch_mix, task.padding, task=name, decode=loader.decode, batch_size=loader.batch_size)
    taken = {  # a field that was given a value of its own leaves the setting idle
        declared.key: declared
        for field in task.fields.values()
        for attribute, declared in field.settings().items()
        if getattr(field, attribute) is ...
    }
    # Of several declarations of a setting, the first counts.
    declarations = [own for field in fields.__all__ for own in getattr(fields, field).settings().values()]
    owned = {own.key: own for own in reversed(declarations) if not own.is_shared}
    for key in filter(partial(is_changed, settings), owned):
        if key not in taken and task.declares_inputs:
            if owned[key].refusal:
                raise HeadraceError(f"{key} {owned[key].refusal.format(task=name)}")
            idle[key] = name
        elif taken.get(key, owned[key]).needs_validation and not has_validation:
            idle[key] = "no validation rows"
    if task.declares_inputs and "data.image_root" not in taken:
        rooted = [source for source, own in settings.data.sources.items() if own.image_root]
        idle |= {f"data.sources.{source}.image_root": name for source in rooted}
    if settings.val_map and not has_validation:
        idle["val_map"] = "no validation rows"
    idle |= {key: cause for key, cause in _switched_off(settings, name) if is_changed(settings, key)}
    for key, cause in idle.items():
        log.warning(f"{key} has no effect with {cause}.")


def _unread_columns(settings: PipelineSettings, task: str) -> Iterator[str]:
    """Yields the keys of the usual roles that were set but are not read, and raises for any other such role."""
    is_declared, usual = task_class(settings).declares_inputs, defaults()["data"]["columns"]
    read = [columns_read(own) for own in settings.each_table()]
    for own, roles in zip(settings.each_table(), read, strict=True):
        for role, column in own.data.columns.items():
            if role not in roles and role not in usual and (is_declared or column not in settings.data.keep):
                key, hint = own.data.setting(f"columns.{role}"), suggest(role, list(roles)) if roles else ""
                raise HeadraceError(f"{task} reads no {key}. {hint} To pass a column on, use data.keep.")
    if not is_declared:
        return
    for role, column in settings.data.columns.items():
        is_mixed = role == "label" and column in settings.data.keep  # the shuffle window is chosen to mix it
        if column != usual.get(role) and not is_mixed and not any(role in roles for roles in read):
            yield f"data.columns.{role}"
    for (name, source), roles in zip(settings.data.sources.items(), read, strict=False):
        yield from (f"data.sources.{name}.columns.{role}" for role in source.columns if role not in roles)


def _switched_off(settings: PipelineSettings, task: str) -> Iterator[tuple[str, str]]:
    """Yields each setting of the pipeline's own that cannot act, with the setting that keeps it from acting."""
    if not joins_documents(settings) or not settings.shuffle.enabled:
        yield "shuffle.sequences", task if settings.shuffle.enabled else "shuffle.enabled=false"
    if settings.buckets.batch_size:
        yield "loader.batch_size", "buckets.batch_size"
    if not settings.batch_mix.is_on:
        yield "batch_mix.probability", "batch_mix.mixup and batch_mix.cutmix at 0"
    if not settings.snapshot.enabled:
        yield from ((f"snapshot.{key}", "snapshot.enabled=false") for key in defaults()["snapshot"] if key != "dir")
    elif settings.snapshot.format == "raw":
        yield "snapshot.quality", "snapshot.format=raw"


def is_changed(settings: PipelineSettings, key: str) -> bool:
    if key == "image_size" and application.is_bundled(settings.data.path):
        return False  # the sample's config sets it
    if key == "augment":
        names = [str(target.get("_target_")).removeprefix("albumentations.") for target in settings.augment]
        return names not in _NOT_ASKED_FOR
    if key == "val_augment":
        return bool(settings.val_augment)
    value: Any = settings
    default: Any = defaults()
    for part in key.split("."):
        if isinstance(value, Section) and value.is_auto(part):
            return False
        value, default = value[part] if isinstance(value, dict) else getattr(value, part), default[part]
    return (list(value) if isinstance(value, tuple) else value) != default
