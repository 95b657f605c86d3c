"""Finds the application's packages, and shares their names with a user's own.

`app`, `conf`, `pipelines` and `train` are installed beside the library, under names that many projects use too.

- In a user's script, each name is the user's if they have a module or folder of that name anywhere on `sys.path`.
- In a Headrace command, and in the Ray workers that Headrace starts, each name is *claimed*: it is Headrace's.
- Either way, a submodule that the winner lacks is looked up in the other. So a command finds a user's `app.models`, and
  a script finds Headrace's `pipelines.stream`.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType

from headrace.errors import HeadraceError

PACKAGES = ("app", "conf", "pipelines", "train")

_ROOT = Path(__file__).parents[2]
_CLAIMED = "HEADRACE_CLAIMED_PACKAGES"  # an environment variable, so that child processes agree with their parent
_RAY_UPLOADS = "py_modules_files"  # Ray unpacks each package of a checkout into a folder of its own under this one


def folder(package: str) -> Path:
    """Where one of Headrace's own top-level packages is."""
    roots = [_ROOT, *(Path(entry) for entry in sys.path if _RAY_UPLOADS in entry)]
    return next((root / package for root in roots if (root / package).is_dir()), _ROOT / package)


def bundled(name: str) -> Path:
    """A table that comes with Headrace. Stored runs name it by this path, so it stays there."""
    return folder("pipelines") / name


def is_bundled(path: object) -> bool:
    """Whether the value of `data.path` lies in the bundled sample."""
    return f"{path}/".startswith(f"{bundled('sample')}/")


def is_own_file(path: str) -> bool:
    return any(Path(path).is_relative_to(folder(package)) for package in ("headrace", *PACKAGES))


def _users_entries() -> list[str]:
    """`sys.path` without any copy of Headrace, which the bundled sample gives away."""
    entries = [entry for entry in sys.path if _RAY_UPLOADS not in entry]
    return [entry for entry in entries if not Path(entry, "pipelines/sample/split=train").is_dir()]


def _is_users(package: str) -> bool:
    """Whether this name has been imported, and is the user's."""
    return package in sys.modules and not is_own_file(getattr(sys.modules[package], "__file__", None) or "")


class _SubmoduleFinder:
    """Finds a submodule of a shared name in the folders that did not win that name. It is asked last."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        parents = name.split(".")[:-1]
        if not parents or parents[0] not in PACKAGES:
            return None
        roots = [*_users_entries(), str(folder(parents[0]).parent)]
        return PathFinder.find_spec(name, [str(Path(root, *parents).absolute()) for root in roots])


def _install_finder() -> None:
    if _SubmoduleFinder not in sys.meta_path:
        sys.meta_path.append(_SubmoduleFinder)


def share_name(package: str) -> None:
    """Called by each package as it is imported. Unless the name is claimed, a user's module takes its place."""
    _install_finder()
    if package in os.environ.get(_CLAIMED, "").split():
        return
    if spec := PathFinder.find_spec(package, _users_entries()):
        sys.modules[package] = module = module_from_spec(spec)  # an import returns whatever it finds here afterwards
        if spec.loader:
            spec.loader.exec_module(module)


def claim_names() -> None:
    """Makes all four names Headrace's, in this process and in those that it starts."""
    for package in filter(_is_users, PACKAGES):
        if path := getattr(sys.modules[package], "__file__", None):
            raise HeadraceError(
                f"{path} is imported as `{package}`, a name that Headrace's commands need. Use `headrace COMMAND`."
            )
    os.environ[_CLAIMED] = " ".join(PACKAGES)
    sys.path[:] = path_for_workers()


def is_starting_a_command() -> bool:
    """Whether Python is importing `app` for `python -m app.NAME`, where NAME is Headrace's and not the user's."""
    if sys.argv[:1] != ["-m"]:  # which it holds only until the module has been found
        return False
    package, _, name = sys.orig_argv[-len(sys.argv)].removeprefix("-m").partition(".")
    is_users = any(Path(entry, "app", f"{name}.py").exists() for entry in _users_entries())
    return package == "app" and (folder("app") / f"{name}.py").exists() and not is_users


def load(name: str) -> ModuleType:
    """Imports a module of the application, even if its top-level name is a user's package."""
    package = name.partition(".")[0]
    _install_finder()
    try:
        module = import_module(name)
        if _is_users(name):
            raise ImportError(f"it would be {module.__file__}")
    except ImportError as error:
        if not _is_users(package):
            raise
        raise HeadraceError(
            f"Your own `{package}` hides Headrace's {name}, which runs a pipeline on Ray ({error}). Rename yours."
        ) from None
    return module


@contextmanager
def borrowed(package: str) -> Iterator[None]:
    """Makes a name Headrace's inside the block, without importing a user's module of that name, such as `train.py`."""

    def take_out() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == package}

    has_rival = _is_users(package) if package in sys.modules else PathFinder.find_spec(package, _users_entries())
    if not has_rival:
        yield
        return
    users, spec = take_out(), PathFinder.find_spec(package, [str(folder(package).parent)])
    assert spec
    sys.modules[package] = module_from_spec(spec)  # its `__init__` only shares the name, and so is not run
    try:
        yield
    finally:
        take_out()
        sys.modules.update(users)


def environment_for_workers() -> dict[str, str]:
    """Ray's workers claim `pipelines`, and the other names if this process has."""
    return {_CLAIMED: os.environ.get(_CLAIMED, "pipelines")}


def _hiding_entries() -> set[str]:
    """The folders that hold a user's module or regular package of a name that the workers claim."""
    packages = environment_for_workers()[_CLAIMED].split()
    specs = [(entry, PathFinder.find_spec(package, [entry])) for entry in _users_entries() for package in packages]
    return {entry for entry, spec in specs if spec and spec.loader}


def could_be_hidden_from_workers() -> bool:
    """Whether a folder of the user's would hide Headrace from Ray's workers, if it came first on their path."""
    return bool(_hiding_entries())


def path_for_workers() -> list[str]:
    """`sys.path`, with the folders that would hide Headrace moved to its end."""
    return sorted(sys.path, key=_hiding_entries().__contains__)
