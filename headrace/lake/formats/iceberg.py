"""Finds the current metadata file of an Apache Iceberg table: from its catalog, or else in its folder."""

import gzip
import json
import re
from collections import defaultdict
from types import ModuleType

from headrace.config.extras import require
from headrace.errors import HeadraceError, first_line
from headrace.lake.formats.base import TableFormat, TableVersion
from headrace.lake.globbing import Found
from headrace.lake.storage import Storage

_CATALOG = "iceberg://"  # begins the path of a table that is looked up in a catalog
_NUMBERED = re.compile(r"v?(?P<number>\d+)(-[\w-]+)?(\.gz)?\.metadata\.json(\.gz)?")
_HINT = "version-hint.text"


class Iceberg(TableFormat):
    name, log_folder, data_folder = "Apache Iceberg", "metadata", "data"
    log_file, delete_suffixes = re.compile(r"[^/]*\.metadata\.json(\.gz)?"), (".puffin", "-deletes.parquet")

    def read_version(self, storage: Storage, table: str, version: int | None, found: Found) -> TableVersion:
        return _snapshots(found.quoted_path).read_version(storage, _current_metadata(storage, table), version)

    def look_up(self, storage: Storage, path: str, version: int | None) -> TableVersion | None:
        if not path.startswith(_CATALOG) and not _NUMBERED.fullmatch(path.rpartition("/")[2]):
            return None
        snapshots = _snapshots(path)
        metadata_url = snapshots.ask_catalog(path) if path.startswith(_CATALOG) else path
        return snapshots.read_version(storage, metadata_url, version)


def _snapshots(needed_by: str) -> ModuleType:
    require("pyiceberg", needed_by)
    from headrace.lake.formats import iceberg_snapshot

    return iceberg_snapshot


class _Metadata:
    """What a metadata file says of its place in a table's history."""

    def __init__(self, name: str, content: bytes) -> None:
        fields = json.loads(gzip.decompress(content) if ".gz" in name else content)
        self.name, self.last_ms = name, fields["last-updated-ms"]
        self.table_uuid, self.has_snapshots = fields.get("table-uuid"), bool(fields.get("snapshots"))
        earlier = fields.get("metadata-log") or []  # a table remembers only so many
        self.earlier_files = [entry["metadata-file"].rpartition("/")[2] for entry in earlier]
        self.first_ms = min([self.last_ms, *(entry["timestamp-ms"] for entry in earlier)])


def _current_metadata(storage: Storage, table: str) -> str:
    """Return the URL of the file that the table's hint names, or else of the last file of the folder's latest table."""
    folder = f"{table}/metadata"
    names = storage.walk(folder)
    numbers = {name: int(match["number"]) for name in names if (match := _NUMBERED.fullmatch(name))}
    if _HINT in names and (hint := storage.read(f"{folder}/{_HINT}").decode(errors="replace").strip()):
        candidates = [name for name in names if hint.isdecimal() and numbers.get(name) == int(hint)]
        candidates = candidates or [name for name in (hint, f"{hint}.metadata.json") if name in names]
        if not candidates:
            raise _ambiguous(table, f"no metadata file {hint}, which its {_HINT} names")
    elif numbers:
        files = _latest_table(table, _last_files(storage, table, numbers))
        candidates = [file.name for file in files if numbers[file.name] == numbers[files[0].name]]
    else:
        raise _ambiguous(table, "no numbered metadata file")
    if len(candidates) > 1:
        raise _ambiguous(table, f"both {candidates[0]} and {candidates[1]}")
    return f"{folder}/{candidates[0]}"


def _ambiguous(table: str, found: str) -> HeadraceError:
    return HeadraceError(
        f"The Apache Iceberg table {table} has {found}, so only its catalog knows the current one. "
        f"Give the metadata file's path, or {_CATALOG}CATALOG/NAMESPACE.TABLE."
    )


def _last_files(storage: Storage, table: str, numbers: dict[str, int]) -> list[_Metadata]:
    """Read the metadata files that no later one lists as its forerunner, the highest number first."""
    files, superseded = list[_Metadata](), set[str]()
    for name in sorted(numbers, key=lambda name: (-numbers[name], name)):
        if name in superseded:
            continue
        try:
            files.append(_Metadata(name, storage.read(f"{table}/metadata/{name}")))
        except (OSError, EOFError, ValueError, LookupError, TypeError) as error:
            if files:  # an old file that has just been cleaned up, or that a failed writer left
                continue
            raise HeadraceError(
                f"Cannot read {name} of the Apache Iceberg table {table}: {first_line(error)}"
            ) from None
        superseded.update(files[-1].earlier_files)
    return files


def _latest_table(table: str, files: list[_Metadata]) -> list[_Metadata]:
    """Return the files of the table that was written last. A dropped table leaves its own behind, under another UUID.

    Raises if another may be the live one: it was written to meanwhile, or the latest has never had rows, which is
    also what a failed attempt to create an existing table leaves.
    """
    by_uuid = defaultdict(list)
    for file in files:
        by_uuid[file.table_uuid].append(file)
    latest = by_uuid.pop(max(files, key=lambda file: file.last_ms).table_uuid)
    began_ms = min(file.first_ms for file in latest)
    for other, *_ in by_uuid.values():
        if other.has_snapshots and (other.last_ms > began_ms or not latest[0].has_snapshots):
            raise _ambiguous(table, f"the metadata of two tables, in {latest[0].name} and {other.name}")
    return latest
