"""A saved index gives the same rows and weights, and grows with neither the rows nor the unchanged files."""

import datetime
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from headrace.errors import Damaged
from headrace.lake.changes import check_unchanged
from headrace.lake.filters import Filter
from headrace.lake.index import GROUPS, Index
from headrace.lake.indexing import index_table
from headrace.lake.listing import DataFile
from headrace.lake.saved_index import load_index, load_indexes, save_index, save_indexes
from headrace.lake.selection import Selection
from tests.support import lakes
from tests.support.tables import labelled, raw, write


@pytest.fixture
def storage(tmp_path):
    return raw(write(tmp_path / "other.parquet", {"id": [1]}), "[id]").storage


def assert_equal(one, other):
    for name in ("root", "files", "other_files", "partitions", "defaults", "groups", "schema", "share", "found_rows"):
        assert getattr(one, name) == getattr(other, name), name


@pytest.mark.parametrize(("weight", "balance"), [("w", False), (None, True), ("w", True)])
def test_weights_are_read_again_from_the_pinned_rows_of_a_table_that_has_changed(tmp_path, storage, weight, balance):
    rng, path = np.random.default_rng(0), tmp_path / "t"

    def append():
        rows = {"w": rng.random(200), "label": rng.choice(["cat", "Cat", "dog", "n/a", None], 200)}
        write_deltalake(path, pa.table(rows), mode="append")

    append()
    append()
    lakes.delete_by_vector(path, [3, 5])
    selection = Selection(
        path=str(path),
        filter=Filter("w > 0.1", "data.filter"),
        share=(0.2, 1),
        required={"w": "sampling.weight", "label": "data.columns.label"},
        label="label",
        classes=("cat", "dog"),
        weight=weight,
        balance=balance,
    )
    without = {file.name: np.arange(10, 50) for file in path.glob("*.parquet")}
    index = index_table(storage, replace(selection, without=without)).index
    loaded = load_index(save_index(index))
    append()
    DeltaTable(path).optimize.compact()
    assert loaded.row_weights is None
    assert check_unchanged(storage, loaded, selection).weights.tobytes() == index.weights.tobytes()


def test_kept_weights_stay_integers_if_only_rows_that_are_left_out_lack_one(tmp_path):
    path = write(tmp_path / "t.parquet", {"id": [0, 1], "w": [None, 2]})
    pipe = raw(path, "[w]", "data.filter=id = 1", "sampling.weight=w", "shuffle.enabled=true")
    assert pipe.batch(0)["w"].dtype == np.int64


def test_a_class_labels_minus_one_weighs_nothing_after_a_resume_too(tmp_path, storage):
    path = labelled(tmp_path / "t.parquet", [0, 1, 1, -1], names=["0", "1"])
    selection = Selection(path=str(path), required={"label": "label"}, label="label", balance=True)
    loaded = load_index(save_index(index_table(storage, selection).index))
    assert check_unchanged(storage, loaded, selection).weights.tolist() == [1, 0.5, 0.5, 0]


@pytest.mark.parametrize("as_list", [False, True])
def test_neither_weights_nor_a_random_split_take_room(tmp_path, storage, as_list):
    weights = np.random.default_rng(0).random(100_001)
    paths = [write(tmp_path / f"{n}/0.parquet", {"w": weights}, 30_001) for n in (0, 1)]
    path = tuple(str(path.parent) for path in paths) if as_list else f"{tmp_path}/*/0.parquet"
    selection = Selection(path=path, required={"w": "w"}, weight="w")
    indexes = [index_table(storage, replace(selection, share=share)).index for share in ((0.3, 1), (0, 0.3))]
    content = save_indexes(indexes)
    for loaded, index in zip(load_indexes(content), indexes, strict=True):
        assert_equal(loaded, index)
    assert len(content) < (60_000 if as_list else 3000)


def version(files):
    """An index of one row group for each file, each in a partition of its own."""
    files, places = sorted(files), np.arange(len(files))
    sizes = [file.size for file in files]
    columns = [places, places * 0, places * 0, sizes, sizes, places, [bytes([size % 256]) for size in sizes]]
    return Index(
        root="s3://lake/t",
        files=files,
        partitions={"key": pa.array([file.path.partition("/")[0] for file in files])},
        defaults={"day": pa.array([datetime.date(2024, 1, 1) if size % 2 else None for size in sizes])},
        groups=pa.table(columns, schema=GROUPS),
        schema=pa.schema({"key": pa.string(), "day": pa.date32()}),
        found_rows=sum(sizes),
        pruned_files=0,
        other_files=["notes.txt"],
    )


def test_a_further_version_takes_about_the_room_of_its_new_file():
    rng = np.random.default_rng(0)
    files = [DataFile(f"{rng.bytes(9).hex()}/0", int(rng.integers(1, 10**6)), rng.bytes(16).hex()) for _ in range(2020)]
    versions = [version(files[:count]) for count in range(2000, 2021)]
    content = save_indexes(versions)
    assert len(content) - len(save_indexes(versions[:1])) < 20 * 300
    for loaded, index in zip(load_indexes(content), versions, strict=True):
        assert_equal(loaded, index)


def test_versions_of_one_source_join_under_any_names_and_damage_is_named():
    old, new = (version([DataFile(f"{n}/0", 8, "v") for n in range(count)]) for count in (1, 2))
    content = save_index(Index.joined({"a@0": old, "a/1": replace(new, row_weights=np.arange(16, dtype="f4"))}))
    loaded = load_index(content)
    assert (list(loaded.sources), loaded.num_rows) == (["a@0", "a/1"], 24)
    assert loaded.sources["a/1"].weights.tolist() == list(range(16))  # as in an index of an earlier release
    for damaged in (content[:-30], content[:80] + b"\xff\0" + content[82:], b""):
        with pytest.raises(Damaged, match="The state is damaged"):
            load_indexes(damaged, "The state")
