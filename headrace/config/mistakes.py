"""Rewrites the errors of Hydra and pydantic as messages that name the setting and a way out."""

import re
from collections.abc import Iterator
from typing import Any

import yaml
from hydra.errors import MissingConfigException
from pydantic import ValidationError

from headrace.config.numbers import NOT_A_NUMBER
from headrace.config.pipeline_settings import FUNCTIONS, SourceTable
from headrace.config.shipped import defaults
from headrace.errors import HeadraceError, suggest
from headrace.migrate import MOVED_TARGETS
from headrace.urls import redact_url

_RAY_ONLY = (
    "ray.address", "ray.autoscaler", "ray.verbose", "loader.cpus_per_actor", "loader.on_trainer_nodes",
    "scale.cpus_per_worker", "scale.max_restarts",
)  # fmt: skip
_MAY_BE_SECRET = ("storage.options", "logging.wandb_args")
_GROUP_SETTINGS = ("optimizer.lr", "optimizer.weight_decay", "optimizer.momentum", "schedule.warmup")
_ELSEWHERE_CALLED = {"learning_rate": "lr", "num_workers": "actors", "num_epochs": "epochs", "max_epochs": "epochs"}
_LIST_OF_TRANSFORMS = "must list transforms, like [{_target_: torchvision.transforms.v2.Resize, size: [8, 8]}]."
# What to say of the settings whose types pydantic explains badly. VALUE stands for what the user gave.
_EXPECTED = {
    **{key: f"{key} {_LIST_OF_TRANSFORMS}" for key in ("augment", "val_augment", "snapshot.steps")},
    "batch_steps": "batch_steps must list functions, like [{_target_: my_module.my_step}].",
    **{key: f"{key} must be one function, such as my_module.my_function." for key in FUNCTIONS},
    "fields": "fields must give each field a name, like {image: {_target_: headrace.fields.Image}}.",
    "data.classes": "data.classes must list each class once, like [cat,dog]. Quote a name such as 'no' or 'true'.",
    "data.fill_value": "data.fill_value=VALUE must be a number, nan or inf.",
    "data.image_shape": "data.image_shape must be [height,width,channels], with 1, 3 or 4 channels.",
    "image_size": "image_size=VALUE must be a side in pixels, or [height,width].",
    "views": "views must be their number, 2 or more, or a list of transforms for each.",
}


def setting_names(section: Any, prefix: str = "") -> Iterator[str]:
    """Yields the dotted name of every setting in a nested dict."""
    for key, value in section.items():
        if isinstance(value, dict) and value:
            yield from setting_names(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}"


def _no_such_setting(key: str) -> str:
    if key == "experiment":
        return "An experiment's config must start with the line `# @package _global_`."
    _, *names = setting_names(defaults())  # the first is Hydra's `defaults` list
    known = [*names, *_GROUP_SETTINGS, "augment", "model", "task", "optimizer", "schedule", "experiment"]
    section, _, last = key.rpartition(".")
    if section.startswith("data.sources."):
        return f"There is no setting {key}. {suggest(last, list(SourceTable.model_fields))}"
    same_last_part = [name for name in known if name.rpartition(".")[2] == _ELSEWHERE_CALLED.get(last, last)]
    if not section.startswith("bucket"):  # whose sizes only stand in for the usual ones
        same_last_part = [name for name in same_last_part if not name.startswith("buckets.")] or same_last_part
    siblings = [name for name in known if name.startswith(f"{section}.")]
    if same_last_part:
        return f"There is no setting {key}. Did you mean {' or '.join(same_last_part)}?"
    return f"There is no setting {key}. {suggest(key, siblings or known, limit=12)}"


def explain_hydra_error(error: Exception) -> str:
    """A short message for an error that Hydra, OmegaConf or YAML raised while the config was composed."""
    message = str(error).strip()
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        return f"{group}={option} has no config. {suggest(option, error.options)} Add your own with --config-dir."
    if "@experiment" in message:
        return _no_such_setting("experiment")
    if "data.sources=" in message and "ListConfig" in f"{message} {error.__cause__}":
        return "Each source has a name, as in data.sources.web.path=…. For one table of several paths, list data.path."
    if "Interpolation key" in message:
        return redact_url(f"{' '.join(message.split()[:7])} Write \\${{…}} for those very characters.")
    if key := re.match(r"Could not override '([^']+)'", message):
        return _no_such_setting(key[1])
    if isinstance(error, yaml.YAMLError | UnicodeDecodeError):
        return f"A config file is not valid UTF-8 YAML: {message}"
    for section in _MAY_BE_SECRET:
        if section in message:  # the override is quoted in the message
            return f"Cannot read {section}. Write each as {section}.name=value."
    cause = str(error.__cause__ or "").partition("\n")[0]
    return redact_url(" ".join([*message.split("\n\n")[0].splitlines()[:2], cause]).strip())


def explain_invalid_settings(error: ValidationError, values: dict[str, Any]) -> str:
    """A line for each invalid setting. `values` is the config that failed validation."""
    by_setting: dict[str, list[Any]] = {}
    for problem in error.errors():
        path: list[str] = []
        value: Any = values
        for part in problem["loc"]:  # it may go on past the setting's name, to a member of a union
            if isinstance(value, dict) and (part in value or problem["type"] == "missing"):
                path.append(str(part))
                value = value.get(part)
        by_setting.setdefault(".".join(path), []).append(problem)
    return "\n".join(_explain_problems(key, problems) for key, problems in by_setting.items())


def _explain_problems(key: str, problems: list[Any]) -> str:
    """One line for all of a setting's errors. A union has an error for each of its members."""
    first = problems[0]
    if first["type"] == "extra_forbidden":
        return _no_such_setting(key)
    if first["type"] == "model_type" and len(problems) == 1:
        typed = key if key.startswith(_MAY_BE_SECRET) else f"{key}={first['input']}"
        return f"{typed}: this is a group of settings. Set one of them, as in {key}.NAME=VALUE."
    if NOT_A_NUMBER in first["msg"]:
        return f"{key}: {first['msg'].removeprefix('Value error, ')}."
    if key in _EXPECTED:
        return _EXPECTED[key].replace("VALUE", str(first["input"]))
    if "byte" in first["type"]:
        return f"{key}={first['input']} is not a size. Write it like 512MiB or 2GiB."
    reason, *others = (problem["msg"].removeprefix("Value error, ").removeprefix("Input ") for problem in problems)
    reason += "".join(f", or {other.removeprefix('should ')}" for other in others if "auto" in other)
    if isinstance(first["input"], dict) or key.startswith(_MAY_BE_SECRET):  # too long to quote, or a secret
        return f"{key}: {reason}."
    return f"{key}={first['input']}: {reason}."


def refuse_unusable_settings(values: dict[str, Any]) -> None:
    """Raises for a task's `_target_` that has moved, and for a changed setting of Ray's with `engine=local`."""
    for half in ("samples", "objective"):
        if (name := str((values["task"].get(half) or {}).get("_target_"))) in MOVED_TARGETS:
            raise HeadraceError(f"task.{half}._target_={name} has moved. Write {MOVED_TARGETS[name]}.")
    unchanged = defaults() | {"ray": defaults()["ray"] | {"address": None}}
    for key in _RAY_ONLY:
        section, name = key.split(".")
        if values["engine"] == "local" and values[section][name] != unchanged[section][name]:
            way_out = "Unset it, and RAY_ADDRESS" if key == "ray.address" else "Leave it out"
            raise HeadraceError(f"{key} has no effect with engine=local. {way_out}, or use engine=ray.")
