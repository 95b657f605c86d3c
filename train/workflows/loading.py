"""Opens a `model.pt` under the settings with which it was trained: to run it on a table, or for `headrace.load_model`.

A file must not choose the code that runs. So only Headrace's own tasks and the libraries' transforms are taken from it,
and a user names their own code again.
"""

import inspect
import json
import re
from typing import Any

import numpy as np
from torch import nn

from headrace.config.bucket_settings import Buckets
from headrace.config.pipeline_settings import BatchMix, Data, Task, Text
from headrace.config.section import Target
from headrace.config.shipped import built_in_task, defaults
from headrace.config.targets import arguments, resolve, walk
from headrace.config.training_settings import Model, RunSettings
from headrace.errors import HeadraceError
from headrace.fields import Field, Image
from headrace.fields.added import task_class
from headrace.fields.tokens import Tokens
from headrace.images.evaluation import stretch
from headrace.images.fast_path import fast_ops
from headrace.imports import application
from headrace.lake.indexing import index_table
from headrace.lake.schema import find_field
from headrace.lake.selection import Selection
from headrace.lake.storage import Storage
from train.objectives.base import Objective
from train.objectives.custom import Custom
from train.rank.weights import trained_model
from train.state.checkpoints import read_model_file
from train.state.tokenizers import check_saved_tokenizer
from train.workflows.objective import objective_of, objective_states

_TRANSFORM = re.compile(r"(albumentations|torchvision\.transforms(\.v2)?)\.[A-Z]\w+|headrace\.(Letterbox|Cover)")
_TRANSFORM_PACKAGES = ("albumentations.augmentations.", "albumentations.core.composition", "torchvision.transforms.")
_RECORDED = {"augment", "val_augment", "image_size", "views", *Text.model_fields}  # of a field's attributes
_OTHER_ROLES = {role: role for role in ("mask", "audio", "video")}  # which only their tasks' configs name
# The changes to the settings under which a model that is not being trained reads a table.
EACH_ROW_ONCE: dict[str, Any] = {
    **dict.fromkeys(("data.refresh", "loader.drop_last", "shuffle.enabled", "sampling.balance"), False),
    **{"shuffle.lanes": 1, "sampling.weight": None, "batch_mix": BatchMix(), "train.ema_decay": None},
    **{"buckets": Buckets(), "plans": {}},
}


def open_for_table(settings: RunSettings, storage: Storage) -> tuple[RunSettings, dict[str, Any]]:
    """Returns the settings under which `model.init_from` reads the table, and the content of that file.

    Each role keeps the column that it had in training, unless the user names another or the table lacks that.
    """
    saved, data = read_model_file(storage, str(settings.model.init_from)), settings.data
    if data.is_stand_in and application.is_bundled(data.val_path or data.path) and not saved["trained_on_sample"]:
        raise HeadraceError("Give the table to run the model on: data.path=…, or data=sample for the bundled sample.")
    if saved.get("prepare") and not settings.prepare:
        raise HeadraceError(
            f"model.init_from was trained with prepare={saved['prepare']}. Give it again, or for rows that need "
            "none, set prepare=copy.copy."
        )
    settings = as_trained(settings, saved)
    given, usual, trained = data.columns, defaults()["data"]["columns"] | _OTHER_ROLES, saved["columns"]
    if settings.fields:  # one that names its column keeps that
        read = task_class(settings).columns_read(trained)
        trained = {role: name for role, name in trained.items() if read.get(role, name) == name}
    open_roles = {role: name for role, name in trained.items() if given.get(role, usual.get(role)) == usual.get(role)}
    unusual = {name for role, name in open_roles.items() if name != usual.get(role, name) and not settings.prepare}
    lacking = lacking_columns(settings.each_table()[0].data, storage, unusual) if unusual else set()
    columns = given | {role: usual[role] if name in lacking else name for role, name in open_roles.items()}
    return settings.changed({"data.columns": columns}), saved


def lacking_columns(data: Data, storage: Storage, names: set[str]) -> set[str]:
    """Those of some columns that a table does not have."""
    assert data.path
    table = index_table(storage, Selection(path=data.path, path_setting=data.setting("path"), version=data.version))
    stored = {name for name in names for schema in table.schemas.values() if find_field(schema, name)}
    return names.difference(stored, table.listing.partitions)


def saved_objective(settings: RunSettings, saved: dict[str, Any]) -> Objective:
    """The model half of a saved model's task. `settings` are as `as_trained` gives them."""
    facts = {name: value for name, value in saved.items() if name != "model"}
    if settings.task.name == "raw":  # its loss is not needed
        return Custom(settings.model, facts, loss=lambda model, batch: None)
    return objective_of(settings, facts)


def open_model(settings: RunSettings) -> tuple[nn.Module, RunSettings, dict[str, Any]]:
    """Returns the module of `model.init_from`, and the settings and facts by which to preprocess its inputs."""
    saved = read_model_file(Storage(settings.storage, settings.cache), str(settings.model.init_from))
    settings = as_trained(settings, saved)
    objective = saved_objective(settings, saved)
    unnormalised = {"mean": [0] * 3, "std": [1] * 3} if objective.model_normalises else {}
    return trained_model(objective, saved), settings, {**objective.facts, **unnormalised}


def _without_planned_sizes(settings: RunSettings) -> RunSettings:
    """A run's own config may be given, but its plans belong to training. The model has the sizes that it reached."""
    if "image_size" in settings.plans:
        settings = settings.changed({"image_size": defaults()["image_size"], "val_augment": None})
    if "text.max_length" in settings.plans:
        text = settings.text.model_dump(exclude_unset=True) | {"max_length": "auto"}
        settings = settings.changed({"text": Text.model_validate(text)})
    return settings


def as_trained(settings: RunSettings, saved: dict[str, Any]) -> RunSettings:
    """Returns the settings with the saved task, model, transforms and text settings. They read each row once, in order.

    Whatever the user has changed wins, and raises if it contradicts the file.
    """
    settings = _without_planned_sizes(settings)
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
    changes |= EACH_ROW_ONCE
    recorded = saved.get("field_arguments", {})
    changes["fields"] = {
        name: _with_arguments(target, recorded.get(name, {}), f"fields.{name}")
        for name, target in settings.fields.items()
    }
    if saved.get("image_size") and _follows_settings(settings, task, Image):
        changes |= _transforms(settings, saved)
    if "tokenizer" in saved and _follows_settings(settings, task, Tokens):
        changes["text"] = _text(settings.text, saved)
    return settings.changed(changes)


def _follows_settings(settings: RunSettings, task: Task, kind: type[Field]) -> bool:
    """Whether the first field of a kind, whose facts a model records, takes those values from the settings."""
    if not settings.fields:
        return True
    fields = task_class(settings.model_copy(update={"task": task})).fields.values()
    return next((not own.given & _RECORDED for own in fields if isinstance(own, kind)), True)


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
    trained["chat_template"] = given.chat_template or trained["chat_template"]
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
