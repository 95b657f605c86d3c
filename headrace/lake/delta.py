"""Reads one version of a Delta table from its log."""

import json
import re
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import HeadraceError, first_line
from headrace.lake import delta_log
from headrace.lake.column_mapping import Column
from headrace.lake.delta_log import LOG
from headrace.lake.schema import plain_type
from headrace.lake.storage import Storage
from headrace.lake.table_version import TableVersion, UnsupportedFeature

_VECTOR_FILE = re.compile(r"([^/]+/)?deletion_vector_[0-9a-f-]{36}\.bin")
_HONOURED_FEATURES = {
    "columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "typeWidening-preview", "v2Checkpoint",
    "vacuumProtocolCheck",
}  # fmt: skip


def read_version(storage: Storage, table: str, version: int | None, listed: Iterable[str] | None) -> TableVersion:
    """Read a version, by default the newest. `listed` names all files under the table, if the caller knows them.

    It replays a local copy of the log, so that `deltalake` needs no client or credentials of its own.
    """
    from deltalake import DeltaTable

    names = delta_log.list_log(storage, table) if listed is None else list(listed)
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder).resolve()
        (copy / LOG).mkdir()
        log_files = delta_log.files_of_version(table, names, version)
        try:
            _download(storage, table, log_files, copy)
            sidecars = [each for name in log_files for each in delta_log.sidecars(name, (copy / name).read_bytes())]
            _download(storage, table, sidecars, copy)
            delta = DeltaTable(copy, version)
            # deltalake 1.7 fails to flatten these if only some of the files have a deletion vector.
            actions = pa.table(delta.get_add_actions(flatten=False))
            paths = [unquote(path) for path in actions["path"].to_pylist()]
            vectors = _struct_fields(actions, "deletion_vector")
            # "u" for a file of the table, "i" for the log itself, "p" for any URL
            places = set(vectors["storageType"].drop_null().to_pylist() if vectors else ())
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
            partitions=_struct_fields(actions, "partition"),
            deleted_rows={f"{table}/{path}": rows for path, rows in deleted_rows.items()},
            column_mapping=None if mode == "none" else _columns(json.loads(delta.schema().to_json()), mode),
            schema=pa.schema(delta.schema().to_arrow()),
            defaults={},
            is_only_compacted_since=partial(delta_log.is_only_compacted, storage, table, delta.version()),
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
