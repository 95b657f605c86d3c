"""Brings what an earlier release stored to today's form, when it is opened. Today's own files pass unchanged."""

import json
from collections.abc import Container
from itertools import count
from typing import Any

Stored = dict[str, Any]

# Each `_target_` that a release's configs named, and that has moved since.
MOVED_TARGETS = {
    "pipelines.tasks.classify.Classify": "headrace.tasks.classify.Classify",
    "pipelines.tasks.detect.Detect": "headrace.tasks.detect.Detect",
    "pipelines.tasks.image_text.ImageText": "headrace.tasks.image_text.ImageText",
    "pipelines.tasks.mlm.MaskedLanguage": "headrace.tasks.mlm.MaskedLanguage",
    "pipelines.tasks.raw.Raw": "headrace.tasks.raw.Raw",
    "pipelines.tasks.text.Text": "headrace.tasks.text.Text",
    "train.tasks.classify.Classifier": "train.objectives.classify.Classifier",
    "train.tasks.custom.Custom": "train.objectives.custom.Custom",
    "train.tasks.detect.Detector": "train.objectives.detect.Detector",
    "train.tasks.image_text.CatalogueClassifier": "train.objectives.image_text.CatalogueClassifier",
    "train.tasks.mlm.MaskedLanguageModel": "train.objectives.mlm.MaskedLanguageModel",
    "train.tasks.text.TextClassifier": "train.objectives.text.TextClassifier",
}
# Settings that older recipes lack, each with the value that gives the batches of those runs.
_BEFORE_THEY_EXISTED: Stored = {
    "batch_mix": None,
    "batch_steps": [],
    "buckets.by": None,
    "collate": None,
    "data.classes": None,
    "data.columns.text_pair": None,
    "data.fill_value": 0,
    "data.image_bits": 16,
    "data.list_length": None,
    "data.lists": "objects",
    "data.nulls": "objects",
    "data.refresh": False,
    "data.sources": [],
    "data.val_key": None,
    "data.version": None,
    "fields": {},
    "map": None,
    "prepare": None,
    "shuffle.lanes": 1,
    "shuffle.sequences": False,
    "text.bucket": False,
    "train.decay_norms_and_biases": True,
    "val_map": None,
}
_SAMPLE_CLASSES = ["bag", "boot", "coat", "dress", "pullover", "sandal", "shirt", "sneaker", "top", "trouser"]


def current_names(value: Any) -> Any:
    """A JSON value, such as a run's `config.yaml`, with today's name for each `_target_` that has moved."""
    if isinstance(value, dict):
        return {key: current_names(item) for key, item in value.items()}
    if isinstance(value, list):
        return [current_names(item) for item in value]
    return MOVED_TARGETS.get(value, value) if isinstance(value, str) else value


def recipe(saved: Stored) -> Stored:
    """The recipe in a `run.json`, a loader's state or a folder of predictions."""
    recipe = _BEFORE_THEY_EXISTED | current_names(saved)
    if "data.max_pixels" not in recipe:  # then it is a release's, which read images from anywhere by default
        recipe.pop("data.confine_paths", None)
    return recipe


def state(saved: Stored) -> Stored:
    """A loader's or a feed's state."""
    saved = saved | {"recipe": recipe(saved["recipe"])}
    saved = _state_of_version_1(saved) if saved["version"] == 1 else saved
    if saved["version"] != 2:
        return saved
    # Its phases began with an epoch, and had one recipe. Their sizes are found when they are built.
    history = saved["history"]
    phases = [old | {"starts": json.dumps(old["starts"]), "recipe": 0, "changes": []} for old in history["phases"]]
    return saved | {"version": 3, "history": history | {"phases": phases, "recipes": [{}]}}


def _state_of_version_1(saved: Stored) -> Stored:
    """It had an archive for each split, and for each change of the table."""
    known = saved["recipe"]
    tables = {name: f"data.sources.{name}" for name in known["data.sources"]} or {"": "data"}
    validated = [
        name for name, key in tables.items() if any(known[f"{key}.val_{way}"] for way in ("path", "filter", "fraction"))
    ]
    first = {"first_epoch": 0, "first_step": 0, "rows": saved["indexes"][0]}
    history, offsets = saved.get("history", {"periods": [first], "settled_epochs": 1}), count()
    phases = [old | {"rows": [[name, next(offsets)] for name in tables], "starts": {}} for old in history["periods"]]
    validation = [[name, next(offsets)] for name in validated] or None
    return saved | {
        "version": 2,
        "indexes": [*(old["rows"] for old in history["periods"]), *saved["indexes"][1:]],
        "history": {"phases": phases, "validation": validation, "settled_epochs": history["settled_epochs"]},
    }


def checkpoint(saved: Stored) -> Stored:
    """A checkpoint that does not say what its scheduler was built for is taken to fit the present settings."""
    return {"group_weight": 0.0, "scheduler_settings": None, "total_updates": None, "built_for": None} | saved


def model(saved: Stored) -> Stored:
    """The content of a `model.pt` or a `best.pt`."""
    missing: Stored = {"columns": {}, "trained_on_sample": saved.get("classes") == _SAMPLE_CLASSES}
    if saved.get("task") == "detect" and "val_augment" not in saved and (size := saved.get("image_size")):
        height, width = size if isinstance(size, list) else (size, size)
        missing["validation_transforms"] = [{"_target_": "albumentations.Resize", "height": height, "width": width}]
    return missing | saved


def earlier_snapshot_recipes(steps: Stored, unknown: Container[str]) -> list[Stored]:
    """The recipes from which the releases made the key of the snapshot that has these `steps` today.

    They left out the entries named in `unknown`, which stand for the image files behind path cells and the fingerprints
    of the user's steps, and they noted `data.confine_paths=true`.
    """
    if not isinstance(steps.get("data"), list):  # it holds no images, so its key is the same
        return []
    plain = {name: value for name, value in steps.items() if name not in unknown}
    return [plain, plain | {"data": [*plain["data"], "confined"]}]
