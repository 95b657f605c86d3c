"""Finds the logs that say which of a folder's files are data: inside the folder that was listed, or above it."""

import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple
from urllib.parse import unquote

from headrace.errors import HeadraceError
from headrace.lake.partitions import is_hidden_folder, is_partition
from headrace.lake.storage import AccessDenied, BadRequest, Storage
from headrace.urls import scheme

log = logging.getLogger("headrace")

DELTA, SPARK_STREAM, HUDI, ICEBERG = "Delta", "Spark streaming", "Apache Hudi", "Apache Iceberg"
LOG_FOLDERS = {DELTA: "_delta_log", SPARK_STREAM: "_spark_metadata", HUDI: ".hoodie", ICEBERG: "metadata"}
_ICEBERG_DATA = "data"
CATALOG = "iceberg://"  # begins the path of a table that is looked up in an Iceberg catalog
ICEBERG_METADATA = re.compile(r"v?(?P<number>\d+)(-[\w-]+)?(\.gz)?\.metadata\.json(\.gz)?")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_SPARK_BATCH = re.compile(r"(\d+)(\.compact)?")


class Table(NamedTuple):
    """A folder that has a log."""

    format: str
    url: str

    @property
    def log_url(self) -> str:
        return f"{self.url}/{LOG_FOLDERS[self.format]}"


def tables_within(root: str, names: Iterable[str]) -> list[Table]:
    """Return the tables whose logs are among these files of `root`, the outermost first."""
    tables = set()
    for name in names:
        for kind, folder in LOG_FOLDERS.items():
            above, found, within = f"/{name}".partition(f"/{folder}/")
            if found and (kind != ICEBERG or ("/" not in within and within.endswith(".metadata.json"))):
                tables.add(Table(kind, root + above))
    return sorted(tables, key=lambda table: table.url)


def table_around(storage: Storage, folder: str, below: str = "") -> Table | None:
    """Return the nearest table at or above `folder`. `below` names the child of it in which the data lies.

    Access is often granted to one folder only. Raises if a log that it may not see could well cover the data.
    """
    if scheme(folder) in ("http", "https"):  # these have no folders
        return None
    could_be_part = True  # whether the way up has led only through the kinds of folder that a table has
    denied: list[tuple[str, str]] = []  # each folder, and its child if that could be a part of a table
    for url, child in _folders_upward(folder, below):
        could_be_part &= not child or is_partition(child) or child == _ICEBERG_DATA
        if denied and not could_be_part:
            break
        candidates = [Table(kind, url) for kind in LOG_FOLDERS if kind != ICEBERG or child == _ICEBERG_DATA]
        with ThreadPoolExecutor(len(candidates)) as pool:
            each = map if scheme(url) == "file" else pool.map
            exists = list(each(partial(_has_log, storage), candidates))
        if any(exists):
            return candidates[exists.index(True)]
        if None in exists:
            denied.append((url, child if could_be_part else ""))
    if denied:
        url, child = next((pair for pair in denied if pair[1]), denied[0])
        if child and not storage.assumes_no_log:
            _refuse_files_of_a_log(storage, f"{folder}/{below}".rstrip("/"), url, child)
        log.info(f"Access to {url} is denied, so the data below it is read as plain parquet.")
    return None


def _refuse_files_of_a_log(storage: Storage, folder: str, denied: str, child: str) -> None:
    """Raise if a folder's files are named as a table with a log names its own. Plain Spark's names look the same."""
    for path in storage.walk(folder):
        name = path.rpartition("/")[2]
        if _UUID.search(name) and not (child == _ICEBERG_DATA and name.lstrip(".").startswith("part-")):
            raise HeadraceError(
                f"Access to {denied} is denied, and {folder} may be part of a Delta, Hudi or Iceberg table there: it "
                f"holds {name}. Without that table's log, deleted and replaced rows would be read. Get access to the "
                "log or, if this is plain parquet, set storage.assume_no_log=true."
            )


def refuse_links(storage: Storage, root: str, names: Sequence[str], honoured: Iterable[Table]) -> None:
    """Raise if `root`, one of these files or a folder between is a link into a table that is not `honoured`."""
    if scheme(root) != "file":
        return
    known, real_root = {os.path.realpath(table.url) for table in honoured}, os.path.realpath(root)
    links = {}  # a path that leads through a link, by the real folder that it ends in
    for within in sorted({"", *(f"/{name}".rpartition("/")[0] for name in names)}):
        if (real := os.path.realpath(root + within)) != (real_root + within if within else root):
            links[real] = root + within
    for file in filter(os.path.islink, (f"{root}/{name}" for name in names)):
        links.setdefault(os.path.realpath(file).rpartition("/")[0], file)
    for real, link in links.items():
        if (table := table_around(storage, real)) and table.url not in known:
            raise HeadraceError(
                f"{link} leads, through a link, into the {table.format} table {table.url}. Give the real path, "
                f"{real}, so that the table's log is honoured."
            )


def _folders_upward(folder: str, child: str) -> Iterator[tuple[str, str]]:
    """Yield each folder with the name of the child that leads down. No table reaches into a hidden folder."""
    while folder and not folder.endswith(":/") and not is_hidden_folder(child):
        yield folder, child
        folder, _, child = folder.rpartition("/")


def _has_log(storage: Storage, table: Table) -> bool | None:
    """Return None if it may not look."""
    try:
        if not storage.exists(table.log_url, may_be_denied=True):
            return False
    except AccessDenied:
        return None
    except BadRequest:  # no file can have this name, such as above a repository of the Hugging Face Hub
        return False
    return table.format != ICEBERG or any(map(ICEBERG_METADATA.fullmatch, storage.walk(table.log_url)))


def uncommitted(storage: Storage, table: Table, urls: Iterable[str]) -> list[str]:
    """Return those of a Spark stream's files that no batch has committed, such as the output of a failed attempt."""
    batches = {name: match for name in storage.walk(table.log_url) if (match := _SPARK_BATCH.fullmatch(name))}
    first = max((int(match[1]) for match in batches.values() if match[2]), default=0)  # a compaction holds all before
    names = [name for name, match in batches.items() if int(match[1]) >= first]
    numbers = {int(batches[name][1]) for name in names}
    if numbers and (gaps := set(range(first, max(numbers))) - numbers):
        raise HeadraceError(
            f"The log {table.log_url} lacks batch {min(gaps)}, so its files cannot be told. Restore it."
        )
    by_name = defaultdict(list)  # the log has the writer's own URLs, so files are matched by how those end
    with ThreadPoolExecutor(storage.threads) as pool:
        for paths in pool.map(lambda name: _added_paths(storage, f"{table.log_url}/{name}"), names):
            for path in paths:
                by_name[path.rpartition("/")[2]].append(path)
    return [
        url
        for url in urls
        if not any(path.endswith(url.removeprefix(table.url)) for path in by_name[url.rpartition("/")[2]])
    ]


def _added_paths(storage: Storage, url: str) -> list[str]:
    try:
        version, *lines = storage.read(url).splitlines()
        if version != b"v1":
            raise ValueError("its version is not v1")
        entries = [json.loads(line) for line in lines if line.strip()]
        return [f"/{unquote(entry['path'])}" for entry in entries if entry.get("action", "add") == "add"]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise HeadraceError(f"Cannot read {url}, the log of a Spark stream: {error}.") from None
