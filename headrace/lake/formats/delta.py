"""Reads one version of a Delta table. It finds the files of the log, and `deltalake` replays them."""

import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from headrace.errors import HeadraceError, first_line
from headrace.lake.column_mapping import mapping_of
from headrace.lake.formats.base import TableFormat, TableVersion, UnsupportedFeature
from headrace.lake.globbing import Found
from headrace.lake.partitions import is_partition
from headrace.lake.schema import plain_type
from headrace.lake.storage import Storage
from headrace.lake.threads import in_parallel

LOG = "_delta_log"
_COMMIT = re.compile(rf"{LOG}/(?P<version>\d{{20}})\.json")
_CHECKPOINT = re.compile(
    rf"{LOG}/(?P<version>\d{{20}})\.checkpoint(\.\d{{10}}\.(?P<parts>\d{{10}})|\.[\w-]+)?\.(parquet|json)"
)
_RANDOM_PREFIX = re.compile(r"[A-Za-z0-9]{2}")  # the folders in which a table with column mapping puts its files
_VECTOR_FILE = re.compile(r"([^/]+/)?deletion_vector_[0-9a-f-]{36}\.bin")
_HONOURED_FEATURES = {
    "columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "typeWidening-preview", "v2Checkpoint",
    "vacuumProtocolCheck",
}  # fmt: skip


class Delta(TableFormat):
    name, log_folder, delete_suffixes = "Delta", LOG, (".bin",)

    def read_version(self, storage: Storage, table: str, version: int | None, found: Found) -> TableVersion | None:
        """A folder inside the table is a part of it if the table keeps its files there, or has kept them."""
        logged = _replay(storage, table, version, list(found.everything) if table == found.root else [])
        below, folder = found.root.removeprefix(table).split("/")[1:], f"{found.root}/"
        is_part = (
            all(map(is_partition, below))
            or any(url.startswith(folder) for url in logged.files)
            or (logged.column_mapping and _RANDOM_PREFIX.fullmatch("/".join(below)))
            or any(url.startswith(folder) for url in _removed_files(storage, table))
        )
        return logged if is_part else None


def _replay(storage: Storage, table: str, version: int | None, listed: list[str]) -> TableVersion:
    """Read a version, by default the newest. `listed` names all files under the table, if the caller knows them.

    It replays a local copy of the log, so that `deltalake` needs no client or credentials of its own.
    """
    from deltalake import DeltaTable

    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder).resolve()
        (copy / LOG).mkdir()
        log_files = _files_of_version(table, listed or _list_log(storage, table), version)
        try:
            _download(storage, table, log_files, copy)
            _download(storage, table, _sidecars(storage, str(copy), log_files), copy)
            delta = DeltaTable(copy, version)
            # deltalake 1.7 fails to flatten these if only some of the files have a deletion vector.
            actions = pa.table(delta.get_add_actions(flatten=False))
            paths = [unquote(path) for path in actions["path"].to_pylist()]
            vectors = _struct_fields(actions, "deletion_vector")
            # "u" for a file of the table, "i" for the log itself, "p" for any URL
            places = set(vectors["storageType"].drop_null().to_pylist() if vectors else ())
            _refuse_unsupported(table, delta, paths, places)
            if "u" in places:
                _download(storage, table, filter(_VECTOR_FILE.fullmatch, listed or storage.walk(table)), copy)
            deleted_rows = _deleted_rows(delta, copy) if places else {}
        except HeadraceError:
            raise
        except Exception as error:
            reason = first_line(error).replace(str(copy), table)
            raise HeadraceError(f"Cannot read the log of the Delta table {table}: {reason}") from None
        mode = delta.metadata().configuration.get("delta.columnMapping.mode", "none")
        schema = pa.schema(delta.schema().to_arrow())
        return TableVersion(
            table=table,
            number=delta.version(),
            files=[f"{table}/{path}" for path in paths],
            partitions=_struct_fields(actions, "partition"),
            deleted_rows={f"{table}/{path}": rows for path, rows in deleted_rows.items()},
            column_mapping=None if mode == "none" else mapping_of(pa.struct(schema), partial(_stored_as, mode)),
            schema=schema,
            is_only_compacted_since=partial(_is_only_compacted, storage, table, delta.version()),
            appended_since=partial(_appended, storage, table, delta.version()),
        )


def _struct_fields(actions: pa.Table, name: str) -> dict[str, pa.Array]:
    """Return the fields of a struct column, which is absent if no file needs it."""
    if name not in actions.column_names:
        return {}
    fields = zip(actions[name].type, actions[name].flatten(), strict=True)
    return {field.name: values.cast(plain_type(field.type)).combine_chunks() for field, values in fields}


def _download(storage: Storage, table: str, names: Iterable[str], copy: Path) -> None:
    def download(name: str) -> None:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        (copy / name).write_bytes(storage.read(f"{table}/{name}"))

    with ThreadPoolExecutor(storage.threads) as pool:  # which waits after a failure too, before the copy is removed
        list(pool.map(download, names))


def _refuse_unsupported(table: str, delta: Any, paths: list[str], vector_places: set[str]) -> None:
    if outside := next((path for path in paths if ":/" in path or path.startswith("/")), None):
        raise UnsupportedFeature(f"The Delta table {table} is a shallow clone ({outside}); read its source.")
    features = sorted(set(delta.protocol().reader_features or ()) - _HONOURED_FEATURES)
    if "p" in vector_places:
        features.append("deletion vectors outside its folder")
    if features:
        raise UnsupportedFeature(
            f"The Delta table {table} uses {' and '.join(features)}, which Headrace cannot honour. "
            "Write a copy without that feature."
        )


def _deleted_rows(delta: Any, copy: Path) -> dict[str, np.ndarray]:
    """Return the rows that the deletion vectors name, by the file's path in the table."""
    deleted_rows = {}
    for batch in pa.RecordBatchReader.from_stream(delta.deletion_vectors()):
        for url, is_kept in zip(batch["filepath"].to_pylist(), batch["selection_vector"], strict=True):
            path = unquote(url).removeprefix(f"file://{copy}/")
            deleted_rows[path] = pc.indices_nonzero(pc.invert(is_kept.values)).to_numpy().astype(np.int64)
    return deleted_rows


def _stored_as(mode: str, field: pa.Field) -> tuple[int | None, list[str]]:
    """`mode` says whether files are matched by `id` or `name`."""
    field_id = int(field.metadata[b"delta.columnMapping.id"]) if mode == "id" else None
    return field_id, [field.metadata[b"delta.columnMapping.physicalName"].decode()]


def _list_log(storage: Storage, table: str) -> list[str]:
    """Return the log's files. Here and below, they are named by their paths in the table."""
    return [f"{LOG}/{name}" for name in storage.walk(f"{table}/{LOG}")]


def _files_of_version(table: str, names: list[str], version: int | None) -> list[str]:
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


def _sidecars(storage: Storage, table: str, names: list[str]) -> list[str]:
    """Return the files in which a V2 checkpoint keeps its list of data files."""
    actions = _actions(storage, table, filter(_CHECKPOINT.fullmatch, names), "sidecar")
    return [f"{LOG}/_sidecars/{unquote(action['path']).rpartition('/')[2]}" for action in actions]


def _removed_files(storage: Storage, table: str) -> set[str]:
    """Return the URLs of the data files whose removal the log still remembers."""
    names = _list_log(storage, table)
    newest = _files_of_version(table, names, None)
    log_files = {*newest, *_sidecars(storage, table, newest), *filter(_COMMIT.fullmatch, names)}
    return {f"{table}/{unquote(removal['path'])}" for removal in _actions(storage, table, log_files, "remove")}


def _is_only_compacted(storage: Storage, table: str, newest: int, since: int) -> bool:
    """Return whether the commits after a version show that files were removed only to be written anew."""
    try:
        removals = _actions(storage, table, (f"{LOG}/{n:020}.json" for n in range(since + 1, newest + 1)), "remove")
    except FileNotFoundError:  # old commits are cleaned up
        return False
    return bool(removals) and not any(removal.get("dataChange", True) for removal in removals)


def _appended(storage: Storage, table: str, newest: int, since: int) -> set[str]:
    """Return the URLs of the files that were added after a version, by commits that removed none."""

    def added(number: int) -> list[dict[str, Any]]:
        names = [f"{LOG}/{number:020}.json"]
        try:
            return [] if _actions(storage, table, names, "remove") else _actions(storage, table, names, "add")
        except FileNotFoundError:  # old commits are cleaned up
            return []

    commits = in_parallel(storage.threads, added, range(since + 1, newest + 1))
    return {f"{table}/{unquote(action['path'])}" for actions in commits for action in actions}


def _actions(storage: Storage, table: str, names: Iterable[str], kind: str) -> list[dict[str, Any]]:
    """Return the actions of one kind in these files of the log."""

    def read(name: str) -> list[dict[str, Any] | None]:
        content = storage.read(f"{table}/{name}")
        try:
            if name.endswith(".json"):
                return [json.loads(line).get(kind) for line in content.splitlines() if line.strip()]
            rows = pq.ParquetFile(pa.BufferReader(content)).read([kind])
            return rows[kind].drop_null().to_pylist() if rows.num_columns else []
        except (ValueError, OSError) as error:
            raise HeadraceError(f"Cannot read {name} of a Delta table: {error}") from None

    return [action for actions in in_parallel(storage.threads, read, names) for action in actions if action]
