"""Reads the configs in `conf/` as plain values, without Hydra."""

from functools import cache
from typing import Any

import yaml

from headrace.imports import application


@cache
def defaults() -> dict[str, Any]:
    """The content of `conf/config.yaml`. Don't change it."""
    return yaml.safe_load((application.folder("conf") / "config.yaml").read_text("utf-8"))


def built_in_task(name: object) -> dict[str, Any] | None:
    """The section `task` that `task=NAME` gives, or None if Headrace has no such task."""
    for path in application.folder("conf").glob("task/*.yaml"):
        if path.stem == name != "auto":
            config = yaml.safe_load(path.read_text("utf-8"))
            return defaults()["task"] | config.get("task", config)
    return None


def built_in_targets(name: object) -> dict[str, str]:
    """The `_target_`s of a built-in task, under `samples` and `objective`. It is empty for any other name."""
    task = built_in_task(name)
    return {half: task[half]["_target_"] for half in ("samples", "objective")} if task else {}
