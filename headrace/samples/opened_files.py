"""Notes the files that a user's function reads, on which its cached results depend as they do on its code."""

import os
import sys
from hashlib import file_digest
from pathlib import Path
from typing import Any

_INSTALLED = tuple(f"{os.path.realpath(top)}/" for top in (sys.prefix, sys.base_prefix, "/proc", "/sys", "/dev"))
_MODULES = (".py", ".pyc")
_MOST_HASHED_BYTES = 2**26


class OpenedFiles:
    """The files that Python opens for reading from now on. The noting cannot be stopped, so make it in a child."""

    def __init__(self) -> None:
        self._paths = set[str]()
        sys.addaudithook(self._note)

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int) and arguments[2] & os.O_ACCMODE == os.O_RDONLY:
            self._paths.add(os.path.realpath(os.fsdecode(arguments[0])))

    def versions(self) -> list[str]:
        """Text that changes with each file, wherever that lies. Modules and installed files are left out."""
        paths = [Path(path) for path in self._paths if not path.startswith(_INSTALLED) and not path.endswith(_MODULES)]
        return sorted(_version(path) for path in paths if path.is_file() and os.access(path, os.R_OK))


def _version(path: Path) -> str:
    if (stat := path.stat()).st_size > _MOST_HASHED_BYTES:
        return f"{stat.st_size} {stat.st_mtime_ns}"
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()
