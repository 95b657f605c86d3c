"""Tables that other programs wrote."""

import io

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image
from pyiceberg.table import StaticTable

from headrace.errors import HeadraceError
from tests.support import lakes
from tests.support.tables import REAL_FILES, column, epoch, needs_real_files, photos, raw

pytestmark = needs_real_files
LAKES = REAL_FILES / "lakes"


def plain(value):
    if isinstance(value, np.generic):
        value = value.astype("datetime64[us]").item() if value.dtype.kind == "M" else value.item()
    value = value.to_pydatetime(warn=False) if hasattr(value, "to_pydatetime") else value
    return None if isinstance(value, float) and np.isnan(value) else value


@pytest.mark.parametrize("path", sorted((LAKES / "parquet_testing").glob("*.parquet")), ids=lambda path: path.name)
def test_files_of_many_writers_read_as_arrow_reads_them(path):
    file = pq.ParquetFile(path, coerce_int96_timestamp_unit="us")
    names = file.schema_arrow.names
    groups = [file.read_row_group(group) for group in range(file.num_row_groups)]
    if not sum(group.num_rows for group in groups):
        with pytest.raises(HeadraceError, match="empty table"):
            raw(path, repr(names))
        return
    if path.name == "nested_structs.rust.parquet":  # one struct holds times past the year 9999
        with pytest.raises(HeadraceError, match="ul_observation_date holds a value that Python cannot"):
            epoch(raw(path, repr(names)))
        names.remove("ul_observation_date")
    rows = epoch(raw(path, repr(names)))
    for name in names:
        if path.name == "int96_from_spark.parquet":  # its years are past Python's
            np.testing.assert_array_equal(rows[name], groups[0][name].to_numpy())
        else:
            assert list(map(plain, rows[name])) == [plain(v) for group in groups for v in group[name].to_pylist()], name


def test_spark_tables():
    rows = epoch(raw(LAKES / "spark_partitioned", "[cat,catnum,num]"))
    assert (len(rows["num"]), set(rows["cat"]), set(rows["catnum"])) == (2000, {"fred", "freda"}, {1, 2, 3})
    dates = LAKES / "spark-date-empty-rg.parq"
    name = pq.read_table(dates).column_names[0]
    assert column(dates, name) == pq.read_table(dates)[name].to_pylist()


def test_delta_tables():
    assert sorted(column(LAKES / "delta/simple_table", "id")) == [5, 7, 9]
    assert set(column(LAKES / "delta/delta-0.8.0-null-partition", "k")) == {"A", None}
    assert sorted(column(LAKES / "delta/delta-0.8.0-partitioned", "value", "data.filter=year = 2020")) == [
        "1",
        "2",
        "3",
    ]
    assert sorted(column(LAKES / "delta/delta-0.8.0-partitioned/year=2021", "value")) == ["4", "5", "6", "7"]


@pytest.mark.parametrize("path", sorted(LAKES.glob("delta/*/_delta_log")), ids=lambda path: path.parent.name)
def test_delta_tables_read_as_deltalake_reads_them(path):
    lakes.assert_reads_as(path.parent, lakes.delta_rows(path.parent))


@pytest.mark.parametrize("name", ["hive_partitioned_table", "partition_double"])
def test_iceberg_tables_read_as_pyiceberg_reads_them(name, tmp_path, monkeypatch):
    path = LAKES / "iceberg" / name
    table = StaticTable.from_metadata(str(path))
    (recorded := tmp_path / table.location()).parent.mkdir(parents=True)  # its paths are relative
    recorded.symlink_to(path)
    monkeypatch.chdir(tmp_path)
    lakes.assert_reads_as(path, table.scan().to_arrow())


def test_sparks_deletion_vectors_and_column_mapping():
    assert column(LAKES / "delta/table-with-dv-small", "value") == list(range(1, 9))
    assert column(LAKES / "delta/table-with-dv-small", "value", "data.version=0") == list(range(10))
    rows = epoch(raw(LAKES / "delta/table_with_column_mapping", "['Company Very Short','Super Name']"))
    assert sorted(rows["Company Very Short"]) == ["BME", "BMS", "BMS", "BMS", "BMS"]
    assert dict(zip(rows["Super Name"], rows["Company Very Short"], strict=True))["Timothy Lamb"] == "BME"


def test_petastorm_images():
    columns = ["data.columns.image=image_png", "data.columns.label=partition_key"]
    pipe = photos(LAKES / "petastorm", *columns, "augment=[]")
    batch = pipe.batch(0)
    path, row = pipe.locate(batch["row_id"][0])
    stored = pq.ParquetFile(path).read(["image_png"])["image_png"][row].as_py()
    np.testing.assert_array_equal(batch["image"][0], Image.open(io.BytesIO(stored)))
    assert f"={pipe.classes[batch['label'][0]]}/" in path


def test_hugging_face_images():
    pipe = photos(
        LAKES / "hf_images", "data.columns.image=image_1", "data.columns.label=answer", "loader.drop_last=false"
    )
    images = epoch(pipe)["image"]
    assert len(images) == pipe.num_rows == 35
    assert images.std() > 10
