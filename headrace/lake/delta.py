"""Reads one version of a Delta table from its log."""

import json
import re
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import HeadraceError, first_line
from headrace.lake.column_mapping import Column
from headrace.lake.schema import plain_type
from headrace.lake.storage import Storage
from headrace.lake.table_version import TableVersion, UnsupportedFeature

LOG = "_delta_log"
_LOG_FILE = re.compile(r"(\d{20})\.(json|checkpoint\.[\w.-]*parquet)")
_VECTOR_FILE = re.compile(r"([^/]+/)?deletion_vector_[0-9a-f-]{36}\.bin")
_HONOURED_FEATURES = {"deletionVectors", "columnMapping", "timestampNtz", "vacuumProtocolCheck"}
_VECTOR_PLACE = "deletion_vector.storageType"  # "u" for a file of the table, "i" for the log itself, "p" for any URL


def read_version(storage: Storage, table: str, version: int | None, listed: Iterable[str] | None) -> TableVersion:
    """Read a version, by default the newest. `listed` names all files under the table, if the caller knows them.

    It replays a local copy of the log, so that `deltalake` needs no client or credentials of its own.
    """
    from deltalake import DeltaTable

    names = [f"{LOG}/{name}" for name in storage.walk(f"{table}/{LOG}")] if listed is None else list(listed)
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder).resolve()
        _download(storage, table, _log_files(table, names, version), copy)
        try:
            delta = DeltaTable(copy, version)
            actions = pa.table(delta.get_add_actions(flatten=True))
            paths = [unquote(path) for path in actions["path"].to_pylist()]
            places = set(
                actions[_VECTOR_PLACE].drop_null().to_pylist() if _VECTOR_PLACE in actions.column_names else ()
            )
            _refuse_unsupported(table, delta, paths, places)
            if "u" in places:
                names = list(storage.walk(table)) if listed is None else names
                _download(storage, table, filter(_VECTOR_FILE.fullmatch, names), copy)
            deleted_rows = _deleted_rows(delta, copy) if places else {}
        except HeadraceError:
            raise
        except Exception as error:
            reason = first_line(error).replace(str(copy), table)
            raise HeadraceError(f"Cannot read the log of the Delta table {table}: {reason}") from None
        mode = delta.metadata().configuration.get("delta.columnMapping.mode", "none")
        return TableVersion(
            number=delta.version(),
            files=[f"{table}/{path}" for path in paths],
            partitions={
                name.removeprefix("partition."): actions[name].cast(plain_type(actions[name].type)).combine_chunks()
                for name in actions.column_names
                if name.startswith("partition.")
            },
            deleted_rows={f"{table}/{path}": rows for path, rows in deleted_rows.items()},
            column_mapping=None if mode == "none" else _columns(json.loads(delta.schema().to_json()), mode),
        )


def _log_files(table: str, names: list[str], version: int | None) -> list[str]:
    """Return the files of the log that give a version. Raises if the log does not have it."""
    in_log = [name.removeprefix(f"{LOG}/") for name in names if name.startswith(f"{LOG}/")]
    versions = {name: int(match[1]) for name in in_log if (match := _LOG_FILE.fullmatch(name))}
    checkpoints = sorted({number for name, number in versions.items() if "checkpoint" in name})
    if version is not None and versions:
        oldest, newest = min(checkpoints, default=0) if min(versions.values()) else 0, max(versions.values())
        if not oldest <= version <= newest:
            raise HeadraceError(f"The Delta table {table} has no version {version}. Its log has {oldest} to {newest}.")
        versions = {name: number for name, number in versions.items() if number <= version}
        checkpoints = [number for number in checkpoints if number <= version]
    # Start from the checkpoint before the newest, since the newest may still be missing some of its parts.
    first_version = checkpoints[-2:][0] if checkpoints else 0
    return [f"{LOG}/{name}" for name, number in versions.items() if number >= first_version]


def _download(storage: Storage, table: str, names: Iterable[str], copy: Path) -> None:
    def download(name: str) -> None:
        (copy / name).parent.mkdir(exist_ok=True)
        (copy / name).write_bytes(storage.read(f"{table}/{name}"))

    with ThreadPoolExecutor(storage.threads) as pool:
        list(pool.map(download, names))


def _refuse_unsupported(table: str, delta: Any, paths: list[str], vector_places: set[str]) -> None:
    if outside := next((path for path in paths if ":/" in path or path.startswith("/")), None):
        raise UnsupportedFeature(f"The Delta table {table} is a shallow clone ({outside}); read its source.")
    features = sorted(set(delta.protocol().reader_features or ()) - _HONOURED_FEATURES)
    if features := features + ["deletion vectors outside its folder"] * ("p" in vector_places):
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


def _columns(kind: Any, mode: str) -> list[Column]:
    """Return the fields of a type in Delta's JSON schema. `mode` says whether files are matched by `id` or `name`."""
    if not isinstance(kind, dict):
        return []
    if "fields" not in kind:
        return _columns(kind.get("elementType") or kind.get("valueType"), mode)
    return [
        Column(
            name=field["name"],
            field_id=field["metadata"]["delta.columnMapping.id"] if mode == "id" else None,
            stored_names=[field["metadata"]["delta.columnMapping.physicalName"]],
            fields=_columns(field["type"], mode),
        )
        for field in kind["fields"]
    ]
