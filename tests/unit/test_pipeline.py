"""The promises, through `pipe.batch`."""

import datetime
import hashlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace import load
from headrace.errors import HeadraceError
from tests.support.tables import ROOT, assert_same, encode, epoch, joined, photo_table, photos, pixels, write

IMAGE = encode(pixels(0))


def labelled(path, labels):
    return write(path, {"image": [IMAGE] * len(labels), "label": labels})


@pytest.mark.parametrize("world_size", [2, 4, 8])
@pytest.mark.parametrize("augment", ["imagenet", "cifar"])
def test_ranks_join_into_the_same_batch_padding_included(table, world_size, augment):
    pipe = photos(
        table,
        f"augment={augment}",
        "data.keep=[id]",
        "data.filter=id < 115",
        "shuffle.window_rows=30",
        "loader.drop_last=false",
    )
    for step in (0, 3, 14, 1000):
        assert_same(joined(pipe.batch(step, rank, world_size) for rank in range(world_size)), pipe.batch(step))
    tail = pipe.batch(14)
    assert tail["valid"].tolist() == [True] * 3 + [False] * 5
    assert tail["row_id"][3:].tolist() == tail["label"][3:].tolist() == [-1] * 5


def test_a_batch_holds_the_rows_that_locate_names(table):
    pipe = photos(table, "data.keep=[id]", "data.filter=label != 1 AND id % 2 = 0", "shuffle.window_rows=15")
    batch = pipe.batch(7)
    assert {name: (a.dtype, a.shape) for name, a in batch.items()} == {
        "row_id": (np.int64, (8,)),
        "valid": (bool, (8,)),
        "id": (np.int64, (8,)),
        "image": (np.uint8, (8, 16, 16, 3)),
        "label": (np.int64, (8,)),
    }
    for row_id, kept, label in zip(batch["row_id"], batch["id"], batch["label"], strict=True):
        path, row = pipe.locate(row_id)
        assert pq.ParquetFile(path).read()["id"][row].as_py() == kept
        assert label == kept // 30


def test_the_sample_is_as_described_and_a_seed_keeps_its_pixels():
    pipe = load("augment=cifar")
    assert (pipe.num_rows, pipe.validation.num_rows, len(pipe.classes)) == (6000, 1000, 10)
    assert sum(path.stat().st_size for path in (ROOT / "pipelines/sample").rglob("*")) < 4_000_000
    assert hashlib.sha256(pipe.batch(200)["image"]).hexdigest()[:16] == "3499b5a26e657519"


@pytest.mark.parametrize("rows", [103, 3])
def test_validation_has_each_row_once_at_any_world_size(table, rows):
    validation = photos(table, f"data.val_filter=id < {rows}", "data.keep=[id]").validation
    whole = joined(validation.batch(step, rank, 4) for step in range(validation.steps_per_epoch) for rank in range(4))
    assert whole["id"][whole["valid"]].tolist() == list(range(rows))
    assert_same(epoch(validation, 0), epoch(validation, 3))


@pytest.mark.parametrize(
    ("labels", "classes", "numbers"),
    [
        ([3, 0, 3], [0, 1, 2, 3], [3, 0, 3]),
        ([50000123, 7, 7], [7, 50000123], [1, 0, 0]),
        ([1, -1, 1], [-1, 1], [1, 0, 1]),
        (["dog", "cat", "10"], ["10", "cat", "dog"], [2, 1, 0]),
        ([2.0, 0.0, 1.0], [0, 1, 2], [2, 0, 1]),
        ([True, False, True], [0, 1], [1, 0, 1]),
        ([b"b", b"a", b"a"], ["a", "b"], [1, 0, 0]),
        ([datetime.date(2024, 1, 2)] * 3, ["2024-01-02"], [0, 0, 0]),
    ],
)
def test_labels_are_numbered(tmp_path, labels, classes, numbers):
    pipe = photos(labelled(tmp_path / "t.parquet", labels), "loader.batch_size=3", "shuffle.enabled=false")
    assert (pipe.classes, pipe.batch(0)["label"].tolist()) == (classes, numbers)


def test_one_label_map_serves_both_splits(tmp_path, caplog):
    validation = labelled(tmp_path / "v.parquet", ["ant", "dog"])
    pipe = photos(labelled(tmp_path / "t.parquet", ["cat", "dog"] * 4), f"data.val_path={validation}")
    assert pipe.classes == pipe.validation.classes == ["ant", "cat", "dog"]
    assert epoch(pipe.validation)["label"].tolist() == [0, 2]
    assert "1 of 2 validation labels have no training row, such as ant" in caplog.text


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0.5] * 8, "does not hold classes"),
        ([[1]] * 8, "holds lists"),
        ([{"a": 1}] * 8, "label.field"),
        (pa.nulls(8), "is null in every row"),
    ],
)
def test_a_column_that_holds_no_classes_is_refused(tmp_path, labels, message):
    with pytest.raises(HeadraceError, match=f"data.columns.label=label.*{message}"):
        photos(labelled(tmp_path / "t.parquet", labels))


def test_label_partitions_mix_and_poor_mixing_is_warned_of(tmp_path, caplog):
    for label in range(10):
        write(tmp_path / "fine" / f"label={label}" / "0.parquet", {"image": [IMAGE] * 200}, 10)
        write(tmp_path / "coarse" / f"label={label}" / "0.parquet", {"image": [IMAGE] * 200})
    settings = ["shuffle.window_rows=100", "loader.batch_size=50"]
    labels = epoch(photos(tmp_path / "fine", *settings))["label"].reshape(-1, 50)
    assert np.mean([len(set(batch)) for batch in labels]) > 9.8
    assert not caplog.text
    photos(tmp_path / "coarse", *settings)
    assert "will mix poorly" in caplog.text
    assert "shuffle.window_rows=3200" in caplog.text


def test_speed_settings_change_no_batch(table):
    small = photos(
        table, "shuffle.window_rows=20", "cache.memory_bytes=60kB", "storage.threads=1", "cache.disk_bytes=0"
    )
    assert_same(epoch(small, 1), epoch(photos(table, "shuffle.window_rows=20"), 1))


BROKEN = {5: encode(pixels(5))[:700], 6: b"<html>", 40: None, 119: b""}


@pytest.fixture(scope="module")
def dirty(tmp_path_factory):
    return photo_table(tmp_path_factory.mktemp("dirty"), broken=BROKEN)


def test_a_bad_row_stops_the_run_naming_file_row_and_key(dirty):
    with pytest.raises(
        HeadraceError, match=rf"Bad row 10 of {dirty}/label=1/0.parquet: it has no image.*data.max_bad_rows=0"
    ):
        photos(dirty, "shuffle.enabled=false").batch(5)


@pytest.mark.parametrize("shuffle", ["shuffle.enabled=false", "shuffle.window_rows=40", "shuffle.window_rows=null"])
def test_a_bad_row_is_replaced_by_the_next_good_row_of_its_window(dirty, table, shuffle):
    settings = [shuffle, "data.keep=[id]", "data.max_bad_rows=4", "shuffle.window_bytes=1GiB"]
    pipe, clean = photos(dirty, *settings), photos(table, *settings)
    for number in (0, 1):  # the cap counts distinct rows
        got, expected = epoch(pipe, number), epoch(clean, number)
        places = np.arange(120)
        for window in np.split(places, pipe.split.order.num_windows):
            good = [place for place in [*window, *window] if expected["id"][place] not in BROKEN]
            window[:] = [next((place for place in good if place >= own), good[0]) for own in window]
        assert_same(got, {name: array[places] for name, array in expected.items()})
    assert_same(joined(pipe.batch(0, rank, 4) for rank in range(4)), pipe.batch(0))
    assert sorted(bad_row.row_id for bad_row in pipe.bad_row_log.bad_rows.values()) == sorted(BROKEN)


def test_the_cap_holds(dirty):
    with pytest.raises(HeadraceError, match=r"That makes 4, and data\.max_bad_rows=3"):
        epoch(photos(dirty, "data.max_bad_rows=3"))


@pytest.mark.parametrize(("cap", "message"), [(5, "That makes 6"), (500, "whole window is bad")])
def test_a_wholly_bad_window_ends_with_an_error(tmp_path, cap, message):
    table = photo_table(tmp_path, broken=dict.fromkeys(range(10), b"junk"))
    with pytest.raises(HeadraceError, match=message):
        photos(table, f"data.max_bad_rows={cap}", "shuffle.enabled=false", "shuffle.window_rows=10").batch(0)


def test_in_validation_a_bad_row_is_masked(dirty):
    batch = photos(
        dirty, "data.val_filter=label = 0", "data.max_bad_rows=4", "data.classes=[0,1,2,3]"
    ).validation.batch(0)
    assert batch["row_id"].tolist() == list(range(8))
    assert batch["valid"].tolist() == [True] * 5 + [False] * 2 + [True]


def test_a_null_label_is_a_bad_row_never_a_class(tmp_path):
    for label in (1, "__HIVE_DEFAULT_PARTITION__"):
        write(tmp_path / f"label={label}" / "0.parquet", {"image": [IMAGE] * 4})
    pipe = photos(tmp_path, "data.max_bad_rows=4")
    assert (pipe.classes, pipe.batch(0)["label"].tolist()) == ([0, 1], [1] * 8)
    with pytest.raises(HeadraceError, match="it has no label"):
        photos(tmp_path).batch(0)
