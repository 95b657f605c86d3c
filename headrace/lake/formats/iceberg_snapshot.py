"""Reads one snapshot of an Iceberg table through pyiceberg, which is imported with this module."""

import io
from collections.abc import Sequence
from typing import Any, NoReturn
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.catalog import load_catalog
from pyiceberg.io import FileIO, InputFile
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.manifest import FileFormat
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import DataScan
from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
from pyiceberg.table.puffin import PuffinFile
from pyiceberg.table.snapshots import Operation, ancestors_of
from pyiceberg.transforms import IdentityTransform

from headrace.errors import HeadraceError, first_line
from headrace.lake.column_mapping import FIELD_ID, mapping_of
from headrace.lake.formats.base import TableVersion, UnsupportedFeature
from headrace.lake.schema import plain_type
from headrace.lake.storage import Storage
from headrace.lake.threads import in_parallel
from headrace.urls import url_under

# Files are ruled out by partition values of these types. Those of any type stand in for a column that a file lacks.
_KEY_TYPES = ("boolean", "int", "long", "date", "string")
_LISTED_SNAPSHOTS = 5


def _plain_url(location: str) -> str:
    """Writers spell one place in several ways, such as `file:/t` and `/t`, `./t` and `t`, or `s3a://` and `s3://`."""
    if location.startswith("file:"):
        return "/" + location.removeprefix("file:").strip("/")
    return location.replace("s3a://", "s3://", 1).replace("s3n://", "s3://", 1).removeprefix("./").rstrip("/")


def ask_catalog(url: str) -> str:
    """Return the URL of the current metadata file of `iceberg://CATALOG/NAMESPACE.TABLE`."""
    catalog, _, name = url.partition("://")[2].partition("/")
    try:
        return _plain_url(load_catalog(catalog).load_table(name).metadata_location)
    except Exception as error:  # each kind of catalog has its own
        raise HeadraceError(
            f"Cannot find {url}: {first_line(error).rstrip('.')}. Write it as iceberg://CATALOG/NAMESPACE.TABLE, "
            "with the catalog set up in .pyiceberg.yaml or in PYICEBERG_CATALOG__ variables."
        ) from None


class _File(InputFile):
    def __init__(self, storage: Storage, url: str) -> None:
        super().__init__(url)
        self._storage = storage

    def __len__(self) -> int:
        return len(self._storage.read(self.location))

    def exists(self) -> bool:
        return self._storage.exists(self.location)

    def open(self, seekable: bool = True) -> Any:
        return io.BytesIO(self._storage.read(self.location))


class _Files(FileIO):
    """Has pyiceberg read through `Storage`, and finds the files of a table that was moved or copied."""

    def __init__(self, storage: Storage, *, recorded_folder: str, folder: str) -> None:
        super().__init__()
        self._storage, self._recorded_folder, self._folder = storage, recorded_folder, folder

    def url(self, location: str) -> str:
        url = _plain_url(location)
        if url.startswith(f"{self._recorded_folder}/"):
            return self._folder + url.removeprefix(self._recorded_folder)
        if self._folder.endswith(f"/{self._recorded_folder}"):  # its paths start at the writer's working folder
            return url_under(self._folder.removesuffix(f"/{self._recorded_folder}"), url)
        return url

    def new_input(self, location: str) -> _File:
        return _File(self._storage, self.url(location))

    def new_output(self, location: Any) -> NoReturn:
        raise PermissionError("Headrace does not change a table.")

    delete = new_output


def read_version(storage: Storage, metadata_url: str, snapshot_id: int | None) -> TableVersion:
    """Read one of the table's snapshots, by default the current one."""
    try:
        metadata = FromInputFile.table_metadata(_File(storage, metadata_url))
        above, recorded_folder = metadata_url.rpartition("/")[0], _plain_url(metadata.location)
        folder = above.removesuffix("/metadata") if above.endswith("/metadata") else recorded_folder
        files = _Files(storage, recorded_folder=recorded_folder, folder=folder)
        return _read_snapshot(metadata, files, snapshot_id, folder, storage.threads)
    except (HeadraceError, MemoryError):
        raise
    except Exception as error:
        if "equality deletes" in str(error):
            raise _unsupported(metadata_url, "equality deletes", "Compact it with rewrite_data_files") from None
        reason = f"{error} is missing" if isinstance(error, FileNotFoundError) else first_line(error)
        raise HeadraceError(f"Cannot read the Apache Iceberg table of {metadata_url}: {reason}") from None


def _unsupported(table: str, feature: str, way_out: str = "Write a copy without them") -> UnsupportedFeature:
    return UnsupportedFeature(
        f"The Apache Iceberg table {table} has {feature}, which Headrace cannot honour. {way_out}."
    )


def _read_snapshot(metadata: Any, files: _Files, snapshot_id: int | None, folder: str, threads: int) -> TableVersion:
    if snapshot_id is not None and not metadata.snapshot_by_id(snapshot_id):
        newest = ", ".join(str(snapshot.snapshot_id) for snapshot in metadata.snapshots[::-1][:_LISTED_SNAPSHOTS])
        raise HeadraceError(f"The Apache Iceberg table {folder} has no snapshot {snapshot_id}. Its newest: {newest}.")
    scan = DataScan(metadata, files, snapshot_id=snapshot_id)
    schema, snapshot, tasks = scan.projection(), scan.snapshot(), list(scan.plan_files())
    if other := next((task.file.file_format for task in tasks if task.file.file_format != FileFormat.PARQUET), None):
        raise _unsupported(folder, f"{other.value} data files")
    nested = (schema.find_field(field_id) for field_id in schema.field_ids - {f.field_id for f in schema.fields})
    if any(field.initial_default is not None for field in nested):
        raise _unsupported(folder, "default values for the rows from before a nested field was added")
    name_mapping, urls = metadata.name_mapping(), [files.url(task.file.file_path) for task in tasks]
    keys, defaults = _values_outside_files(metadata.specs(), schema, [task.file for task in tasks])
    stored_names = _stored_names(name_mapping.root if name_mapping else [])

    def stored_as(field: pa.Field) -> tuple[int, list[str]]:
        field_id = int(field.metadata[FIELD_ID])
        return field_id, stored_names.get(field_id, [])

    return TableVersion(
        table=folder,
        number=snapshot.snapshot_id if snapshot else None,
        files=urls,
        partitions=keys,
        deleted_rows=_deleted_rows(tasks, files, threads),
        column_mapping=mapping_of(pa.struct(schema_to_pyarrow(schema)), stored_as),
        schema=schema_to_pyarrow(schema, include_field_ids=False),
        defaults={url: own for url, own in zip(urls, defaults, strict=True) if own},
        is_only_compacted_since=_only_compacted_since(snapshot, metadata).__contains__,
    )


def _only_compacted_since(snapshot: Any, metadata: Any) -> set[int]:
    """Return the ids of the snapshots from which a compaction, and nothing else but appends, leads to this one."""
    ids, operations = set(), set()
    for each in ancestors_of(snapshot, metadata):
        operations.add(each.summary.operation if each.summary else None)
        if operations - {Operation.APPEND} == {Operation.REPLACE} and each.parent_snapshot_id is not None:
            ids.add(each.parent_snapshot_id)
    return ids


def _values_outside_files(
    specs: Any, schema: Any, data_files: list[Any]
) -> tuple[dict[str, pa.Array], list[dict[str, pa.Scalar]]]:
    """Return the keys by which every file is partitioned, and each file's values for other columns that it may lack.

    Such a value is its partition's, under the spec that the file was written with, or else the initial default.
    """
    places = {
        spec_id: {f.source_id: n for n, f in enumerate(specs[spec_id].fields) if f.transform == IdentityTransform()}
        for spec_id in {file.spec_id for file in data_files}
    }
    with_defaults = {column.field_id for column in schema.fields if column.initial_default is not None}
    keys, defaults = {}, [dict[str, pa.Scalar]() for _ in data_files]
    for field_id in sorted(with_defaults.union(*places.values()) & schema.field_ids):
        field, name = schema.find_field(field_id), schema.find_column_name(field_id)
        values = [
            file.partition[places[file.spec_id][field_id]]
            if field_id in places[file.spec_id]
            else field.initial_default
            for file in data_files
        ]
        kind = schema_to_pyarrow(field.field_type, include_field_ids=False)
        column = pa.array([value.bytes if isinstance(value, UUID) else value for value in values], plain_type(kind))
        is_key_of_all = field in schema.fields and all(field_id in own for own in places.values())
        if is_key_of_all and str(field.field_type) in _KEY_TYPES:
            keys[name] = column
            continue
        for own, value in zip(defaults, column, strict=True):
            if value.is_valid:
                own[name] = value
    return {name: keys[name] for field in schema.fields if (name := field.name) in keys}, defaults


def _deleted_rows(tasks: list[Any], files: _Files, threads: int) -> dict[str, np.ndarray]:
    """Return the rows that position deletes and deletion vectors name, by their data file's URL."""

    def read(delete_file: Any) -> dict[str, np.ndarray]:
        content = files.new_input(delete_file.file_path).open().read()
        if delete_file.file_format == FileFormat.PUFFIN:
            vectors = deletion_vectors_from_puffin_file(PuffinFile(content))
            return {vector.referenced_data_file: vector.to_vector().to_numpy() for vector in vectors}
        if delete_file.file_format != FileFormat.PARQUET:
            raise _unsupported(delete_file.file_path, f"{delete_file.file_format.value} delete files")
        rows = pq.ParquetFile(pa.BufferReader(content)).read(["file_path", "pos"])
        paths, positions = rows.group_by("file_path").aggregate([("pos", "list")]).columns
        return {path.as_py(): own.values.to_numpy() for path, own in zip(paths, positions, strict=True)}

    delete_files = {file.file_path: file for task in tasks for file in task.delete_files}
    contents = dict(zip(delete_files, in_parallel(threads, read, delete_files.values()), strict=True))
    deleted_rows = {}
    for task in tasks:
        path, applying = task.file.file_path, [contents[file.file_path] for file in task.delete_files]
        if positions := [content[path] for content in applying if path in content]:
            deleted_rows[files.url(path)] = np.unique(np.concatenate(positions)).astype(np.int64)
    return deleted_rows


def _stored_names(mapped_fields: Sequence[Any]) -> dict[int, list[str]]:
    """Flatten the table's name mapping, which serves files that were added to it without field ids."""
    names = {field.field_id: list(field.names) for field in mapped_fields}
    for field in mapped_fields:
        names |= _stored_names(field.fields)
    return names
