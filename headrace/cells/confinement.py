"""Decides whether a file that a cell names lies inside the table's folders, so that a table cannot read others."""

import os
import posixpath
import re
from collections.abc import Sequence
from functools import lru_cache
from urllib.parse import unquote

from headrace.lake.index import Index
from headrace.urls import scheme, url_under

# In Hugging Face's cache, a revision's files are links into the `blobs` folder of its repository.
_IN_HUB_CACHE = re.compile(r"(.*/(?:datasets|models|spaces)--[^/]+)/snapshots/[^/]+/")


def listed_folders(paths: Sequence[str], index: Index) -> list[str]:
    """The folder of each of a table's listed paths: the path itself, or the folder above a file or a glob.

    The index's root will not do for these: it is the folder that they share, which may be as wide as a home directory.
    """
    holding = set[str]()
    for name in [*(file.path for file in index.files), *index.other_files]:
        url = url_under(index.root, name)
        while (url := url.rpartition("/")[0]) and url not in holding:
            holding.add(url)
    folders = []
    for path in paths:
        while path and path not in holding:
            path = path.rpartition("/")[0]
        folders.append(path)
    return [folder for folder in folders if folder and not folder.endswith((":", ":/"))]


class Confinement:
    """Some folders, and all below them. On a disk, a link counts as what it leads to."""

    def __init__(self, folders: Sequence[str]) -> None:
        self.folders = folders

    def holds(self, url: str) -> bool:
        """`url` must be on the folders' storage."""
        if scheme(url) != "file":
            if ".." in re.split(r"[/\\?#]", unquote(url)):  # each kind of server has its own idea of what that means
                return False
            return any(url.partition("://")[2].startswith(f"{own.partition('://')[2]}/") for own in self.folders)
        folder, name = posixpath.split(url)
        folder = self._real(folder)
        real = os.path.realpath(url) if os.path.islink(url) else folder + name  # noqa: PTH114
        roots = tuple(map(self._real, self.folders))
        if real.startswith(roots):
            return True
        cache = _IN_HUB_CACHE.match(folder)
        return bool(cache and folder.startswith(roots) and real.startswith(f"{cache[1]}/blobs/"))

    @lru_cache(maxsize=4096)  # noqa: B019 (by object, since another run or machine may have other links)
    def _real(self, folder: str) -> str:
        """A folder's path without links or `..`, and with a closing slash."""
        return os.path.realpath(folder or "/").rstrip("/") + "/"
