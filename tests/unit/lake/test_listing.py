"""Which files are a table's data: logs above and below the path, globs, and storage that fails to list."""

import json
import os
from collections import Counter

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.fs
import pytest
from deltalake import write_deltalake
from fsspec.implementations.arrow import ArrowFSWrapper

from headrace.errors import HeadraceError
from headrace.lake.formats import FORMATS
from headrace.lake.formats.base import TableFormat, TableVersion
from headrace.lake.partitions import partition_folder
from tests.support.tables import column, raw, write


def touch(path, content=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)


@pytest.mark.parametrize("within", ["", "/data", "/data/2024/01", "/data/*/*/*.parquet", "/../*/data"])
@pytest.mark.parametrize(("marker", "name"), [(".hoodie/x", "Hudi"), ("metadata/v1.metadata.json", "Iceberg")])
def test_hudi_and_a_damaged_iceberg_table_are_refused_from_anywhere_in_them(tmp_path, marker, name, within):
    touch(tmp_path / "t" / marker)
    write(tmp_path / "t/data/2024/01/0.parquet", {"id": [1]})
    with pytest.raises(HeadraceError, match=f"Apache {name} table"):
        raw(f"{tmp_path}/t{within}", "[id]")


class Ledger(TableFormat):
    """Each version is a JSON file that maps the data files to their deleted rows."""

    name, log_folder = "Ledger", "_ledger"

    def read_version(self, storage, table, version, found):
        number = version or max(map(int, storage.walk(f"{table}/_ledger")))
        files = json.loads(storage.read(f"{table}/_ledger/{number}"))
        deleted = {f"{table}/{name}": np.array(rows, np.int64) for name, rows in files.items()}
        return TableVersion(table, number, list(deleted), pa.schema({"id": pa.int64()}), deleted_rows=deleted)


def test_a_new_table_format_is_one_class_and_one_entry(tmp_path, monkeypatch):
    for module in ("listing", "logs"):
        monkeypatch.setattr(f"headrace.lake.{module}.FORMATS", (*FORMATS, Ledger()))
    write(tmp_path / "a/0.parquet", {"id": [0, 1]})
    write(tmp_path / "b/0.parquet", {"id": [2, 3]})
    touch(tmp_path / "_ledger/1", json.dumps({"a/0.parquet": []}))
    touch(tmp_path / "_ledger/2", json.dumps({"a/0.parquet": [0], "b/0.parquet": []}))
    assert (column(tmp_path, "id"), column(tmp_path / "a", "id")) == ([1, 2, 3], [1])
    assert column(tmp_path, "id", "data.version=1") == [0, 1]


def test_a_neighbours_log_does_not_matter(tmp_path, caplog):
    write_deltalake(tmp_path / "delta", pa.table({"id": [1]}))
    write(tmp_path / "plain/0.parquet", {"id": [2]})
    assert (column(tmp_path / "pl*", "id"), caplog.text) == ([2], "")


@pytest.mark.parametrize("within", ["", "/day=a b", "/*/*.parquet"])
def test_a_spark_stream_gives_only_the_files_that_it_committed(tmp_path, within):
    for number in range(4):
        write(tmp_path / f"day=a b/part-{number}.parquet", {"id": [number]})
    for name, numbers in {"8": [3], "9.compact": [0], "10": [2]}.items():
        entries = [{"path": f"hdfs://old/place/day=a%20b/part-{n}.parquet", "action": "add"} for n in numbers]
        touch(tmp_path / "_spark_metadata" / name, "\n".join(["v1", *map(json.dumps, entries)]))
    assert column(f"{tmp_path}{within}", "id") == [0, 2]
    touch(tmp_path / "_spark_metadata/12", "v1")
    with pytest.raises(HeadraceError, match="lacks batch 11"):
        raw(f"{tmp_path}{within}", "[id]")


class Hadoop(ArrowFSWrapper):
    """The wrapper that fsspec puts around HDFS, around the local disk."""

    protocol, cachable, failures = "hadoop", False, {}

    def __init__(self, **_):
        super().__init__(pyarrow.fs.LocalFileSystem())

    def ls(self, path, **options):
        if errors := self.failures.get(path.rpartition("/")[2]):
            raise errors.pop()
        return super().ls(path, **options)

    def info(self, path, **options):
        if errors := self.failures.get(f"stat {path.rpartition('/')[2]}"):
            raise errors.pop()
        return super().info(path, **options)


@pytest.fixture
def hadoop(tmp_path, monkeypatch):
    fsspec.register_implementation("hadoop", Hadoop, clobber=True)
    monkeypatch.setattr(Hadoop, "failures", {})
    return f"hadoop://{tmp_path}"


def test_a_folder_that_fails_to_list_is_tried_again_or_is_an_error(tmp_path, hadoop):
    for number in range(2):
        write(tmp_path / f"deep/day={number}/0.parquet", {"id": [number]})
    Hadoop.failures["day=1"] = [OSError("the name node is busy")] * 2
    with pytest.raises(HeadraceError, match="name node is busy"):
        raw(hadoop, "[id]", "storage.retries=0")
    assert column(hadoop, "id") == [0, 1]


def test_a_delta_log_that_cannot_be_seen_is_an_error(tmp_path, hadoop):
    for ids in ([1], [2]):
        write_deltalake(tmp_path, pa.table({"id": ids, "day": [1]}), partition_by="day", mode="overwrite")
    assert column(f"{hadoop}/day=1", "id") == [2]
    for call in ("_delta_log", "stat _delta_log"):
        Hadoop.failures[call] = [OSError("timed out")]
        with pytest.raises(HeadraceError, match="timed out"):
            raw(f"{hadoop}/day=1", "[id]", "storage.retries=0")


def test_a_folder_with_signs_of_a_glob_in_its_name_is_taken_as_it_is(tmp_path):
    for name, number in {"[a]/x?/train-0.parquet": 1, "[a]/x?/other.parquet": 2, "a/xy/train-0.parquet": 3}.items():
        write(tmp_path / name, {"id": [number]})
    assert column(tmp_path / "[a]/x?/train-*.parquet", "id") == [1]
    assert column(tmp_path / "[ab]/x?/train-*.parquet", "id") == [3]


@pytest.mark.parametrize("pattern", ["data/{}-00000-of-00001.parquet", "default/{}/0000.parquet", "split={}/0.parquet"])
def test_training_on_a_test_split_stops(tmp_path, pattern):
    for split in ("train", "test"):
        write(tmp_path / pattern.format(split), {"id": [1]})
    assert raw(tmp_path / pattern.format("tr*"), "[id]", "shuffle.enabled=true").num_rows == 1
    with pytest.raises(HeadraceError, match="test"):
        raw(tmp_path, "[id]", "shuffle.enabled=true")


@pytest.mark.parametrize("name", ["1.parquet", "part-00001", "1.orc", "1.parquet.gz"])
@pytest.mark.parametrize("content", ["", "<html>Not found</html>"])
def test_a_part_without_rows_stops_training_and_validation_unless_it_is_ruled_out(tmp_path, name, content):
    write(tmp_path / "day=0/0.parquet", {"id": [1]})
    touch(tmp_path / "day=1" / name, content)
    other = write(tmp_path / "_other/0.parquet", {"id": [2]})
    for path, *more in ([tmp_path], [other, f"data.val_path={tmp_path}"]):
        with pytest.raises(HeadraceError, match=f"day=1/{name}: it (is empty|has no parquet footer)"):
            raw(path, "[id]", *more)
    assert column(tmp_path, "id", "data.filter=day = 0") == [1]


def test_a_column_that_is_a_folder_for_some_files_and_stored_in_others_is_not_read_as_nulls(tmp_path):
    write(tmp_path / "day=1/0.parquet", {"id": [1]})
    write(tmp_path / "0.parquet", {"id": [2], "day": [1]})
    assert sorted(column(tmp_path, "id")) == [1, 2]
    with pytest.raises(HeadraceError, match="day is a partition key"):
        raw(tmp_path, "[id]", "data.filter=day = 1")


def test_a_file_that_may_hold_rows_is_never_passed_over_in_silence(tmp_path):
    write(tmp_path / "0.parquet", {"id": [1]})
    touch(tmp_path / "0.parquet.md5", "a sum")
    touch(tmp_path / os.fsdecode(b"caf\xe9.txt"), "a note")
    assert column(tmp_path, "id") == [1]
    (link := tmp_path / "2.parquet").symlink_to("gone")
    with pytest.raises(HeadraceError, match=r"2\.parquet is a link to nothing"):
        raw(tmp_path, "[id]")
    link.unlink()
    (tmp_path / "0.parquet").rename(tmp_path / os.fsdecode(b"caf\xe9.parquet"))
    with pytest.raises(HeadraceError, match=r"caf\\udce9\.parquet is not UTF-8"):
        raw(tmp_path, "[id]")


@pytest.mark.parametrize("marker", ["NULL", "None", "nan"])
def test_other_writers_folders_for_null_are_null_beside_integers(tmp_path, marker):
    for value in ("10", "2", marker):
        write(tmp_path / f"n={value}/0.parquet", {"id": [1]})
    assert column(tmp_path, "n") == [2, 10, None]


def test_duckdbs_null_folder_is_null_beside_text_unless_it_is_escaped_or_hives_is_there(tmp_path):
    for folder in ("n=NULL", "n=cat", partition_folder("n", "NULL")):
        write(tmp_path / folder / "0.parquet", {"id": [1]})
    assert Counter(column(tmp_path, "n")) == Counter(["NULL", None, "cat"])
    write(tmp_path / partition_folder("n", None) / "0.parquet", {"id": [1]})
    assert Counter(column(tmp_path, "n")) == Counter(["NULL", "NULL", None, "cat"])


def test_neither_a_link_nor_a_glob_gets_around_a_delta_log(tmp_path):
    write_deltalake(table := tmp_path / "t", pa.table({"id": [1, 2], "day": [1, 2]}), partition_by="day")
    (tmp_path / "whole").symlink_to(table)
    (tmp_path / "part").symlink_to(table / "day=1")
    assert column(tmp_path / "whole/day=2", "id") == [2]
    with pytest.raises(HeadraceError, match="through a link, into the Delta table"):
        raw(tmp_path / "part", "[id]")
    next(table.glob("day=2/*")).unlink()
    assert column(table / "*1/*.parquet", "id") == [1]
    with pytest.raises(HeadraceError, match="which is missing"):
        raw(table / "*/*.parquet", "[id]")
