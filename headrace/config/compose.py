"""Composes the Hydra configs with a user's overrides, and validates the result, once, before any work starts."""

import json
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigSource
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from headrace import migrate
from headrace.config.command_settings import Settings
from headrace.config.image_size import resized, with_sides
from headrace.config.mistakes import explain_hydra_error, explain_invalid_settings, refuse_unusable_settings
from headrace.config.overrides import assigned_dicts, translate, without_sources
from headrace.config.pipeline_settings import FUNCTIONS, TAKE_OBJECTS, TRANSFORM_LISTS, setting_adapter
from headrace.config.plans import replace_plans, take_plans, with_plans
from headrace.config.shipped import built_in_targets, defaults
from headrace.errors import HeadraceError
from headrace.imports import application
from headrace.urls import redact_url

_MEAN_RAW = ("map", "collate", "fields")  # with any of these, `task=auto` is raw
_DEFAULTS_LIST = re.compile(r"^defaults:", re.MULTILINE)
_BEFORE_PACKAGE_LINE = re.compile(r"\A\ufeff?(?:(?:---.*|#.*)?\n)*?(?=#\s*@package)")


def load_settings(
    overrides: Sequence[str] = (),
    *,
    config_dir: str | Path | None = None,
    config_name: str = "config",
    values: Mapping[str, Any] | None = None,
) -> Settings:
    """The settings that a command would have with these overrides.

    `values` are applied after the overrides, by top-level key. A dict is merged into its section.
    """
    folder = Path(config_dir).expanduser().absolute() if config_dir else None
    if folder and not folder.is_dir():
        raise HeadraceError(f"--config-dir {config_dir} is not a folder.")
    if folder and str(folder) not in sys.path:
        sys.path.append(str(folder))  # a user's modules may lie beside their configs
    values = values or {}
    objects = {key: values[key] for key in TAKE_OBJECTS if key in values}  # which OmegaConf could not hold
    plain = {key: _as_config_value(key, value) for key, value in values.items() if key not in objects}
    overrides = [overrides] if isinstance(overrides, str) else overrides
    composed = _compose(overrides, plain, folder, config_name.removesuffix(".yaml"))
    if _is_left_to_us(composed.get("task")) and any((composed | objects).get(key) for key in _MEAN_RAW):
        overrides = [own for own in overrides if own != "task=auto"]
        composed = _compose(["task=raw", *overrides], plain, folder, config_name.removesuffix(".yaml"))
    if isinstance(size := composed.get("image_size"), list) and len(size) == 2:
        composed |= {key: with_sides(composed[key], size) for key in TRANSFORM_LISTS if key in composed}
    plans = composed.pop("plans")
    composed |= objects
    if _takes_whole_rows(composed):
        composed["data"]["keep"] = ["*"]
    try:
        settings = Settings.model_validate(composed)
    except ValidationError as error:
        raise HeadraceError(redact_url(explain_invalid_settings(error, composed))) from None
    refuse_unusable_settings(composed)
    return with_plans(settings, plans)


def _is_left_to_us(task: Any) -> bool:
    """Takes the mark of `task=auto` off a composed task. Tells whether it had one, and is still the default."""
    if not (isinstance(task, dict) and task.pop("is_auto", False) and isinstance(task.get("samples"), dict)):
        return False
    return (task["name"], task["samples"].get("_target_")) == ("classify", built_in_targets("classify")["samples"])


def _takes_whole_rows(composed: dict[str, Any]) -> bool:
    """Whether the user has functions, but has named nothing for them to read."""
    task, data = composed.get("task"), composed.get("data")
    if not (isinstance(task, dict) and isinstance(data, dict)) or data.get("keep") or composed.get("fields"):
        return False
    return task.get("name") == "raw" and any(composed.get(key) for key in FUNCTIONS)


def _as_config_value(key: str, value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, default=os.fspath))
    except TypeError:
        raise HeadraceError(
            f"{key} may hold only numbers, text, paths, lists and dicts. Name your own code with a `_target_`; "
            f"only {', '.join(TAKE_OBJECTS)} take objects."
        ) from None


def _compose(typed: Sequence[str], values: Mapping[str, Any], folder: Path | None, name: str) -> dict[str, Any]:
    shipped = application.folder("conf")
    primary, secondary, saved = shipped, folder, None
    if folder and (saved := _read_saved_config(folder / f"{name}.yaml")):
        name = "_headrace_saved_config"
        ConfigStore.instance().store(name, saved)
    elif folder and name != "config" and (folder / f"{name}.yaml").exists():
        primary, secondary = folder, shipped
    search_path = [f"hydra.searchpath=['file://{secondary}']"] if secondary else []
    models = [path.stem for root in (shipped, folder) if root for path in root.glob("model/*.yaml")]
    keys = {override.partition("=")[0].lstrip("+~") for override in typed} | values.keys()
    may_name_a_table = folder or keys & {"data", "data.path", "experiment"} or "data.sources" in " ".join(keys)

    def composed(*choices: str) -> DictConfig:
        rest, of_sources = without_sources(typed)
        overrides, afterwards = translate(rest, models=models)
        of_files = _assignments_of_files() if folder and not saved else []
        config = compose(name, [*choices, *overrides, *search_path])
        with open_dict(config):
            for key, value in of_sources:
                OmegaConf.update(config, key, value)  # force_add would walk the whole config each time
            for key, value in afterwards.items():
                OmegaConf.update(config, key, value, merge=False)
            for key, value in values.items():
                replaces = key in ("optimizer", "schedule") and isinstance(value, dict) and "_target_" in value
                OmegaConf.update(config, key, value, merge=not replaces, force_add=True)
            replace_plans(config, [*of_files, *assigned_dicts(typed), *values.items()])
        return config

    try:
        with _hydra_in(primary):
            config = composed() if may_name_a_table else None  # a composition takes a fifth of a second
            if config is None or (
                isinstance(config.data, DictConfig) and config.data.path is None and not config.data.get("sources")
            ):
                config = composed("data=sample")
                OmegaConf.update(config, "data.is_stand_in", True, force_add=True)
        plans = take_plans(config)
        resolved: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        return resolved | {"plans": plans} | (_at_new_size(saved, resolved) if saved else {})
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError) as error:
        raise HeadraceError(explain_hydra_error(error)) from None


def _assignments_of_files() -> list[tuple[str, Any]]:
    """A list that gains the top-level keys and values of each config file, in the order in which Hydra merges them."""
    loader: Any = GlobalHydra.instance().config_loader()  # which ends with `_hydra_in`
    assignments: list[tuple[str, Any]] = []

    def load(*arguments: Any, **keywords: Any) -> Any:
        loaded = type(loader)._load_single_config(loader, *arguments, **keywords)  # Hydra 1.3 has no hook for this
        if isinstance(content := OmegaConf.to_container(loaded.config), dict):
            assignments.extend((str(key), value) for key, value in content.items())
        return loaded

    loader._load_single_config = load
    return assignments


def _at_new_size(saved: DictConfig, composed: dict[str, Any]) -> dict[str, Any]:
    """The saved transforms that were not overridden, which hold the saved `image_size`, with the new one."""
    before: Any = OmegaConf.to_container(saved)
    first = plan.get(0) if isinstance(plan := before["image_size"], dict) else plan
    try:
        old, new = map(setting_adapter("image_size").validate_python, (first, composed.get("image_size")))
    except ValidationError:  # left for the settings to report
        return {}
    kept = [key for key in TRANSFORM_LISTS if key in before and composed.get(key) == before[key]]
    return {key: resized(before[key], old, new) for key in kept if old != new}


def _read_saved_config(path: Path) -> Any:
    """The settings in a run's `config.yaml`, with the defaults of those that it lacks. None for any other file."""
    with suppress(OSError, UnicodeError, yaml.YAMLError, OmegaConfBaseException):  # left for Hydra to report
        if _DEFAULTS_LIST.search(text := path.read_text("utf-8")):  # so it need not be parsed twice
            return None
        saved = migrate.current_names(yaml.safe_load(text))
        if isinstance(saved, dict) and "defaults" not in saved and saved.keys() >= {"task", "shuffle", "loader", "run"}:
            task = saved["task"] if isinstance(saved["task"], dict) else {}
            for half, target in built_in_targets(task.get("name")).items():
                if isinstance(task.get(half), dict):
                    task[half].setdefault("_target_", target)
            return OmegaConf.merge({key: value for key, value in defaults().items() if key != "defaults"}, saved)
    return None


@contextmanager
def _hydra_in(folder: Path) -> Iterator[None]:
    """Hydra's state is global, and the caller may be a Hydra application too, so its state is put back afterwards."""
    OmegaConf.register_new_resolver("bundled", lambda name: str(application.bundled(name)), replace=True)
    callers = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    sources: Any = ConfigSource
    read_header = sources._get_header_dict
    # Hydra 1.3 overlooks a package line that follows `---` or a comment.
    sources._get_header_dict = staticmethod(lambda text: read_header(_BEFORE_PACKAGE_LINE.sub("", text)))
    try:
        with initialize_config_dir(str(folder), version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = callers
        sources._get_header_dict = staticmethod(read_header)
