"""Resolves a path that a user gave: a file, a folder or a glob."""

import re
from collections.abc import Callable
from typing import NamedTuple

from fsspec.utils import glob_translate

from headrace.errors import HeadraceError
from headrace.lake.storage import Stat, Storage
from headrace.lake.threads import in_parallel
from headrace.urls import scheme

_WILDCARD = re.compile(r"[*?\[]")
_DATA_FILE = re.compile(r"\.parq|(^|/)[^./]+$")  # Hive gives its files no extension


class Found(NamedTuple):
    """What a file, folder or glob resolves to. Files are keyed by their paths under `root`."""

    quoted_path: str  # as `setting=path`, for messages
    root: str
    matches: dict[str, Stat]
    everything: dict[str, Stat]  # under the root, unless the path named one file
    is_meant: Callable[[str], object] = bool  # whether the path would match a file of this name


def find(storage: Storage, path: str, setting: str) -> Found:
    """Resolve a file, folder or glob. A name that exists is taken as it is, whatever signs it holds."""
    quoted = f"{setting}={path}"
    try:
        stat = storage.stat(path)
    except FileNotFoundError:
        root = _above_wildcards(storage, path, setting)
        pattern = path[len(root) + 1 :]  # of a file, or of a folder above it
        is_meant = re.compile(f"{glob_translate(pattern)}|{glob_translate(pattern + '/**')}").match
        try:
            stats = storage.walk(root)
        except FileNotFoundError:
            stats = {}
        matches = _with_versions(storage, root, {name: stat for name, stat in stats.items() if is_meant(name)})
        return Found(quoted, root, matches, stats | matches, is_meant)
    if stat is None:
        stats = _with_versions(storage, path, storage.walk(path))
        return Found(quoted, path, stats, stats)
    root, _, name = path.rpartition("/")
    stat = stat._replace(version=stat.version or storage.hashed_version(path))
    return Found(quoted, root, {name: stat}, {}, name.__eq__)


def _with_versions(storage: Storage, root: str, stats: dict[str, Stat]) -> dict[str, Stat]:
    """Hash the data files to which their storage gives no version. By size alone, a rewrite could go unseen."""
    names = [name for name, stat in stats.items() if not stat.version and stat.size and _DATA_FILE.search(name)]
    hashes = in_parallel(storage.threads, storage.hashed_version, [f"{root}/{name}" for name in names])
    return stats | {name: Stat(stats[name].size, version) for name, version in zip(names, hashes, strict=True)}


def _above_wildcards(storage: Storage, path: str, setting: str) -> str:
    """Return the deepest folder of a glob that is not a pattern."""
    parts = path.split("/")
    for depth, part in enumerate(parts):
        if _WILDCARD.search(part) and not storage.exists("/".join(parts[: depth + 1])):
            return "/".join(parts[:depth])
    on_hub = " A private repository needs `hf auth login`, or HF_TOKEN." if scheme(path) == "hf" else ""
    raise HeadraceError(f"{setting}={path} does not exist. Give a parquet file, a folder, a glob or a URL.{on_hub}")
