"""Tables that change: versions, deleted rows and renamed columns, in Delta and in Iceberg. And lists of paths."""

import json
import shutil
import uuid

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from pyiceberg.utils.config import Config

from headrace.errors import HeadraceError
from tests.support import lakes
from tests.support.tables import column, epoch, raw, write


def ids(path, *overrides):
    return sorted(column(path, "id", *overrides))


@pytest.fixture
def catalog(tmp_path):
    return lakes.iceberg_catalog(tmp_path)


@pytest.fixture
def iceberg(catalog):
    """Ids 0 to 9 in one file of three row groups."""
    rows = pa.table({"id": range(10), "about": [{"a": n, "b": [{"c": -n}]} for n in range(10)]})
    table = catalog.create_table("db.t", rows.schema, properties={"write.parquet.row-group-limit": "4"})
    table.append(rows)
    return table


def only_file(table):
    (task,) = table.scan().plan_files()
    return task.file.file_path


def test_iceberg_from_its_folder_a_metadata_file_a_catalog_or_a_copy(iceberg, tmp_path, monkeypatch):
    before, first_metadata = iceberg.current_snapshot().snapshot_id, iceberg.metadata_location
    iceberg.delete("id >= 3")
    monkeypatch.setenv("PYICEBERG_CATALOG__LAKE__URI", f"sqlite:///{tmp_path}/catalog.db")
    monkeypatch.setattr("pyiceberg.catalog._ENV_CONFIG", Config())
    for path in (iceberg.location(), f"{iceberg.location()}/data", iceberg.metadata_location, "iceberg://lake/db.t"):
        assert ids(path) == [0, 1, 2]
        assert ids(path, f"data.version={before}") == list(range(10))
    assert ids(first_metadata) == list(range(10))
    assert raw(iceberg.location(), "[id]").split.index.table_version == iceberg.current_snapshot().snapshot_id
    with pytest.raises(HeadraceError, match=r"Cannot find iceberg://lake/db\.other"):
        ids("iceberg://lake/db.other")
    with pytest.raises(HeadraceError, match=f"no snapshot 7. Its newest: .*{before}"):
        ids(iceberg.location(), "data.version=7")
    assert ids(shutil.move(tmp_path / "db/t", tmp_path / "moved")) == [0, 1, 2]


@pytest.mark.parametrize(
    ("name", "encode"), [("0-deletes.parquet", lakes.position_deletes), ("0.puffin", lakes.puffin_vector)]
)
def test_icebergs_deleted_rows_are_left_out_at_a_resume_too(iceberg, name, encode):
    began = raw(iceberg.location(), "[id]", "data.filter=id != 4")
    lakes.add_delete_file(iceberg, name, encode(only_file(iceberg), [0, 4, 9]))
    assert ids(iceberg.location()) == sorted(iceberg.scan().to_arrow()["id"].to_pylist()) == [1, 2, 3, 5, 6, 7, 8]
    assert epoch(began.restored(began.pins() | {"step": 0}))["id"].tolist() == [1, 2, 3, 5, 6, 7, 8]


def test_icebergs_renamed_dropped_and_added_columns(iceberg):
    before = iceberg.current_snapshot().snapshot_id
    with iceberg.update_schema() as schema:
        schema.rename_column("id", "number").rename_column("about.b.element.c", "d").delete_column("about.a")
    with iceberg.update_schema() as schema:
        schema.union_by_name(pa.schema({"id": pa.string()}))
    iceberg.append(pa.table({"number": [10], "about": [{"b": [{"d": -10}]}], "id": ["new"]}))
    rows = epoch(raw(iceberg.location(), "[number,id,about.b.d]"))
    found = sorted(zip(rows["number"].tolist(), rows["id"], rows["about.b.d"], strict=True))
    assert found == [*((n, None, [-n]) for n in range(10)), (10, "new", [-10])]
    assert {"b": [{"d": -3}]} in column(iceberg.location(), "about")
    assert ids(iceberg.location(), f"data.version={before}") == list(range(10))
    with pytest.raises(HeadraceError, match=r"no column about\.a"):
        raw(iceberg.location(), "[about.a]")


def test_icebergs_partitions_prune_and_its_files_may_lie_elsewhere(catalog, tmp_path):
    table = catalog.create_table("db.t", pa.schema({"id": pa.int64(), "lang": pa.string()}))
    with table.update_spec() as spec:
        spec.add_identity("lang")
    table.append(pa.table({"id": [1, 2], "lang": ["en", "a/b"]}))
    table.add_files([str(outside := write(tmp_path / "elsewhere/0.parquet", {"id": [3], "lang": ["en"]}))])
    pipe = raw(table.location(), "[id]", "data.filter=lang = 'en'")
    assert (pipe.batch(0)["id"][:3].tolist(), pipe.split.index.pruned_files) == ([3, 1, 0], 1)
    assert pipe.locate(0) == (str(outside), 0)
    assert ids(table.location(), "data.filter=lang = 'a/b'") == [2]


def test_what_iceberg_cannot_honour_is_named(iceberg, tmp_path):
    lakes.add_delete_file(iceberg, "0-deletes.parquet", b"unread", "EQUALITY_DELETES")
    with pytest.raises(HeadraceError, match="has equality deletes"):
        ids(iceberg.location())
    newest = iceberg.metadata_location.removeprefix("file://")
    shutil.copy(newest, newest.replace(".metadata", "-rival.metadata"))
    with pytest.raises(HeadraceError, match="only its catalog knows the current one"):
        ids(iceberg.location())


def test_an_iceberg_folder_follows_its_version_hint(iceberg, tmp_path):
    committed, hint = iceberg.metadata_location.rpartition("/")[2], tmp_path / "db/t/metadata/version-hint.text"
    iceberg.delete("id >= 3")
    for text in (committed, committed.removesuffix(".metadata.json"), "1\n"):
        hint.write_text(text)
        assert ids(iceberg.location()) == list(range(10))
    hint.write_text("9")
    with pytest.raises(HeadraceError, match="no metadata file 9, which its version-hint"):
        ids(iceberg.location())


def test_an_iceberg_table_that_was_made_again_is_not_the_dropped_one(catalog, iceberg):
    schema = pa.schema({"id": pa.int64()})
    catalog.create_table_if_not_exists("db.t", schema)  # which leaves a metadata file
    iceberg.delete("id >= 3")
    assert ids(iceberg.location()) == [0, 1, 2]
    catalog.drop_table("db.t")
    again = catalog.create_table("db.t", schema)
    with pytest.raises(HeadraceError, match="the metadata of two tables"):
        ids(again.location())
    again.append(pa.table({"id": [100]}))
    assert ids(again.location()) == [100]
    assert ids(only_file(again)) == [100]


def test_a_checkpoint_that_lacks_parts_is_passed_over(tmp_path):
    for number in range(2):
        write_deltalake(tmp_path, pa.table({"id": [number]}), mode="append")
    DeltaTable(tmp_path).create_checkpoint()
    (whole,) = tmp_path.glob("_delta_log/*.checkpoint.parquet")
    whole.rename(whole.with_suffix(".0000000001.0000000002.parquet")).write_bytes(b"half of it")
    assert ids(tmp_path) == [0, 1]


def test_a_v2_checkpoint_is_read_with_its_sidecars(tmp_path):
    write_deltalake(tmp_path, pa.table({"id": [1]}))
    DeltaTable(tmp_path).create_checkpoint()
    first, whole = tmp_path / f"_delta_log/{0:020}.json", next(tmp_path.glob("_delta_log/*.checkpoint.parquet"))
    rows = pq.read_table(whole, columns=["add", "remove"])
    sidecar = write(tmp_path / "_delta_log/_sidecars/0.parquet", rows.filter(rows["add"].is_valid()))
    features = {"readerFeatures": ["v2Checkpoint"], "writerFeatures": ["v2Checkpoint"]}
    actions = [
        *(action for action in map(json.loads, first.read_text().splitlines()) if "metaData" in action),
        {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}},
        {"checkpointMetadata": {"version": 0}},
        {"sidecar": {"path": sidecar.name, "sizeInBytes": sidecar.stat().st_size, "modificationTime": 0}},
    ]
    first.with_suffix(f".checkpoint.{uuid.uuid4()}.json").write_text("\n".join(map(json.dumps, actions)))
    first.unlink()
    whole.unlink()
    assert ids(tmp_path) == [1]


def test_a_folder_in_a_delta_table_is_plain_only_if_the_log_never_had_its_files(tmp_path):
    write_deltalake(tmp_path, pa.table({"id": [0]}))
    for name in ("export", "old"):
        write(tmp_path / name / "0.parquet", {"id": [1]})
    lakes.commit(tmp_path, {"add": lakes.add_action(tmp_path, "old/0.parquet")})
    lakes.commit(tmp_path, {"remove": {"path": "old/0.parquet", "dataChange": True}})
    assert ids(tmp_path / "export") == ids(tmp_path / "export/0.parquet") == [1]
    for path in ("old", "old/0.parquet"):
        with pytest.raises(HeadraceError, match=r"not in this version of the table.*Delta"):
            ids(tmp_path / path)
    assert ids(tmp_path / "old", "data.version=1") == [1]


def test_deltas_versions_and_deletion_vectors(tmp_path):
    write_deltalake(table := tmp_path / "a b", pa.table({"id": range(6)}))
    began = raw(table, "[id]")
    lakes.delete_by_vector(table, [1, 5])
    assert (ids(table), ids(table, "data.version=0")) == ([0, 2, 3, 4], list(range(6)))
    assert ids(next(table.glob("*.parquet"))) == [0, 2, 3, 4]
    assert epoch(raw(table, "[id]").restored(began.pins() | {"step": 0}))["id"].tolist() == [0, 2, 3, 4]
    with pytest.raises(HeadraceError, match=r"no version 2\. Its log has 0 to 1"):
        ids(table, "data.version=2")
    next(table.glob("*.bin")).unlink()
    with pytest.raises(HeadraceError, match="deletion_vector_"):
        ids(table)


def test_a_pinned_version_outlasts_checkpoints_and_a_resume_tells_of_rewritten_files(tmp_path, caplog):
    for number in range(4):
        write_deltalake(tmp_path, pa.table({"id": [number, 10 + number]}), mode="append")
        DeltaTable(tmp_path).create_checkpoint()
    began = raw(tmp_path, "[id]", "data.version=1")
    DeltaTable(tmp_path).delete("id = 0")
    assert ids(tmp_path, "data.version=1") == [0, 1, 10, 11]
    raw(tmp_path, "[id]", "data.version=1").restored(began.pins() | {"step": 0})
    assert "deleted, changed or moved 2 rows that this run reads" in caplog.text
    with pytest.raises(HeadraceError, match=r"data\.version was 1"):
        raw(tmp_path, "[id]").restored(began.pins() | {"step": 0})


@pytest.mark.parametrize("mode", ["name", "id"])
def test_deltas_column_mapping(tmp_path, mode):
    def stored(name, kind, number):
        return pa.field(name if mode == "name" else f"other-{name}", kind, metadata={"PARQUET:field_id": str(number)})

    def declared(name, kind, number, physical):
        metadata = {"delta.columnMapping.id": number, "delta.columnMapping.physicalName": physical}
        return {"name": name, "type": kind, "nullable": True, "metadata": metadata}

    schema = pa.schema([stored("id", pa.int64(), 1), stored("col-2", pa.struct([stored("col-3", pa.string(), 3)]), 2)])
    write(tmp_path / "0.parquet", pa.table([[7], [("x",)]], schema=schema))
    inner = {"type": "struct", "fields": [declared("id", "string", 3, "col-3")]}
    fields = [declared("number", "long", 1, "id"), declared("about", inner, 2, "col-2")]
    metadata = {"id": "t", "format": {"provider": "parquet", "options": {}}, "partitionColumns": []}
    metadata["schemaString"] = json.dumps({"type": "struct", "fields": fields})
    metadata["configuration"] = {"delta.columnMapping.mode": mode, "delta.columnMapping.maxColumnId": "3"}
    protocol = {"minReaderVersion": 2, "minWriterVersion": 5}
    lakes.commit(
        tmp_path, {"protocol": protocol}, {"metaData": metadata}, {"add": lakes.add_action(tmp_path, "0.parquet")}
    )
    assert (column(tmp_path, "number"), column(tmp_path, "about.id", "data.filter=number = 7")) == ([7], ["x"])


def test_a_list_of_paths_is_one_table(tmp_path):
    write(tmp_path / "a,1/day=1/0.parquet", {"id": [1, 2]})
    write_deltalake(tmp_path / "b", pa.table({"id": [3, 4]}))
    lakes.delete_by_vector(tmp_path / "b", [0])
    paths = f"[{tmp_path}/b, '{tmp_path}/a,1', '{tmp_path}/a,1/*/0.parquet']"
    rows = epoch(raw(paths, "[id,day]"))
    assert (rows["id"].tolist(), rows["day"].tolist()) == ([4, 1, 2], [None, 1, 1])
    with pytest.raises(HeadraceError, match="only one Delta or Iceberg table has versions"):
        ids(paths, "data.version=0")
    (tmp_path / "empty").mkdir()
    with pytest.raises(HeadraceError, match="empty, which holds no parquet file"):
        ids(f"[{tmp_path}/b,{tmp_path}/empty]")
