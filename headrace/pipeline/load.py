"""From overrides to a pipeline: the way into the library."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from headrace.config.compose import load_settings
from headrace.config.pipeline_settings import FUNCTIONS, TAKE_OBJECTS
from headrace.config.targets import held, live_target
from headrace.errors import HeadraceError
from headrace.images.live import as_targets
from headrace.pipeline.pipeline import Pipeline, build_pipeline


def load(
    *overrides: str, config_dir: str | Path | None = None, config_name: str = "config", **settings: Any
) -> Pipeline:
    """Indexes a table and returns its pipeline, the one that `headrace train` would use with these settings.

        headrace.load("data.path=s3://lake/photos", seed=1, loader={"batch_size": 256}, augment=[A.Resize(64, 64)])

    `overrides` are written as on the command line. Each keyword is a top-level key: a string chooses a config, as in
    `task="text"`, and a dict is merged into its section. `augment`, `val_augment`, `views` and `batch_steps` may list
    objects, `fields` may hold fields, and `prepare`, `map`, `val_map` and `collate` may be functions. `config_dir` is a
    folder of your own configs and modules. A mistake raises `HeadraceError`.
    """
    if wrong := [override for override in overrides if not isinstance(override, str)]:
        raise HeadraceError(
            f'Give each override as a string of its own, like "seed=1", not as a {type(wrong[0]).__name__}.'
        )
    choices = [f"{key}={value}" for key, value in settings.items() if isinstance(value, str)]
    values = {key: value for key, value in settings.items() if not isinstance(value, str)}
    values |= {key: _as_config(key, values[key]) for key in TAKE_OBJECTS if values.get(key) is not None}
    composed = load_settings([*overrides, *choices], config_dir=config_dir, config_name=config_name, values=values)
    return build_pipeline(composed, epochs=composed.train.epochs)


def _as_config(key: str, value: Any) -> Any:
    if key in FUNCTIONS:
        if inspect.isclass(value):
            raise HeadraceError(f"{key} is the class {value.__name__}. Give an object of it, or a function.")
        return live_target(value) if callable(value) else value
    if key == "fields" and isinstance(value, Mapping):
        return {name: own if isinstance(own, dict) else held(own) for name, own in value.items()}
    if key == "fields":
        return value
    if key != "views":
        return as_targets(value, key)
    return [as_targets(view, key) for view in value] if isinstance(value, list | tuple) else value
