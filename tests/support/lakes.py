"""Makes Delta and Iceberg tables with features that their Python libraries do not write."""

import base64
import json
import string
import struct
import uuid
import zlib
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import DeltaTable, QueryBuilder
from pyiceberg import manifest
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.expressions.literals import literal
from pyiceberg.typedef import Record
from pyroaring import BitMap64

from headrace.lake.source import Source
from tests.support.tables import raw

_ALPHANUMERIC = string.digits + string.ascii_uppercase + string.ascii_lowercase
_TO_Z85 = str.maketrans(_ALPHANUMERIC + "!#$%&()*+-;<=>?@^_`{|}~", _ALPHANUMERIC.swapcase() + ".-:+=^!/*?&<>()[]{}@%$#")


def delta_rows(table):
    return pa.table(QueryBuilder().register("t", DeltaTable(table)).execute("select * from t").read_all())


def assert_reads_as(path, expected):
    """A table has these columns and rows, in any order."""
    pipe = raw(path, "['*']")
    index, reader = pipe.split.index, Source(pipe.split.index, pipe.storage)
    found = pa.concat_tables(map(reader.read, range(index.groups.num_rows)))
    assert sorted(found.column_names) == sorted(expected.column_names)
    found = found.select(expected.column_names)
    assert sorted(found.to_pylist(), key=str) == sorted(expected.to_pylist(), key=str)


def commit(table, *actions):
    (log := table / "_delta_log").mkdir(parents=True, exist_ok=True)
    (log / f"{len(list(log.glob('*.json'))):020d}.json").write_text("\n".join(map(json.dumps, actions)))


def add_action(table, name):
    size, stats = (table / name).stat().st_size, json.dumps({"numRecords": pq.read_metadata(table / name).num_rows})
    return {
        "path": name,
        "partitionValues": {},
        "size": size,
        "modificationTime": 0,
        "dataChange": True,
        "stats": stats,
    }


def delete_by_vector(table, rows):
    """Deletes rows of the file that a Delta table added last, with a vector as Delta's protocol lays it out."""
    lines = [line for path in sorted(table.glob("_delta_log/*.json")) for line in path.read_text().splitlines()]
    live = set(map(unquote, pa.table(DeltaTable(table).get_add_actions())["path"].to_pylist()))
    *_, add = (add for line in lines if (add := json.loads(line).get("add")) and unquote(add["path"]) in live)
    content, file_id = struct.pack("<I", 1681511377) + BitMap64(rows).serialize(), uuid.uuid4()
    framed = b"\1" + struct.pack(">I", len(content)) + content + struct.pack(">I", zlib.crc32(content))
    (table / f"deletion_vector_{file_id}.bin").write_bytes(framed)
    encoded_id = base64.b85encode(file_id.bytes).decode().translate(_TO_Z85)
    vector = {"storageType": "u", "pathOrInlineDv": encoded_id, "offset": 1, "sizeInBytes": len(content)}
    features = {"readerFeatures": ["deletionVectors"], "writerFeatures": ["deletionVectors"]}
    commit(
        table,
        {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}},
        {"remove": {"path": add["path"], "dataChange": True}},
        {"add": add | {"deletionVector": vector | {"cardinality": len(rows)}}},
    )


def iceberg_catalog(folder):
    catalog = SqlCatalog("lake", uri=f"sqlite:///{folder}/catalog.db", warehouse=f"file://{folder}")
    catalog.create_namespace("db")
    return catalog


class _DeleteManifestWriter(manifest.ManifestWriterV2):
    def content(self):
        return manifest.ManifestContent.DELETES

    @property
    def _meta(self):
        return super()._meta | {"content": "deletes"}


def add_delete_file(table, name, content, kind="POSITION_DELETES"):
    """Commits a delete file to an unpartitioned Iceberg table. The end of its name gives its format."""
    location = f"{table.location()}/data/{name}"
    with table.io.new_output(location).create() as file:
        file.write(content)
    delete_file = manifest.DataFile.from_args(
        content=manifest.DataFileContent[kind],
        file_path=location,
        file_format=manifest.FileFormat(name.rpartition(".")[2].upper()),
        partition=Record(),
        record_count=1,
        file_size_in_bytes=len(content),
    )
    with table.transaction() as transaction, transaction.update_snapshot().fast_append() as append:
        output = table.io.new_output(f"{table.location()}/metadata/{uuid.uuid4()}-m0.avro")
        with _DeleteManifestWriter(table.spec(), table.schema(), output, append.snapshot_id, "null") as writer:
            writer.add(
                manifest.ManifestEntry.from_args(status=1, snapshot_id=append.snapshot_id, data_file=delete_file)
            )
        manifests = [*append._manifests(), writer.to_manifest_file()]
        append._manifests = lambda: manifests


def import_file(table, path, rows):
    """Adds a file that lacks the column by which the table is partitioned, as Spark's `migrate` does for Hive's."""
    (key,) = (table.schema().find_field(field.source_id) for field in table.spec().fields)
    pq.write_table(
        rows.drop_columns(key.name).cast(pa.schema([(f.name, f.type) for f in rows.schema if f.name != key.name])), path
    )
    value = rows[key.name].drop_null()[0].as_py()
    data_file = manifest.DataFile.from_args(
        content=manifest.DataFileContent.DATA,
        file_path=str(path),
        file_format=manifest.FileFormat.PARQUET,
        partition=Record(literal(value).value),
        record_count=rows.num_rows,
        file_size_in_bytes=path.stat().st_size,
    )
    data_file.spec_id = table.spec().spec_id
    with table.transaction() as transaction:
        transaction.set_properties({"schema.name-mapping.default": table.schema().name_mapping.model_dump_json()})
        with transaction.update_snapshot().fast_append() as append:
            append.append_data_file(data_file)


def position_deletes(data_file, rows):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"file_path": [data_file] * len(rows), "pos": rows}), sink)
    return sink.getvalue().to_pybytes()


def puffin_vector(data_file, rows):
    body = bytes.fromhex("d1d33964") + BitMap64(rows).serialize()
    blob = struct.pack(">I", len(body)) + body + struct.pack(">I", zlib.crc32(body))
    about = {"type": "deletion-vector-v1", "fields": [], "snapshot-id": -1, "sequence-number": -1, "offset": 4}
    about |= {"length": len(blob), "properties": {"referenced-data-file": data_file}}
    footer = json.dumps({"blobs": [about]}).encode()
    return b"PFA1" + blob + b"PFA1" + footer + struct.pack("<II", len(footer), 0) + b"PFA1"
