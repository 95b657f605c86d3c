"""Finds the data files of a table, and says what it passed over."""

import mimetypes
import re
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
from fsspec.utils import glob_translate

from pipelines.core.errors import HeadraceError
from pipelines.lake import delta
from pipelines.lake.partitions import is_partition, partition_columns
from pipelines.lake.storage import Stat, Storage, shown

_WILDCARD = re.compile(r"[*?\[]")
_OTHER_FORMATS = {"Hudi": re.compile(r"(^|/)\.hoodie/"), "Iceberg": re.compile(r"(^|/)metadata/[^/]*\.metadata\.json$")}


class DataFile(NamedTuple):
    path: str  # relative to the table's root
    size: int
    version: str


@dataclass(frozen=True)
class Listing:
    """Candidates in the order of their relative paths, which is the same on every kind of storage."""

    root: str
    files: list[DataFile]
    partitions: dict[str, pa.Array]  # a value for each file
    ignored: dict[str, str]  # the reason, by path


def find(storage: Storage, path: str, setting: str) -> tuple[str, dict[str, Stat], bool]:
    """The root of a file, folder or glob, the files under it that match, and whether it named one file."""
    try:
        stat = storage.stat(path)
    except FileNotFoundError:
        wildcard = _WILDCARD.search(path)
        if not wildcard:
            raise HeadraceError(
                shown(f"{setting}={path} does not exist. Give a parquet file, a folder, a glob or a URL.")
            ) from None
        root = path[: wildcard.start()].rpartition("/")[0]
        pattern = re.compile(glob_translate(path[len(root) + 1 :]))
        try:
            found = storage.walk(root)
        except FileNotFoundError:
            found = {}
        return root, {name: stat for name, stat in found.items() if _matches(pattern, name)}, False
    if stat is None:
        return path, storage.walk(path), False
    root, _, name = path.rpartition("/")
    return root, {name: stat}, True


def _matches(pattern: re.Pattern[str], name: str) -> bool:
    """A glob that matches a folder takes all of it. A Delta log always stays, to be honoured."""
    parts = name.split("/")
    return delta.LOG in parts or any(pattern.match("/".join(parts[: n + 1])) for n in range(len(parts)))


def list_table(storage: Storage, path: str, setting: str) -> Listing:
    root, found, one_file = find(storage, path, setting)
    if one_file:
        return Listing(root, [DataFile(name, *found[name]) for name in found], partition_columns(root, list(found)), {})
    for name, marker in _OTHER_FORMATS.items():
        if any(map(marker.search, found)):
            raise HeadraceError(
                shown(f"{setting}={path} holds an Apache {name} table, whose files include replaced and deleted ")
                + "rows. Headrace does not read its log; export it as parquet or Delta."
            )
    ignored = {name: reason for name, stat in found.items() if (reason := _why_not_data(name, stat))}
    names = sorted(found.keys() - ignored.keys())
    live = delta.live_files(storage, root, found, whole_folder=root == path)
    if live is None:
        partitions = partition_columns(root, names)
    else:
        ignored |= dict.fromkeys(set(names) - set(live.rows), "not in the Delta table's current version")
        names = [name for name in names if name in live.rows]
        rows = pa.array([live.rows[name] for name in names], pa.int64())
        partitions = {key: values.take(rows) for key, values in live.partitions.items()}
    return Listing(root, [DataFile(name, *found[name]) for name in names], partitions, ignored)


def _why_not_data(path: str, stat: Stat) -> str | None:
    *folders, name = path.split("/")
    if name[:1] in ("_", ".") or any(f[:1] == "." or (f[:1] == "_" and not is_partition(f)) for f in folders):
        return "hidden or a writer's marker"
    if not stat.size:
        return "empty"
    kind = _KINDS.guess_type(name)[0] or ""
    return "not parquet" if kind.startswith(("image/", "video/", "audio/")) else None


# Python's own table, not the machine's. Media beside a table are too many to open one by one.
_KINDS = mimetypes.MimeTypes()
