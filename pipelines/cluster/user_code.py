"""Finds the modules that are not installed, which a cluster's workers must be sent."""

import site
import sys
import sysconfig
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

from headrace.imports import application

_UPLOADED = "runtime_resources"  # where Ray unpacks what it has already sent to every node


def _uninstalled(named: Iterable[str]) -> dict[str, Path]:
    """Returns the file or folder of each top-level module that is named or imported, but is not installed."""
    install_folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    search_folders = {Path(entry).absolute() for entry in sys.path}
    user_folders = {folder for folder in search_folders if not any(map(folder.is_relative_to, install_folders))}
    loaded = {name: module for name, module in list(sys.modules.items()) if "." not in name}
    specs = {name: getattr(module, "__dict__", {}).get("__spec__") for name, module in loaded.items()}
    specs |= {name: find_spec(name) for name in named if name not in loaded}
    paths = {}
    for name, spec in specs.items():
        if spec and spec.name == name:
            path = Path(next(iter(spec.submodule_search_locations or ()), spec.origin or "")).absolute()
            if path.parent in user_folders and (path.is_dir() or path.suffix == ".py"):
                paths[name] = path
    return paths


def uploads(named: Iterable[str]) -> list[str]:
    """Returns the paths to send to the workers as Ray's `py_modules`.

    They are the user's modules, the Python files beside them, which those may import later, and Headrace itself if it
    runs from a checkout. `named` lists the modules that the config names, which need not have been imported.
    """
    modules = {name: path for name, path in _uninstalled(named).items() if name not in application.PACKAGES}
    paths: set[Path] = set()
    if modules.pop("headrace", None):
        paths.update(map(application.folder, ("headrace", *application.PACKAGES)))
    for module_path in modules.values():
        with_neighbours = [module_path, *module_path.parent.glob("*.py")]
        paths.update(path for path in with_neighbours if path.stem not in application.PACKAGES)
    return sorted(str(path) for path in paths if _UPLOADED not in path.parts)
