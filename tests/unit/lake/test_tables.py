"""Listing, partitions, schemas and kept columns."""

import datetime
import os
import pickle

import fsspec
import numpy as np
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from headrace.errors import HeadraceError
from headrace.lake.saved_index import load_index, save_index
from headrace.lake.source import count_threads
from tests.support.tables import column, epoch, raw, write


def test_litter_is_ignored_and_data_is_recognised_by_content(tmp_path):
    write(tmp_path / "a.parquet", {"id": [0]})
    write(tmp_path / "000000_0", {"id": [1]})
    write(tmp_path / "_year=2020" / "b.parquet", {"id": [2]})
    for duplicate in ("_temporary/0/a.parquet", ".hidden/a.parquet", "_metadata", ".a.parquet.crc"):
        write(tmp_path / duplicate, {"id": [0]})
    for name, content in {"_SUCCESS": "", "000001_0": "", "README.md": "About this table", "x": "y"}.items():
        (tmp_path / name).write_text(content)
    assert column(tmp_path, "id") == [1, 2, 0]
    assert column(tmp_path, "_year") == [None, 2020, None]


def test_a_file_a_folder_a_glob_and_a_link_all_work(tmp_path):
    for year in (2023, 2024):
        write(tmp_path / "t" / f"year={year}" / "a[1].parquet", {"id": [year]})
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "year=1").symlink_to(tmp_path / "t" / "year=2023")
    (tmp_path / "links" / "loop").symlink_to(tmp_path / "links")
    assert column(tmp_path / "t/year=2024/a[1].parquet", "year") == [2024]
    assert column(tmp_path / "t/year=2024", "year") == [2024]
    assert column(tmp_path / "t/year=*/*.parquet", "year") == [2023, 2024]
    assert column(tmp_path / "t/*3", "id") == [2023]
    assert column(f"file://{tmp_path}/**/t/**/*.parquet", "id") == [2023, 2024]
    assert column(os.path.relpath(tmp_path / "links"), "year") == [1]


@pytest.mark.parametrize("name", ["part.parquet", "000000_0"])
def test_a_cut_file_is_an_error_not_a_skip(tmp_path, name):
    write(tmp_path / "good.parquet", {"id": [0]})
    (tmp_path / name).write_bytes((tmp_path / "good.parquet").read_bytes()[:-20])
    with pytest.raises(HeadraceError, match=f"{name}: it has no parquet footer"):
        raw(tmp_path, "[id]")


def test_a_damaged_page_names_its_file(tmp_path):
    path = write(tmp_path / "t.parquet", {"x": np.arange(1000.0)}, write_page_checksum=True, compression="none")
    path.write_bytes(path.read_bytes()[:500] + b"\xff" * 8 + path.read_bytes()[508:])
    with pytest.raises(HeadraceError, match=f"Cannot read {path}"):
        column(tmp_path, "x")


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["10", "2"], [2, 10]),
        (["007", "7"], ["007", "7"]),
        (["1", "__HIVE_DEFAULT_PARTITION__"], [1, None]),
        (["a%2Fb", "c d"], ["a/b", "c d"]),
    ],
)
def test_partition_values_keep_their_meaning_and_win_over_a_stored_copy(tmp_path, values, expected):
    for value in values:
        write(tmp_path / f"key={value}" / "a.parquet", {"key": [0.5]})
    assert column(tmp_path, "key") == expected


def test_drifting_schemas_widen_safely(tmp_path):
    def categories(order):
        return pa.DictionaryArray.from_arrays([0, 1], order)

    write(
        tmp_path / "1.parquet",
        {"x": pa.nulls(2), "n": pa.array([1, 2], pa.int32()), "c": categories(["a", "b"]), "s": [{"a": 1}] * 2},
    )
    write(
        tmp_path / "2.parquet",
        {
            "new": ["p", "q"],
            "x": [0.5, 1.5],
            "n": [2**53 + 1, 4],
            "c": categories(["b", "a"]),
            "s": [{"a": 2, "b": "z"}] * 2,
        },
    )
    rows = epoch(raw(tmp_path, "[x,n,c,new,s,s.b]"))
    np.testing.assert_array_equal(rows["x"], [np.nan, np.nan, 0.5, 1.5])
    assert (rows["n"].dtype, rows["n"].tolist()) == (np.int64, [1, 2, 2**53 + 1, 4])
    assert rows["c"].tolist() == ["a", "b", "b", "a"]
    assert rows["new"].tolist() == [None, None, "p", "q"]
    assert rows["s"][0] == {"a": 1, "b": None}
    assert rows["s.b"].tolist() == [None, None, "z", "z"]


def test_a_conflict_names_both_files_and_the_column(tmp_path):
    write(tmp_path / "1.parquet", {"x": [1], "y": [1]})
    write(tmp_path / "2.parquet", {"x": ["one"], "y": [2]})
    with pytest.raises(HeadraceError, match=r"Column x is int64 in .*1.parquet but string in .*2.parquet"):
        raw(tmp_path, "[x]")
    assert column(tmp_path, "y") == [1, 2]
    write(tmp_path / "1.parquet", {"x": [2**60 + 1]})
    write(tmp_path / "2.parquet", {"x": [1.5]})
    with pytest.raises(HeadraceError, match=r"Column x is a float in .*2.parquet, but in .*1.parquet"):
        raw(tmp_path, "[x]")


@pytest.mark.parametrize("statistics", [True, False])
def test_types_do_not_depend_on_the_batch(tmp_path, statistics):
    columns = {"maybe": [2**53 + 1, 2, 3, None], "always": [1, 2, 3, 4], "words": [["a"], ["b"], [], None]}
    write(tmp_path / "t.parquet", columns, 2, write_statistics=statistics)
    pipe = raw(tmp_path, "[maybe,always,words]", "loader.batch_size=2")
    for step in (0, 1):
        assert [pipe.batch(step)[name].dtype for name in columns] == [object, np.int64, object]
    assert {name: epoch(pipe)[name].tolist() for name in columns} == columns


def test_nested_columns_and_spark_vectors_come_through(tmp_path):
    vectors = [
        {"type": 1, "size": None, "indices": None, "values": [1.0, 2, 3]},
        {"type": 0, "size": 3, "indices": [2], "values": [9.0]},
    ]
    boxes, embeddings = [[[1.0, 2, 3, 4]], []], pa.array([[1, 2], [3, 4]], pa.list_(pa.float32(), 2))
    rows = epoch(raw(write(tmp_path / "t.parquet", {"v": vectors, "boxes": boxes, "e": embeddings}), "[v,boxes,e]"))
    assert [vector.tolist() for vector in rows["v"]] == [[1, 2, 3], [0, 0, 9]]
    assert rows["boxes"].tolist() == boxes
    assert (rows["e"].dtype, rows["e"].tolist()) == (np.float32, [[1, 2], [3, 4]])


def test_a_pickled_column_is_refused_unread(tmp_path):
    marked = pa.field("thing", pa.large_binary(), metadata={"ARROW:extension:name": "ray.data.arrow_pickled_object"})
    write(tmp_path / "t.parquet", pa.table([[pickle.dumps("x")]], schema=pa.schema([marked])))
    with pytest.raises(HeadraceError, match=r"Column thing of .* holds pickled objects"):
        raw(tmp_path, "[thing]")


@pytest.mark.release
def test_a_struct_row_group_over_two_gigabytes_is_read(tmp_path):
    blob = os.urandom(2**20)
    piece = pa.array([{"bytes": blob, "path": "a"}] * 100)
    path = write(tmp_path / "t.parquet", {"blob": pa.chunked_array([piece] * 22)}, 2200)
    assert raw(path, "[blob]", "loader.batch_size=2").batch(1099)["blob"][1]["bytes"] == blob


def test_a_file_that_changes_under_a_pipeline_is_noticed(tmp_path):
    path = write(tmp_path / "t.parquet", {"id": [1, 2]})
    pipe = raw(tmp_path, "[id]")
    write(path, {"id": [2, 1]})
    os.utime(path, (1, 1))
    with pytest.raises(HeadraceError, match=r"t\.parquet was rewritten after"):
        pipe.batch(0)
    assert column(tmp_path, "id") == [2, 1]


def test_a_saved_index_locates_the_same_rows(table):
    index = raw(table, "[id,label]", "data.filter=id % 7 = 0").split.index
    loaded = load_index(save_index(index))
    assert [loaded.locate(row) for row in range(18)] == [
        (f"{table}/label={i // 30}/0.parquet", i % 30) for i in range(0, 120, 7)
    ]
    assert (loaded.schema, loaded.files, loaded.partitions) == (index.schema, index.files, index.partitions)


@pytest.fixture
def delta(tmp_path):
    days = [datetime.date(2024, 1, 1 + n % 2) for n in range(6)]
    rows = pa.table({"id": range(6), "part": ["a b", "a b", "c%d", "c%d", None, None], "day": days})
    write_deltalake(tmp_path, rows, partition_by=["part", "day"])
    DeltaTable(tmp_path).delete("id = 0 OR id = 4")
    DeltaTable(tmp_path).create_checkpoint()
    DeltaTable(tmp_path).update(predicate="id = 1", new_values={"id": 10})
    return tmp_path


def test_a_delta_table_gives_its_current_rows(delta):
    rows = epoch(raw(delta, "[id,part]"))
    assert dict(zip(rows["id"], rows["part"], strict=True)) == {10: "a b", 2: "c%d", 3: "c%d", 5: None}
    assert column(delta, "id", "data.filter=day < '2024-01-02'") == [2]
    assert column(next(delta.glob("part=a*")), "id") == [10]
    assert column(delta / "part=a*", "id") == [10]


def test_tables_whose_log_cannot_be_honoured_are_refused_by_name(delta, tmp_path_factory):
    (parent := tmp_path_factory.mktemp("parent")).joinpath("inner").symlink_to(delta)
    with pytest.raises(HeadraceError, match="holds the Delta table inner"):
        raw(parent, "[id]")
    iceberg = write(tmp_path_factory.mktemp("iceberg") / "metadata" / "v1.metadata.json", {"id": [1]}).parents[1]
    with pytest.raises(HeadraceError, match="Iceberg"):
        raw(iceberg, "[id]")


@pytest.mark.parametrize(("typed", "cores", "threads"), [("auto", 2, 16), ("auto", 200, 100), (4, 200, 4)])
def test_a_larger_node_reads_more_remote_row_groups_at_once(tmp_path, typed, cores, threads):
    fsspec.filesystem("memory").pipe("/threads/t.parquet", write(tmp_path / "t.parquet", {"id": [1]}).read_bytes())
    pipe = raw("memory://threads", "[id]", f"storage.threads={typed}")
    assert count_threads([pipe.split.index], pipe.storage, cores=cores) == threads
