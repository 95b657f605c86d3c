"""Notes what a user's function reads as it runs, on which its cached results depend as they do on its code.

Such an *input* is a file, a module that it imports in its body, or an environment variable. Its name is an absolute
path, or `$` and the variable's name.
"""

import ast
import builtins
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from hashlib import file_digest, sha256
from importlib.util import resolve_name
from pathlib import Path
from types import FrameType
from typing import Any, Self

from headrace.imports.application import is_own_file

_INSTALLED = tuple(f"{os.path.realpath(top)}/" for top in (sys.prefix, sys.base_prefix, "/proc", "/sys", "/dev"))
_MODULES = (".py", ".pyc")
_BEHIND_GETENV = ("os", "collections.abc", "_collections_abc")
_MOST_HASHED_BYTES = 2**26
_noting: list["OpenedFiles"] = []


class OpenedFiles:
    """The inputs that Python reads from now on, or in a `with` block. It notes all threads', so make it in a child."""

    def __init__(self) -> None:
        self._paths, self._modules, self._variables = set[str](), set[str](), set[str]()
        self._import, self._getenv = builtins.__import__, type(os.environ).__getitem__
        _hook_opening()
        _noting.append(self)
        builtins.__import__ = self._noted_import
        setattr(type(os.environ), "__getitem__", lambda environ, name: self._noted_getenv(environ, name))  # noqa: B010

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        builtins.__import__ = self._import
        setattr(type(os.environ), "__getitem__", self._getenv)  # noqa: B010
        _noting.remove(self)

    def _noted_import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        if globals and _is_users(globals.get("__file__")):
            self._modules.update(_imported("." * level + name, fromlist or (), globals.get("__package__")))
        return self._import(name, globals, locals, fromlist, level)

    def _noted_getenv(self, environ: Any, name: Any) -> Any:
        frame: FrameType | None = sys._getframe(2)
        while frame and frame.f_globals.get("__name__") in _BEHIND_GETENV:
            frame = frame.f_back
        if frame and (frame.f_globals.get("__name__") == "__main__" or _is_users(frame.f_globals.get("__file__"))):
            self._variables.add(os.fsdecode(name))
        return self._getenv(environ, name)

    def names(self) -> list[str]:
        """What is installed is left out, and so are the variables that it reads."""
        paths = {path for path in list(self._paths) if not path.startswith(_INSTALLED) and not path.endswith(_MODULES)}
        readable = [path for path in sorted(paths) if Path(path).is_file() and os.access(path, os.R_OK)]
        return [*sorted(f"${name}" for name in self._variables), *sorted(_sources(self._modules)), *readable]

    def versions(self) -> list[str]:
        """Text that changes with each input, wherever that lies."""
        return sorted(map(version, self.names()))


def version(name: str) -> str:
    """Text that changes with an input, and gives no value away."""
    if name.startswith("$"):
        return sha256(repr([name, os.environ.get(name[1:])]).encode()).hexdigest()
    try:
        if (stat := Path(name).stat()).st_size > _MOST_HASHED_BYTES:
            return f"{stat.st_size} {stat.st_mtime_ns}"
        with Path(name).open("rb") as file:
            return file_digest(file, "sha256").hexdigest()
    except OSError:
        return "unreadable"


@cache
def _hook_opening() -> None:
    """Once for each process, since a hook cannot be removed."""

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        is_opening = _noting and event == "open" and not isinstance(arguments[0], int)
        for opened in _noting if is_opening and arguments[2] & os.O_ACCMODE == os.O_RDONLY else ():
            opened._paths.add(os.path.realpath(os.fsdecode(arguments[0])))

    sys.addaudithook(note)


@cache
def _is_users(file: str | None) -> bool:
    if not file or "/site-packages/" in file or "/dist-packages/" in file:
        return False
    return not os.path.realpath(file).startswith(_INSTALLED) and not is_own_file(file)


def _imported(module: str, members: Sequence[str], package: str | None) -> Iterator[str]:
    """The names of the modules that `from module import members` may load."""
    with suppress(ImportError):
        module = resolve_name(module, package)
        yield from (module, module.partition(".")[0], *(f"{module}.{member}" for member in members))


def _sources(modules: set[str]) -> set[str]:
    """The files of those that are the user's, and of all the user's modules that these import in turn."""
    files, names = set[str](), list(modules)
    for name in names:  # which grows
        module = sys.modules.get(name)
        file = getattr(module, "__file__", None)
        if not file or not _is_users(file) or (file := os.path.realpath(file)) in files:
            continue
        files.add(file)
        with suppress(OSError, SyntaxError, ValueError):  # it may be compiled
            for node in ast.walk(ast.parse(Path(file).read_bytes())):
                if isinstance(node, ast.Import):
                    names += [own.name for own in node.names]
                elif isinstance(node, ast.ImportFrom):
                    origin, members = "." * node.level + (node.module or ""), [own.name for own in node.names]
                    names += _imported(origin, members, getattr(module, "__package__", None))
    return files
