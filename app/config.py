"""Composes the Hydra configs and validates the result, once, before Ray starts."""

import re
import sys
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir, initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from app.overrides import translate
from app.settings import Settings
from pipelines.build import build_pipeline
from pipelines.core.errors import HeadraceError, suggest
from pipelines.lake.storage import shown
from pipelines.pipeline import Pipeline


def load_pipeline(
    overrides: Sequence[str] = (), *, config_dir: str | Path | None = None, config_name: str = "config"
) -> Pipeline:
    """The pipeline that `python -m app.train` would use with these overrides. Starts no cluster."""
    settings = load_settings(overrides, config_dir=config_dir, config_name=config_name)
    return build_pipeline(settings, epochs=settings.train.epochs)


def load_settings(
    overrides: Sequence[str] = (), *, config_dir: str | Path | None = None, config_name: str = "config"
) -> Settings:
    folder = Path(config_dir).expanduser().absolute() if config_dir else None
    if folder and not folder.is_dir():
        raise HeadraceError(f"--config-dir {config_dir} is not a folder.")
    if folder and str(folder) not in sys.path:
        sys.path.append(str(folder))  # a user's steps may lie beside their configs
    OmegaConf.register_new_resolver("bundled", lambda name: str(files("pipelines") / name), replace=True)
    values = _compose(
        [overrides] if isinstance(overrides, str) else overrides, folder, config_name.removesuffix(".yaml")
    )
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        raise HeadraceError(shown("\n".join(_explain(error, values)))) from None


def _compose(typed: Sequence[str], folder: Path | None, name: str) -> dict[str, Any]:
    is_users = folder and name != "config" and (folder / f"{name}.yaml").exists()
    search = "pkg://conf" if is_users else folder and f"file://{folder}"
    extra = [f"hydra.searchpath=['{search}']"] if search else []
    outer = GlobalHydra.instance().hydra  # the caller may be a Hydra application too
    GlobalHydra.instance().clear()
    try:
        with (
            initialize_config_dir(str(folder), version_base="1.3")
            if is_users
            else initialize_config_module("conf", version_base="1.3")
        ):
            models = [
                path.stem for root in (Path(str(files("conf"))), folder) if root for path in root.glob("model/*.yaml")
            ]
            overrides = translate(typed, models=models)
            config = compose(name, [*overrides.for_hydra, *extra])
            if config.data.path is None:
                config = compose(name, ["data=sample", *overrides.for_hydra, *extra])
        with open_dict(config):
            for key, value in overrides.afterwards.items():
                config[key] = None  # or a dict would be merged into the old one
                config[key] = value
        return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)  # type: ignore[return-value]
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError) as error:
        raise HeadraceError(_explain_hydra(error)) from None
    finally:
        GlobalHydra.instance().hydra = outer


def _keys(section: Any, prefix: str = "") -> Iterator[str]:
    for key, value in section.items():
        yield from (_keys(value, f"{prefix}{key}.") if isinstance(value, dict) and value else [f"{prefix}{key}"])


def _no_such_setting(key: str) -> str:
    if key == "experiment":
        return "An experiment's config must start with the line `# @package _global_`."
    defaults = yaml.safe_load((files("conf") / "config.yaml").read_text())
    known = [*_keys(defaults), "augment", "model", "task", "optimizer", "schedule", "experiment"][1:]
    section, _, last = key.rpartition(".")
    same_word = [name for name in known if name.rpartition(".")[2] == last]
    siblings = [name for name in known if name.startswith(f"{section}.")]
    hint = f"Did you mean {' or '.join(same_word)}?" if same_word else suggest(key, siblings or known, limit=12)
    return f"There is no setting {key}. {hint}"


def _explain_hydra(error: Exception) -> str:
    message = str(error).strip()
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        return f"{group}={option} has no config. {suggest(option, error.options)} Add your own with --config-dir."
    if "@experiment" in message:
        return _no_such_setting("experiment")
    if "Interpolation key" in message:
        return shown(f"{' '.join(message.split()[:7])} Write \\${{…}} for those very characters.")
    if key := re.match(r"Could not override '([^']+)'", message):
        return _no_such_setting(key[1])
    if isinstance(error, yaml.YAMLError | UnicodeDecodeError):
        return f"A config file is not valid UTF-8 YAML: {message}"
    if "storage.options" in message:  # the override, which may hold a secret, is quoted in the message
        return "Cannot read storage.options. Write each as storage.options.name=value."
    cause = str(error.__cause__ or "").partition("\n")[0]
    return shown(" ".join([*message.split("\n\n")[0].splitlines()[:2], cause]).strip())


def _explain(error: ValidationError, values: dict[str, Any]) -> Iterator[str]:
    """A line for each setting at fault."""
    problems: dict[str, list[Any]] = {}
    for problem in error.errors():
        path: list[str] = []
        value: Any = values
        for part in problem["loc"]:  # a union's members follow the setting's own name
            if isinstance(value, dict) and (part in value or problem["type"] == "missing"):
                path, value = [*path, str(part)], value.get(part)
        problems.setdefault(".".join(path), []).append(problem)
    for key, found in problems.items():
        reasons = [p["msg"].removeprefix("Value error, ").removeprefix("Input ") for p in found]
        reason = reasons[0] + "".join(f", or {more.removeprefix('should ')}" for more in reasons[1:] if "auto" in more)
        if found[0]["type"] == "extra_forbidden":
            yield _no_such_setting(key)
        elif key == "data.image_shape":
            yield "data.image_shape must be [height,width,channels], with 1, 3 or 4 channels."
        elif key in ("val_augment", "snapshot.steps", "augment"):
            yield f"{key} must list transforms, like [{{_target_: albumentations.Resize, height: 8, width: 8}}]."
        elif "byte" in found[0]["type"]:
            yield f"{key}={found[0]['input']} is not a size. Write it like 512MiB or 2GiB."
        elif isinstance(found[0]["input"], dict) or key.startswith("storage.options"):
            yield f"{key}: {reason}."
        else:
            yield f"{key}={found[0]['input']}: {reason}."
