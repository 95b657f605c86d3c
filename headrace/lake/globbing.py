"""Resolves a path that a user gave: a file, a folder or a glob."""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from fsspec.utils import glob_translate

from headrace.errors import HeadraceError
from headrace.lake.storage import Stat, Storage

_WILDCARD = re.compile(r"[*?\[]")


class Found(NamedTuple):
    """What a file, folder or glob resolves to. Files are keyed by their paths under `root`."""

    root: str
    matches: dict[str, Stat]
    everything: dict[str, Stat]  # under the root, unless the path named one file
    is_meant: Callable[[str], bool] = bool  # whether the path would match a file of this name


def find(storage: Storage, path: str, setting: str) -> Found:
    """Resolve a file, folder or glob. A name that exists is taken as it is, whatever signs it holds."""
    try:
        stat = storage.stat(path)
    except FileNotFoundError:
        root = _above_wildcards(storage, path, setting)
        pattern = re.compile(glob_translate(path[len(root) + 1 :]))
        try:
            stats = storage.walk(root)
        except FileNotFoundError:
            stats = {}
        is_meant = partial(_matches, pattern)
        return Found(root, {name: stat for name, stat in stats.items() if is_meant(name)}, stats, is_meant)
    if stat is None:
        stats = storage.walk(path)
        return Found(path, stats, stats)
    root, _, name = path.rpartition("/")
    return Found(root, {name: stat}, {})


def _above_wildcards(storage: Storage, path: str, setting: str) -> str:
    """Return the deepest folder of a glob that is not a pattern."""
    parts = path.split("/")
    for depth, part in enumerate(parts):
        if _WILDCARD.search(part) and not storage.exists("/".join(parts[: depth + 1])):
            return "/".join(parts[:depth])
    raise HeadraceError(f"{setting}={path} does not exist. Give a parquet file, a folder, a glob or a URL.")


def _matches(pattern: re.Pattern[str], name: str) -> bool:
    """Return whether a glob matches a file or a folder above it."""
    parts = name.split("/")
    return any(pattern.match("/".join(parts[: n + 1])) for n in range(len(parts)))
