"""Imports the heavy libraries that only some features need."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from headrace.errors import HeadraceError

# The pip extra that installs each package.
_EXTRAS = {
    "transformers": "text",
    "soundfile": "audio",
    "soxr": "audio",
    "av": "video",
    "pyiceberg": "iceberg",
    "pycocotools": "detect",
    "wandb": "wandb",
    "optuna": "tune",
    "matplotlib": "notebook",
}


def require(package: str, needed_by: str) -> None:
    """Raises with the command that installs `package`, if it is missing. It is not imported."""
    if find_spec(package) is None:
        extra = _EXTRAS[package]
        raise HeadraceError(f"{needed_by} needs {package}. In Headrace's folder, run: pip install '.[{extra}]'")


def optional(package: str, needed_by: str) -> Any:
    """Imports `package`, or raises as `require` does. `needed_by` is the setting that the message blames."""
    require(package, needed_by)
    return import_module(package)
