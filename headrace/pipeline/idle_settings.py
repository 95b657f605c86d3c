"""Finds the settings that were changed but cannot act, since the task or another setting leaves them nothing to do."""

import logging
from collections.abc import Iterator
from typing import Any

from headrace.config.mistakes import defaults
from headrace.config.pipeline_settings import PipelineSettings
from headrace.config.section import Section
from headrace.errors import HeadraceError, suggest
from headrace.imports import application
from headrace.samples.packed import PackedSamples
from headrace.samples.task_columns import columns_read, joins_documents, task_class
from headrace.tasks.contrastive import Contrastive
from headrace.tasks.detect import Detect
from headrace.tasks.mlm import MaskedLanguage

log = logging.getLogger("headrace")

_OF_SNAPSHOT_IMAGES = ("snapshot.size", "snapshot.format", "snapshot.quality")
_OF_SNAPSHOTS = (*_OF_SNAPSHOT_IMAGES, "snapshot.steps", "snapshot.spread")
_OF_IMAGES = (
    "image_size", "data.image_root", "data.confine_paths", "data.image_bits", "data.image_shape", "data.max_pixels",
    "loader.fast_path", "loader.decode", *_OF_SNAPSHOT_IMAGES,
)  # fmt: skip
# The transforms of `augment=imagenet`, the default, and of `augment=none`.
_NOT_ASKED_FOR: tuple[list[str], ...] = (["RandomResizedCrop", "HorizontalFlip"], ["SmallestMaxSize", "CenterCrop"], [])


def check(settings: PipelineSettings, *, has_validation: bool) -> None:
    """Refuses transforms and columns that the task would not use, and warns of any other idle setting.

    Those others are only warned of, since one config often serves several tasks.
    """
    task, name = task_class(settings), f"task={settings.task.name}"
    is_built_in = task.__module__.startswith("headrace.")  # a user's task may read any setting
    for own in settings.each_table():
        for role, column in own.data.columns.items():
            is_read = role in columns_read(own) or (not is_built_in and column in settings.data.keep)
            if not is_read and role not in defaults()["data"]["columns"]:
                hint = suggest(role, roles) if (roles := list(columns_read(own))) else ""
                key = own.data.setting(f"columns.{role}")
                raise HeadraceError(f"{name} reads no {key}. {hint} To pass a column on, use data.keep.")
    _check_mix_and_views(settings, is_built_in=is_built_in)
    if is_built_in and "image" not in task.roles:
        augment = [str(target.get("_target_")).removeprefix("albumentations.") for target in settings.augment]
        asked_for = {"augment": augment not in _NOT_ASKED_FOR, "val_augment": settings.val_augment}
        for key, is_asked_for in (asked_for | {"snapshot.steps": settings.snapshot.steps}).items():
            if is_asked_for:
                raise HeadraceError(
                    f"{key} transforms images, which {name} does not decode. Leave it out, or use batch_steps."
                )
    idle = {key: cause for key, cause in _idle(settings, is_built_in=is_built_in) if is_changed(settings, key)}
    idle |= dict.fromkeys(_idle_in_sources(settings), name) if is_built_in else {}
    if settings.val_augment and not has_validation and task is not Contrastive:
        idle["val_augment"] = "no validation rows"
    for key, cause in idle.items():
        log.warning(f"{key} has no effect with {cause}.")


def _check_mix_and_views(settings: PipelineSettings, *, is_built_in: bool) -> None:
    task, name, batch_size = task_class(settings), f"task={settings.task.name}", settings.loader.batch_size
    if is_built_in and task is not Contrastive and is_changed(settings, "views"):
        raise HeadraceError(f"views has no effect with {name}. Set task=contrastive, or leave it out.")
    if not settings.batch_mix.is_on:
        return
    if not {"image", "label"} <= task.padding.keys() or "input_ids" in task.padding:
        raise HeadraceError(f"batch_mix mixes a whole image and its label, so it cannot act on {name}. Leave it out.")
    if settings.loader.decode == "device":
        raise HeadraceError("batch_mix needs the pixels, which loader.decode=device makes later. Leave one out.")
    if batch_size % 2:
        raise HeadraceError(f"batch_mix mixes pairs, so loader.batch_size={batch_size} must be even.")


def _idle(settings: PipelineSettings, *, is_built_in: bool) -> Iterator[tuple[str, str]]:
    """Yields each setting that cannot act, with the setting that keeps it from acting."""
    task, name = task_class(settings), f"task={settings.task.name}"
    if is_built_in:
        roles = {role for own in settings.each_table() for role in columns_read(own)}
        if settings.data.columns["label"] in settings.data.keep:  # the shuffle window is chosen to mix it
            roles.add("label")
        is_packed = issubclass(task, PackedSamples)
        keys = [f"data.columns.{role}" for role in settings.data.columns if role not in roles]
        keys += _OF_IMAGES if "image" not in roles else ()
        keys += [f"text.{key}" for key in defaults()["text"]] if "text" not in roles and not is_packed else ()
        keys += ["text.mask_id", "text.special_ids"] if is_packed else ["text.eos_id"]
        keys += ["text.mask_probability"] * (task is not MaskedLanguage) + ["data.box_format"] * (task is not Detect)
        yield from ((key, name) for key in keys)
    if not joins_documents(settings) or not settings.shuffle.enabled:
        yield "shuffle.sequences", name if settings.shuffle.enabled else "shuffle.enabled=false"
    if not settings.batch_mix.is_on:
        yield "batch_mix.probability", "batch_mix.mixup and batch_mix.cutmix at 0"
    if not settings.snapshot.enabled:
        yield from ((key, "snapshot.enabled=false") for key in _OF_SNAPSHOTS)
    elif settings.snapshot.format == "raw":
        yield "snapshot.quality", "snapshot.format=raw"


def _idle_in_sources(settings: PipelineSettings) -> Iterator[str]:
    """Yields each setting that a source was given, and that a built-in task does not read."""
    for source, own in zip(settings.data.sources.values(), settings.by_source().values(), strict=True):
        roles = columns_read(own)
        yield from (own.data.setting(f"columns.{role}") for role in source.columns if role not in roles)
        if source.image_root and "image" not in roles:
            yield own.data.setting("image_root")


def is_changed(settings: PipelineSettings, key: str) -> bool:
    if key == "image_size" and application.is_bundled(settings.data.path):
        return False  # the sample's config sets it
    value: Any = settings
    default: Any = defaults()
    for part in key.split("."):
        if isinstance(value, Section) and value.is_auto(part):
            return False
        value, default = value[part] if isinstance(value, dict) else getattr(value, part), default[part]
    return (list(value) if isinstance(value, tuple) else value) != default
