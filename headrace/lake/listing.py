"""Finds the data files of a table, and says what it passed over."""

import mimetypes
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, takewhile
from typing import NamedTuple

import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.lake.file_stats import BROKEN_LINK
from headrace.lake.formats import FORMATS
from headrace.lake.formats.base import TableFormat, TableVersion
from headrace.lake.globbing import Found, find
from headrace.lake.logs import tables_with
from headrace.lake.partitions import is_hidden_folder, partition_columns
from headrace.lake.storage import Stat, Storage
from headrace.lake.threads import in_parallel
from headrace.urls import url_under

UNFINISHED = "_partial"  # the folder in which `pack` writes its files on an object store
# Some of the reasons for which a file is ignored.
_EMPTY, NOT_PARQUET, NOT_IN_VERSION = "empty", "not parquet", "not in this version of the table"
_MARKER = "hidden or a writer's marker"

# A file with such a name is meant to hold rows, so it is an error if it is empty or of another format.
DATA_NAME = re.compile(
    r"(\.(parquet|parq|pq|orc|avro)(\.(gz|gzip|snappy|zst|zstd|part|incomplete|crdownload))?|(^|/)part-\d[\w-]*)$"
)
# Media files beside a table are too many to open, so they are told by name: by Python's table, not the machine's.
_MIME_TYPES = mimetypes.MimeTypes()
_NO_LOG = TableVersion(table="", number=None, files=[], schema=None)


class DataFile(NamedTuple):
    """One version of one file of a table. `size` and `version` are those of its `Stat`."""

    path: str  # see `url_under`
    size: int
    version: str


@dataclass(frozen=True)
class Listing:
    """The files that may hold a table's data, sorted by relative path so that every storage gives the same order."""

    root: str
    files: list[DataFile]
    partitions: dict[str, pa.Array]  # a value for each file
    ignored: dict[str, str]  # the reason, by path
    log: TableVersion = _NO_LOG  # of several paths, what their logs say together
    # If several paths were listed: for each file, which of them it came from, and its path under that one's own root.
    origins: dict[str, tuple[int, str]] = field(default_factory=dict)
    declared_schemas: dict[int, pa.Schema | None] = field(default_factory=dict)  # and the schema in each one's log

    def origin(self, path: str) -> tuple[int, str]:
        """Return the number of the listed path that a file came from, and what it is called if that is listed alone."""
        return self.origins.get(path, (0, path))


def list_table(storage: Storage, path: str | Sequence[str], setting: str, version: int | None = None) -> Listing:
    """List a table's data files without opening them. Several paths make one table.

    It follows the log of any table format, wherever in the table the path points. `setting` is the name under which
    errors quote `path`. `version` is by default the newest.
    """
    if isinstance(path, str):
        listing = _list_path(storage, path, setting, version)
    else:
        listing = _joined({each: _list_path(storage, each, setting, None) for each in path}, setting)
    if version is not None and listing.log.number is None:
        raise HeadraceError(
            f"{setting}={path} has no version {version}: only one Delta or Iceberg table has versions. Leave it out."
        )
    return listing


class Listings:
    """Lists each table once, for all the sources and splits that choose their rows from it."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._listed: dict[tuple[str | tuple[str, ...], int | None], Listing] = {}

    def of(self, path: str | Sequence[str], setting: str, version: int | None = None) -> Listing:
        """As `list_table`. The caller may add to its `ignored`."""
        if (key := (path if isinstance(path, str) else tuple(path), version)) not in self._listed:
            self._listed.setdefault(key, list_table(self._storage, path, setting, version))
        return replace(self._listed[key], ignored=dict(self._listed[key].ignored))


def _list_path(storage: Storage, path: str, setting: str, version: int | None) -> Listing:
    for kind in FORMATS:
        if logged := kind.look_up(storage, path, version):
            stats = storage.walk(logged.table)
            return _of_version(storage, kind, logged, Found(f"{setting}={path}", logged.table, stats, stats))
    found = find(storage, path, setting)
    root, stats, everything = found.root, found.matches, found.everything
    ignored = _not_data(stats) if everything else {}  # a file that is asked for by name is meant
    if broken := [name for name, reason in ignored.items() if reason == BROKEN_LINK.version]:
        raise HeadraceError(f"{root}/{broken[0]} is a link to nothing. Fetch what it stands for, or remove it.")
    if any(name.startswith(f"{UNFINISHED}/") for name in everything) and "_SUCCESS" not in everything:
        raise HeadraceError(f"{setting}={path} is still being packed, or its packing was cut short. Pack it anew.")
    names = sorted(stats.keys() - ignored.keys())
    of_version = None
    for kind, table in tables_with(storage, root, names, everything):
        if kind.has_versions and len(table) > len(root):
            raise HeadraceError(
                f"{root} holds the {kind.name} table {table.removeprefix(root + '/')}. Point at one {kind.name} table "
                "at a time, or list several, so that its log is honoured."
            )
        if logged := kind.read_version(storage, table, version, found):
            of_version = _of_version(storage, kind, logged, found)
        own = [url for name in names if (url := f"{root}/{name}").startswith(f"{table}/")]
        for url in kind.uncommitted(storage, table, own):
            ignored[url.removeprefix(f"{root}/")] = f"not committed by the {kind.name}"
    names = [name for name in names if name not in ignored]
    files = [DataFile(name, *stats[name]) for name in names]
    return of_version or Listing(root, files, partition_columns(root, names), ignored)


def _of_version(storage: Storage, kind: TableFormat, version: TableVersion, found: Found) -> Listing:
    """List those files of a version that the user's path means. For the whole table, some may lie outside it."""
    root, is_whole = found.root, found.root == version.table and found.matches is found.everything
    inside = {url.removeprefix(f"{root}/"): n for n, url in enumerate(version.files) if url.startswith(f"{root}/")}
    outside = {url: n for n, url in enumerate(version.files) if is_whole and not url.startswith(f"{root}/")}
    places = {name: n for name, n in inside.items() if found.is_meant(name)} | outside
    looked_up = in_parallel(storage.threads, partial(_stat_if_there, storage), outside)
    stats = found.matches | dict(zip(outside, looked_up, strict=True))
    if missing := sorted(name for name in places if not stats.get(name)):
        raise HeadraceError(f"The {kind.name} table {version.table} lists {missing[0]}, which is missing.")
    names, log_folder = sorted(places), f"{version.table}/{kind.log_folder}/".removeprefix(f"{root}/")
    taken = pa.array([places[name] for name in names], pa.int64())
    return Listing(
        root,
        [DataFile(name, *stat) for name in names if (stat := stats[name])],
        {key: values.take(taken) for key, values in version.partitions.items()},
        ignored={
            name: _MARKER
            if name.startswith(log_folder) or name.endswith(kind.delete_suffixes)
            else _why_not_data(name, stat) or NOT_IN_VERSION
            for name, stat in found.matches.items()
            if name not in places
        },
        log=version,
    )


def _stat_if_there(storage: Storage, url: str) -> Stat | None:
    try:
        return storage.stat(url)
    except FileNotFoundError:
        return None


def _joined(listings: dict[str, Listing], setting: str) -> Listing:
    """Join the listings of several paths. A file that two of them have is read once."""
    (first_path, first), *_ = listings.items()
    for path, listing in listings.items():
        if not listing.files:
            raise HeadraceError(f"{setting} lists {path}, which holds no parquet file. Correct it, or leave it out.")
        if listing.log.column_mapping != first.log.column_mapping:
            raise HeadraceError(
                f"{setting} lists {first_path} and {path}, which find their columns in different ways (by field ids or "
                "column mapping). Make each one of data.sources."
            )
    levels = zip(*(listing.root.split("/") for listing in listings.values()), strict=False)
    shared = "/".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))
    root = shared if shared and not shared.endswith(":/") else first.root

    def moved(listing: Listing, path: str) -> str:
        return url_under(listing.root, path).removeprefix(f"{root}/")

    parts = list(listings.values())
    files, origins = [], dict[str, tuple[int, str]]()
    for number, part in enumerate(parts):
        for file in part.files:
            files.append(file._replace(path=moved(part, file.path)))
            origins.setdefault(files[-1].path, (number, file.path))
    places = {file.path: place for place, file in enumerate(files)}
    taken = [places[path] for path in sorted(places)]
    partitions = {}
    for key in dict.fromkeys(key for part in parts for key in part.partitions):
        kinds = {part.partitions[key].type for part in parts if key in part.partitions}
        kind = kinds.pop() if len(kinds) == 1 else pa.large_string()
        values = [part.partitions.get(key, pa.nulls(len(part.files))).cast(kind) for part in parts]
        partitions[key] = pa.concat_arrays(values).take(taken)
    ignored = {moved(part, path): reason for part in parts for path, reason in part.ignored.items()}
    return Listing(
        root,
        [files[place] for place in taken],
        partitions,
        ignored={path: reason for path, reason in ignored.items() if path not in places},
        log=_NO_LOG._replace(
            column_mapping=first.log.column_mapping,
            deleted_rows={url: rows for part in parts for url, rows in part.log.deleted_rows.items()},
            defaults={url: values for part in parts for url, values in part.log.defaults.items()},
        ),
        declared_schemas={number: part.log.schema for number, part in enumerate(parts)},
        origins=origins,
    )


def _not_data(stats: dict[str, Stat]) -> dict[str, str]:
    """Return the reason to ignore each file that cannot be data. On object stores, an empty one may mark a folder."""
    parents = {name.rpartition("/")[0] for name in stats}
    folders = {folder for parent in parents for folder in accumulate(parent.split("/"), "{}/{}".format)}
    reasons = {
        name: _EMPTY if name in folders and not stat.size else _why_not_data(name, stat) for name, stat in stats.items()
    }
    return {name: reason for name, reason in reasons.items() if reason}


def _why_not_data(path: str, stat: Stat) -> str | None:
    """Return the reason to ignore a file, or None if it may be parquet."""
    *folders, name = path.split("/")
    if name.startswith(("_", ".")) or any(map(is_hidden_folder, folders)):
        return _MARKER
    if not stat.size and stat != BROKEN_LINK and not DATA_NAME.search(name):
        return _EMPTY
    if (_MIME_TYPES.guess_type(name)[0] or "").startswith(("image/", "video/", "audio/")):
        return NOT_PARQUET
    return stat.version if stat == BROKEN_LINK else None
