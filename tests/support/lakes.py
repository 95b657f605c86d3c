"""Makes Delta and Iceberg tables with features that their Python libraries do not write."""

import base64
import json
import string
import struct
import uuid
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import DeltaTable
from pyiceberg import manifest
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.typedef import Record
from pyroaring import BitMap64

_ALPHANUMERIC = string.digits + string.ascii_uppercase + string.ascii_lowercase
_TO_Z85 = str.maketrans(_ALPHANUMERIC + "!#$%&()*+-;<=>?@^_`{|}~", _ALPHANUMERIC.swapcase() + ".-:+=^!/*?&<>()[]{}@%$#")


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
    """Deletes rows of a Delta table's only file, as the protocol's section on deletion vectors lays it out."""
    (name,) = pa.table(DeltaTable(table).get_add_actions())["path"].to_pylist()
    content, file_id = struct.pack("<I", 1681511377) + BitMap64(rows).serialize(), uuid.uuid4()
    framed = b"\1" + struct.pack(">I", len(content)) + content + struct.pack(">I", zlib.crc32(content))
    (table / f"deletion_vector_{file_id}.bin").write_bytes(framed)
    encoded_id = base64.b85encode(file_id.bytes).decode().translate(_TO_Z85)
    vector = {"storageType": "u", "pathOrInlineDv": encoded_id, "offset": 1, "sizeInBytes": len(content)}
    features = {"readerFeatures": ["deletionVectors"], "writerFeatures": ["deletionVectors"]}
    commit(
        table,
        {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}},
        {"remove": {"path": name, "dataChange": True}},
        {"add": add_action(table, name) | {"deletionVector": vector | {"cardinality": len(rows)}}},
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
