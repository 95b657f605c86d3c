"""Turns a `model.pt` back into the settings with which it was trained.

A file must not choose the code that runs. So only Headrace's own tasks and the libraries' transforms are taken from it,
and a user names their own code again.
"""

import inspect
import json
import re
from typing import Any, TypeVar

import numpy as np

from headrace.config.pipeline_settings import BatchMix, Task, Text
from headrace.config.section import Section, Target
from headrace.config.shipped import built_in_task, defaults
from headrace.config.targets import arguments, resolve, walk
from headrace.config.training_settings import Model, RunSettings
from headrace.errors import HeadraceError
from headrace.images.evaluation import stretch
from headrace.images.fast_path import fast_ops
from headrace.imports import application
from train.state.tokenizers import check_saved_tokenizer

_TRANSFORM = re.compile(r"(albumentations|torchvision\.transforms(\.v2)?)\.[A-Z]\w+|headrace\.(Letterbox|Cover)")
_TRANSFORM_PACKAGES = ("albumentations.augmentations.", "albumentations.core.composition", "torchvision.transforms.")

SomeSection = TypeVar("SomeSection", bound=Section)


def changed(settings: SomeSection, values: dict[str, Any]) -> SomeSection:
    """A copy with other values, which are given by dotted names and are not validated."""
    for key, value in values.items():
        name, _, rest = key.partition(".")
        own = changed(getattr(settings, name), {rest: value}) if rest else value
        settings = settings.model_copy(update={name: own})
    return settings


def objective_states(task: Task, fact: str) -> bool:
    """Reads one of the flags of the task's `Objective`, without building it."""
    return bool(task.objective and getattr(resolve(task.objective, "task.objective"), fact, False))


def as_trained(settings: RunSettings, saved: dict[str, Any]) -> RunSettings:
    """Returns the settings with the saved task, model, transforms and text settings. They read each row once, in order.

    Whatever the user has changed wins, and raises if it contradicts the file.
    """
    target = saved["model_config"]["_target_"]
    if target != settings.model.target:
        raise HeadraceError(f"model.init_from was trained with model._target_={target or 'null'}. Set that.")
    task, decoding = _task(settings.task, saved), saved.get("decoding", {})
    model: dict[str, Any] = {"init_from": settings.model.init_from}
    if not objective_states(task, "pretrained_changes_layers"):
        model["pretrained"] = False  # the saved weights replace the published ones
    changes: dict[str, Any] = {"task": task, "model": Model.model_validate(saved["model_config"] | model)}
    if settings.data.is_auto("box_format") and saved.get("box_format"):
        # It stays `auto`, as this table's fields may differ.
        changes["data"] = settings.data.with_chosen(box_format=saved["box_format"])
    for section, name in (("data", "image_bits"), ("loader", "fast_path")):
        own = getattr(settings, section)
        if decoding.get(name) is not None and (own.is_auto(name) or getattr(own, name) == defaults()[section][name]):
            changes[f"{section}.{name}"] = decoding[name]
    changes |= dict.fromkeys(("data.refresh", "loader.drop_last", "shuffle.enabled", "sampling.balance"), False)
    changes |= {"shuffle.lanes": 1, "sampling.weight": None, "batch_mix": BatchMix(), "train.ema_decay": None}
    if saved.get("image_size"):
        changes |= _transforms(settings, saved)
    if "tokenizer" in saved:
        changes["text"] = _text(settings.text, saved)
    return changed(settings, changes)


def _text(given: Text, saved: dict[str, Any]) -> Text:
    """The user's `text.tokenizer` wins, since the saved one's folder may have moved."""
    check_saved_tokenizer(tokenizer := given.tokenizer or saved["tokenizer"], saved)
    max_length = saved["max_length"] if given.is_auto("max_length") else given.max_length
    if max_length > saved["max_length"]:
        raise HeadraceError(
            f"text.max_length={max_length} is more than the {saved['max_length']} tokens on which "
            "model.init_from was trained. Lower it, or leave it out."
        )
    trained = defaults()["text"] | {name: saved[name] for name in Text.model_fields if name in saved}
    return Text.model_validate(trained | {"tokenizer": tokenizer, "bucket": False, "max_length": max_length})


def _task(given: Task, saved: dict[str, Any]) -> Task:
    """The saved task: a built-in one by its name, if the user has left `task` alone, and otherwise the user's."""
    if given.name == (name := saved.get("task")):
        task = given
    elif not (built_in := built_in_task(name)):
        raise HeadraceError(
            f"The model was trained with task={name}, which is not one of Headrace's. Set that as you did "
            "for training: by its config, or with task.name and task.samples._target_."
        )
    elif given != Task.model_validate(built_in_task("classify")):
        raise HeadraceError(f"model.init_from was trained with task={name}. Set that.")
    else:
        task = Task.model_validate(built_in)
    samples = _with_arguments(task.samples, saved.get("task_arguments", {}), "task.samples")
    objective = _with_arguments(task.objective, saved.get("objective_arguments", {}), "task.objective")
    return task.model_copy(update={"samples": samples, "objective": objective})


def _with_arguments(target: Target | None, recorded: dict[str, Any], setting: str) -> Target | None:
    """Fills in the recorded arguments that the target takes, that the user has not set, and that name no code."""
    if not (target and recorded):
        return target
    parameters = inspect.signature(resolve(target, setting)).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return target | {
        name: value
        for name, value in arguments(recorded).items()
        if (takes_any or name in parameters) and target.get(name) is None and not any(walk(value))
    }


def _is_safe(transforms: Any) -> bool:
    """Whether a saved list names nothing but the libraries' transforms. All names are looked at before any is built."""
    targets = list(walk(transforms))
    if transforms is None or not all(_TRANSFORM.fullmatch(str(target["_target_"])) for target in targets):
        return False
    unknown = [resolve(target, "model.init_from") for target in targets if fast_ops(target) is None]
    return all(inspect.isclass(code) and code.__module__.startswith(_TRANSFORM_PACKAGES) for code in unknown)


def _transforms(settings: RunSettings, saved: dict[str, Any]) -> dict[str, Any]:
    """The changes to the settings that give the model its images as its validation did."""
    size, recorded = saved["image_size"], saved.get("validation_transforms")
    normalize = {"_target_": "albumentations.Normalize", "mean": saved["mean"], "std": saved["std"]}
    changes: dict[str, Any] = {"augment": (*stretch(*(size if isinstance(size, list) else [size] * 2)), normalize)}
    if settings.val_augment is None and recorded is not None and _is_safe(recorded):
        changes = {"augment": (*recorded, normalize), "val_augment": tuple(recorded)}
    elif settings.val_augment is None and "val_augment" in saved:
        raise HeadraceError(
            f"model.init_from was validated with val_augment={json.dumps(saved['val_augment'])}. Give it again."
        )
    if settings.image_size != defaults()["image_size"]:
        changes["image_size"] = defaults()["image_size"]
        is_other = np.not_equal(settings.image_size, size).any() and not application.is_bundled(settings.data.path)
        if settings.val_augment is None and is_other:
            raise HeadraceError(
                f"image_size={settings.image_size} belongs to training, and model.init_from takes images of {size}. "
                "Leave it out, or give a val_augment that resizes to the size you want."
            )
    if _is_safe(views := saved.get("view_transforms")) and settings.views == defaults()["views"]:
        changes["views"] = tuple((*view, normalize) for view in views or ())
    return changes
