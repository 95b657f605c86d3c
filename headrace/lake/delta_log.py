"""Finds and reads the files of a Delta table's log. Replaying them is left to `deltalake`."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from headrace.errors import HeadraceError
from headrace.lake.storage import Storage

LOG = "_delta_log"
_COMMIT = re.compile(rf"{LOG}/(?P<version>\d{{20}})\.json")
_CHECKPOINT = re.compile(
    rf"{LOG}/(?P<version>\d{{20}})\.checkpoint(\.\d{{10}}\.(?P<parts>\d{{10}})|\.[\w-]+)?\.(parquet|json)"
)


def list_log(storage: Storage, table: str) -> list[str]:
    """Return the log's files. Here and below, they are named by their paths in the table."""
    return [f"{LOG}/{name}" for name in storage.walk(f"{table}/{LOG}")]


def files_of_version(table: str, names: list[str], version: int | None) -> list[str]:
    """Return the last whole checkpoint up to a version, and the commits since. Raises if the log lacks that version."""
    commits = {int(match["version"]): name for name in names if (match := _COMMIT.fullmatch(name))}
    checkpoints = _whole_checkpoints(names)
    oldest, newest = 0 if 0 in commits else min(checkpoints, default=0), max([0, *commits, *checkpoints])
    last = newest if version is None else version
    if not oldest <= last <= newest:
        raise HeadraceError(f"The Delta table {table} has no version {version}. Its log has {oldest} to {newest}.")
    first = max((number for number in checkpoints if number <= last), default=0)
    return checkpoints.get(first, []) + [name for number, name in commits.items() if first <= number <= last]


def _whole_checkpoints(names: list[str]) -> dict[int, list[str]]:
    """Return the files of a checkpoint, by version. Delta's protocol has readers ignore one that lacks parts."""
    found = defaultdict(list)
    for match in filter(None, map(_CHECKPOINT.fullmatch, sorted(names))):
        found[int(match["version"]), int(match["parts"] or 1)].append(match[0])
    return {version: files[:parts] for (version, parts), files in found.items() if len(files) >= parts}


def sidecars(name: str, content: bytes) -> list[str]:
    """Return the files in which a V2 checkpoint keeps its list of data files."""
    actions = _actions(name, content, "sidecar") if _CHECKPOINT.fullmatch(name) else []
    return [f"{LOG}/_sidecars/{unquote(action['path']).rpartition('/')[2]}" for action in actions]


def removed_files(storage: Storage, table: str) -> set[str]:
    """Return the paths of the data files whose removal the log still remembers."""
    names = list_log(storage, table)
    checkpoint = [name for name in files_of_version(table, names, None) if _CHECKPOINT.fullmatch(name)]
    checkpoint += [sidecar for name in checkpoint for sidecar in sidecars(name, storage.read(f"{table}/{name}"))]
    removals = _removals(storage, table, [*checkpoint, *filter(_COMMIT.fullmatch, names)])
    return {unquote(removal["path"]) for removal in removals}


def is_only_compacted(storage: Storage, table: str, newest: int, since: int) -> bool:
    """Return whether the commits after a version show that files were removed only to be written anew."""
    try:
        removals = _removals(storage, table, (f"{LOG}/{number:020}.json" for number in range(since + 1, newest + 1)))
    except FileNotFoundError:  # old commits are cleaned up
        return False
    return bool(removals) and not any(removal.get("dataChange", True) for removal in removals)


def _removals(storage: Storage, table: str, names: Iterable[str]) -> list[dict[str, Any]]:
    with ThreadPoolExecutor(storage.threads) as pool:
        each = pool.map(lambda name: _actions(name, storage.read(f"{table}/{name}"), "remove"), names)
        return [action for actions in each for action in actions]


def _actions(name: str, content: bytes, kind: str) -> list[dict[str, Any]]:
    """Return the actions of one kind in a file of the log."""
    try:
        if name.endswith(".json"):
            return [action for line in content.splitlines() if line.strip() and (action := json.loads(line).get(kind))]
        rows = pq.ParquetFile(pa.BufferReader(content)).read([kind])
        return rows[kind].drop_null().to_pylist() if rows.num_columns else []
    except (ValueError, OSError) as error:
        raise HeadraceError(f"Cannot read {name} of a Delta table: {error}") from None
