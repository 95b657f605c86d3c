"""Finds the logs that say which of a folder's files are data: inside the folder that was listed, or above it."""

import logging
import os
import re
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from headrace.errors import HeadraceError
from headrace.lake.formats import FORMATS
from headrace.lake.formats.base import TableFormat
from headrace.lake.partitions import is_hidden_folder, is_partition
from headrace.lake.storage import AccessDenied, BadRequest, Storage
from headrace.urls import scheme

log = logging.getLogger("headrace")

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Table(NamedTuple):
    """A folder that has a log."""

    format: TableFormat
    url: str


def tables_with(storage: Storage, root: str, data: list[str], everything: Collection[str]) -> list[Table]:
    """Return the tables that `root` lies in, or that hold any of its `data` files, the outermost first.

    `everything` names all files under `root`, or none if `data` is one file that was asked for by name.
    """
    within = set()
    for name in everything:
        for kind in FORMATS:
            above, found, rest = f"/{name}".partition(f"/{kind.log_folder}/")
            if found and (not kind.log_file or kind.log_file.fullmatch(rest)):
                within.add(Table(kind, root + above))
    tables = [
        table
        for table in sorted(within, key=lambda table: table.url)
        if table.url == root or any(f"{root}/{name}".startswith(f"{table.url}/") for name in data)
    ]
    if not tables or tables[0].url != root:
        folder, _, below = root.rpartition("/") if everything or not data else (root, "", "")
        if around := _table_around(storage, folder, below):
            tables.insert(0, around)
    _refuse_links(storage, root, data, tables)
    return tables


def _table_around(storage: Storage, folder: str, below: str = "") -> Table | None:
    """Return the nearest table at or above `folder`. `below` names the child of it in which the data lies.

    Access is often granted to one folder only. Raises if a log that it may not see could well cover the data.
    """
    if scheme(folder) in ("http", "https"):  # these have no folders
        return None
    could_be_part = True  # whether the way up has led only through the kinds of folder that a table has
    denied: list[tuple[str, str]] = []  # each folder, and its child if that could be a part of a table
    url, child = folder, below
    while url and not url.endswith(":/") and not is_hidden_folder(child):  # no table reaches into a hidden folder
        could_be_part &= not child or is_partition(child) or any(child == kind.data_folder for kind in FORMATS)
        if denied and not could_be_part:
            break
        candidates = [Table(kind, url) for kind in FORMATS if kind.data_folder in (None, child)]
        with ThreadPoolExecutor(len(candidates)) as pool:  # all at once, unlike `in_parallel`
            each = map if scheme(url) == "file" else pool.map
            exists = list(each(partial(_has_log, storage), candidates))
        if any(exists):
            return candidates[exists.index(True)]
        if None in exists:
            denied.append((url, child if could_be_part else ""))
        url, _, child = url.rpartition("/")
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
        if _UUID.search(name) and (is_partition(child) or not name.lstrip(".").startswith("part-")):
            raise HeadraceError(
                f"Access to {denied} is denied, and {folder} may be part of a Delta, Hudi or Iceberg table there: it "
                f"holds {name}. Without that table's log, deleted and replaced rows would be read. Get access to the "
                "log or, if this is plain parquet, set storage.assume_no_log=true."
            )


def _refuse_links(storage: Storage, root: str, names: Sequence[str], honoured: Iterable[Table]) -> None:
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
        if (table := _table_around(storage, real)) and table.url not in known:
            raise HeadraceError(
                f"{link} leads, through a link, into the {table.format.name} table {table.url}. Give the real path, "
                f"{real}, so that the table's log is honoured."
            )


def _has_log(storage: Storage, table: Table) -> bool | None:
    """Return None if it may not look."""
    log_url = f"{table.url}/{table.format.log_folder}"
    try:
        if not storage.exists(log_url, may_be_denied=True):
            return False
    except AccessDenied:
        return None
    except BadRequest:  # no file can have this name, such as above a repository of the Hugging Face Hub
        return False
    return not table.format.log_file or any(map(table.format.log_file.fullmatch, storage.walk(log_url)))
