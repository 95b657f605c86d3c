"""Delta and Iceberg tables give the rows that deltalake's query and pyiceberg's scan give, after any changes."""

import base64
import datetime
import decimal
import json
import uuid
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, Field, write_deltalake
from pyiceberg import types
from pyiceberg.transforms import BucketTransform

from headrace.errors import HeadraceError
from headrace.lake.saved_index import load_index, save_index
from tests.support import lakes
from tests.support.tables import raw, write

VALUES = {
    "text": pa.array(["a b", "c%d/é", "NULL", None]),
    "number": pa.array([-1, 7, None], pa.int32()),
    "real": pa.array([0.5, 2.0, None]),
    "flag": pa.array([True, False, None]),
    "day": pa.array([datetime.date(2024, 2, 29), datetime.date(1969, 1, 1), None]),
    "time": pa.array([datetime.datetime(2024, 1, 1, 2, 3, 4, 5), None], pa.timestamp("us", "UTC")),
    "price": pa.array([decimal.Decimal("1.50"), decimal.Decimal("20.25"), None], pa.decimal128(9, 2)),
}


def random_rows(rng, schema):
    """Four rows. A column's name begins with that of its kind in `VALUES`, and others are null."""
    columns = {"id": rng.integers(0, 10**6, 4)}
    for name in schema.names[1:]:
        values = VALUES.get(name.partition("_")[0], pa.nulls(1))
        columns[name] = values.take(rng.integers(0, len(values), 4))
    return pa.table(columns).cast(schema)


def first_schema():
    return pa.schema({"id": pa.int64()} | {name: values.type for name, values in VALUES.items()})


@pytest.mark.parametrize("seed", range(7))
def test_delta_after_random_changes(tmp_path, seed):
    rng = np.random.default_rng(seed)

    def table():
        return DeltaTable(tmp_path)

    def append():
        write_deltalake(tmp_path, random_rows(rng, pa.schema(table().schema().to_arrow())), mode="append")

    def repartition():
        keys = rng.choice(list(VALUES), rng.integers(0, 3), replace=False).tolist()
        write_deltalake(
            tmp_path, lakes.delta_rows(tmp_path), mode="overwrite", schema_mode="overwrite", partition_by=keys
        )

    changes = [
        append,
        append,
        repartition,
        lambda: table().delete(f"id % 5 = {rng.integers(5)}"),
        lambda: table().alter.add_columns([Field(f"number_{table().version()}", "long")]),
        lambda: table().optimize.compact(),
        lambda: table().create_checkpoint(),
    ]
    write_deltalake(tmp_path, random_rows(rng, first_schema()), partition_by=list(VALUES)[seed])
    append()
    lakes.assert_reads_as(tmp_path, lakes.delta_rows(tmp_path))
    for change in rng.choice(changes, 5):
        change()
    lakes.delete_by_vector(tmp_path, [0])  # deltalake cannot write to the table after this
    lakes.assert_reads_as(tmp_path, lakes.delta_rows(tmp_path))


@pytest.mark.filterwarnings("ignore:Delete operation did not match")
@pytest.mark.parametrize("seed", range(7))
def test_iceberg_after_random_changes(tmp_path, seed):
    rng, table = np.random.default_rng(seed), lakes.iceberg_catalog(tmp_path).create_table("db.t", first_schema())

    def append():
        table.append(random_rows(rng, table.schema().as_arrow()))

    def repartition(key=None):
        with table.update_spec() as spec:
            for field in table.spec().fields:
                spec.remove_field(field.name)
        with table.update_spec() as spec:
            spec.add_identity(key) if key else spec.add_field("id", BucketTransform(2))

    def import_file():
        lakes.import_file(table, tmp_path / f"{uuid.uuid4()}.parquet", random_rows(rng, table.schema().as_arrow()))

    def replace_a_column():
        with table.update_schema() as schema:
            schema.rename_column(table.schema().find_column_name(4), f"real_{table.metadata.last_column_id}")
            schema.add_column(f"text_{table.metadata.last_column_id}", types.StringType())

    changes = [
        append,
        repartition,
        replace_a_column,
        lambda: table.delete(f"id < {rng.integers(300_000)}"),
        lambda: table.update_schema().update_column("number", types.LongType()).commit(),
    ]
    repartition(list(VALUES)[seed])
    import_file()
    lakes.assert_reads_as(table.location(), table.scan().to_arrow())
    append()
    for change in rng.choice(changes, 4):
        change()
    repartition()
    append()
    lakes.assert_reads_as(table.location(), table.scan().to_arrow())


def test_a_value_from_the_manifest_is_filtered_on_and_saved_with_the_index(tmp_path):
    table = lakes.iceberg_catalog(tmp_path).create_table("db.t", pa.schema({"id": pa.int64(), "lang": pa.string()}))
    table.append(pa.table({"id": [1, 2], "lang": ["en", "de"]}))
    assert not raw(table.location(), "[lang]").split.index.defaults
    table.update_spec().add_identity("lang").commit()
    lakes.import_file(table, tmp_path / "hive.parquet", pa.table({"id": [3], "lang": ["en"]}))
    pipe = raw(table.location(), "[id,lang]", "data.filter=lang = 'en'")
    assert sorted(pipe.batch(0)["id"][:2]) == [1, 3]
    index, loaded = pipe.split.index, load_index(save_index(pipe.split.index))
    assert (loaded.defaults, loaded.fingerprint()) == (index.defaults, index.fingerprint())
    table.append(pa.table({"id": [4], "lang": ["en"]}))
    later, state = raw(table.location(), "[id,lang]", "data.filter=lang = 'en'"), pipe.pins() | {"step": 0}
    assert later.restored(state).batch(0)["lang"][:2].tolist() == ["en", "en"]
    with pytest.raises(HeadraceError, match="reads column lang as null"):
        later.restored(state | {"indexes": [base64.b64encode(save_index(replace(index, defaults={}))).decode()]})


def test_icebergs_initial_defaults_widened_types_and_added_fields(tmp_path):
    rows = pa.table({"id": pa.array([1], pa.int32()), "real": pa.array([0.5], pa.float32()), "about": [{"a": 1}]})
    table = lakes.iceberg_catalog(tmp_path).create_table("db.t", rows.schema)
    table.append(rows)
    with table.update_schema() as schema:
        schema.update_column("id", types.LongType()).update_column("real", types.DoubleType())
        schema.add_column(("about", "b"), types.StringType())
        schema.add_column("day", types.DateType(), default_value=datetime.date(2020, 1, 2))
    lakes.assert_reads_as(table.location(), table.scan().to_arrow())
    assert raw(table.location(), "[id,real]").split.index.schema.types == [pa.int64(), pa.float64()]


def test_fields_that_change_within_an_iceberg_map(tmp_path):
    kind = pa.map_(pa.string(), pa.struct({"a": pa.int32(), "gone": pa.string()}))
    rows = pa.table({"id": [1], "about": pa.array([[("key", {"a": 1, "gone": "x"})]], kind)})
    table = lakes.iceberg_catalog(tmp_path).create_table("db.t", rows.schema)
    table.append(rows)
    with table.update_schema() as schema:
        schema.add_column(("about", "b"), types.StringType()).delete_column(("about", "value", "gone"))
    lakes.assert_reads_as(table.location(), table.scan().to_arrow())


def test_an_iceberg_table_with_relative_paths_is_read_from_anywhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = pa.table({"id": [1]})
    table = lakes.iceberg_catalog(tmp_path).create_table("db.t", rows.schema, location="./lake/t")
    table.append(rows)
    pq.write_table(rows, "added.parquet")
    table.add_files(["added.parquet"])
    expected = table.scan().to_arrow()
    monkeypatch.chdir(tmp_path / "lake")
    lakes.assert_reads_as(tmp_path / "lake/t", expected)


def test_sparks_timestamps_lie_beside_those_of_other_writers(tmp_path):
    rows = pa.table({"at": pa.array([1_000_001], pa.timestamp("us", "UTC"))})
    write_deltalake(tmp_path, rows)
    pq.write_table(rows, tmp_path / "spark.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    lakes.commit(tmp_path, {"add": lakes.add_action(tmp_path, "spark.parquet")})
    lakes.assert_reads_as(tmp_path, lakes.delta_rows(tmp_path))
    assert raw(tmp_path, "[at]", "data.filter=\"at > '1970-01-01 00:00:01'\"").split.index.num_rows == 2


def test_a_file_whose_columns_cannot_be_matched_is_not_read_as_nulls(tmp_path):
    table = lakes.iceberg_catalog(tmp_path).create_table("db.t", pa.schema({"id": pa.int64()}))
    table.add_files([str(write(tmp_path / "0.parquet", {"id": [1]}))])
    table.transaction().remove_properties("schema.name-mapping.default").commit_transaction()
    with pytest.raises(HeadraceError, match="have no field ids"):
        raw(table.location(), "[id]")
    write_deltalake(delta := tmp_path / "delta", pa.table({"id": [1]}))
    write(next(delta.glob("*.parquet")), {"ID": [1]})
    with pytest.raises(HeadraceError, match="no column id"):
        raw(delta, "[id]")


def test_deltas_widened_types(tmp_path):
    write_deltalake(tmp_path, pa.table({"id": pa.array([1], pa.int32()), "day": [datetime.date(2020, 1, 2)]}))
    actions = map(json.loads, next(tmp_path.glob("_delta_log/*.json")).read_text().splitlines())
    (metadata,) = (action["metaData"] for action in actions if "metaData" in action)
    metadata["schemaString"] = metadata["schemaString"].replace("integer", "double").replace("date", "timestamp_ntz")
    features = dict.fromkeys(["readerFeatures", "writerFeatures"], ("typeWidening", "timestampNtz"))
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7, **features}
    lakes.commit(tmp_path, {"protocol": protocol}, {"metaData": metadata})
    expected = pa.table({"id": [1.0], "day": [datetime.datetime(2020, 1, 2)]})  # deltalake's query refuses the feature
    lakes.assert_reads_as(tmp_path, expected)
    assert raw(tmp_path, "[id,day]").split.index.schema.types == expected.schema.types
