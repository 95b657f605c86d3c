"""Validation and test rows stay out of training, and an unshuffled pipeline reads every row in its natural order."""

import re
import uuid
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

import headrace
from headrace.errors import HeadraceError
from headrace.lake.file_order import sort_keys
from tests.support.tables import epoch, write


def load(*overrides):
    return headrace.load("task=raw", "data.keep=[id]", "loader.batch_size=50", "loader.drop_last=false", *overrides)


def ids(pipe):
    return sorted(epoch(pipe)["id"].tolist())


def rows(path, first, stop, **more):
    write(Path(path), {"id": np.arange(first, stop)} | more, 7)


def test_rows_that_a_filter_validates_on_are_not_trained_on():
    rows("t/a.parquet", 0, 30, fold=[None, 0, 1] * 10)
    pipe = load("data.path=t", "data.val_filter=fold = 0", "data.filter=id < 27")
    assert (ids(pipe), ids(pipe.validation)) == ([n for n in range(27) if n % 3 != 1], list(range(1, 30, 3)))


@pytest.mark.parametrize("val_path", ["t/held", "t/held/a.parquet", "t/h*/*", "link"])
def test_a_path_inside_the_table_is_not_trained_on(val_path):
    rows("t/a.parquet", 0, 20)
    rows("t/held/a.parquet", 20, 30)
    Path("link").symlink_to("t/held")
    pipe = load("data.path=t", f"data.val_path={val_path}")
    assert (ids(pipe), ids(pipe.validation)) == (list(range(20)), list(range(20, 30)))


def test_no_source_trains_on_anothers_validation_rows():
    rows("t/a/0.parquet", 0, 100)
    rows("t/b/0.parquet", 100, 200)
    pipe = load("data.sources.all.path=t", "data.sources.a.path=t/a", "data.val_fraction=0.3")
    assert len(ids(pipe)) > 100
    assert not set(ids(pipe)) & set(ids(pipe.validation))


def test_validating_on_all_training_rows_stops():
    rows("t/a.parquet", 0, 20)
    with pytest.raises(HeadraceError, match=r"Every row of data\.path=.* is also a validation row"):
        load("data.path=t", "data.val_path=t")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("data/train-00000-of-00001.parquet", "data/test-00000-of-00001.parquet"),
        ("train_sft.parquet", "test_sft.parquet"),
        ("data.parquet", "test.parquet"),
        ("part-0.parquet", "validation/part-0.parquet"),
        ("train_test_split/train.parquet", "train_test_split/test.parquet"),
        ("traindata.parquet", "mnistTest.parquet"),
        ("Train/0.parquet", "Validation/0.parquet"),
        ("train2017/0.parquet", "val2017/0.parquet"),
        ("split=train/0.parquet", "split=test/0.parquet"),
        ("stage=train/0.parquet", "stage=dev/0.parquet"),
    ],
)
def test_files_of_train_and_test_stop_unless_both_are_asked_for(first, second):
    rows(f"t/{first}", 0, 5)
    rows(f"t/{second}", 5, 9)
    with pytest.raises(HeadraceError, match="split"):
        load("data.path=t")
    assert ids(load(f"data.path=[t/{first},t/{second}]")) == list(range(9))
    assert ids(load("data.path=t", f"data.val_path=t/{second}")) == list(range(5))
    assert ids(load("data.path=t", "shuffle.enabled=false")) == list(range(9))


@pytest.mark.parametrize(
    "names",
    [
        ("label=train/0.parquet", "label=test/0.parquet"),
        ("kind=bullet_train/0.parquet", "kind=test_tube/0.parquet"),
        ("train/latest.parquet", "train/test-drive.parquet"),
        ("dev/0.parquet", "docs/0.parquet"),
    ],
)
def test_names_that_only_recall_splits_pass(names):
    for number, name in enumerate(names):
        rows(f"t/{name}", number, number + 1)
    assert ids(load("data.path=t")) == [0, 1]


@pytest.mark.parametrize(
    ("settings", "trained"),
    [
        ([], None),
        (["data.val_filter=split = 'val'"], None),
        (["data.filter=split != 'val'"], None),
        (["data.filter=id < 2"], None),
        (["data.filter=split = 'train'"], [0]),
        (["data.filter=split != 'test'"], [0, 1]),
        (["data.filter=split IN ('train', 'test')"], [0, 2]),
    ],
)
def test_a_stored_split_column_must_be_filtered(settings, trained):
    rows("t/a.parquet", 0, 3, split=pa.array(["train", "val", "test"]).dictionary_encode())
    if trained:
        assert ids(load("data.path=t", *settings)) == trained
    else:
        with pytest.raises(HeadraceError, match=r"""Set data\.filter="(\(.*\) AND )?split = 'train'"""):
            load("data.path=t", *settings)


def test_a_subset_that_is_a_topic_is_no_split():
    rows("t/a.parquet", 0, 2, subset=["gsm8k", "human_eval"])
    assert ids(load("data.path=t")) == [0, 1]


def test_the_suggested_filters_work_as_typed_and_keep_the_users_own():
    rows("t/a.parquet", 0, 4, split=["train", "test"] * 2, old_split=[" train"] * 2 + [" test"] * 2)
    with pytest.raises(HeadraceError) as caught:
        load("data.path=t", "data.filter=split = 'train'")
    suggested = re.findall(r'data\.filter="(.*?)"', str(caught.value))
    assert [ids(load("data.path=t", f"data.filter={own}")) for own in suggested] == [[0], [0, 2]]


def test_a_share_keeps_its_rows_when_a_path_is_added():
    rows("lake/a/0.parquet", 0, 100)
    rows("lake/b/0.parquet", 100, 200)
    alone = [ids(load(f"data.path=lake/{name}", "data.val_fraction=0.2").validation) for name in "ab"]
    assert ids(load("data.path=[lake/a,lake/b]", "data.val_fraction=0.2").validation) == alone[0] + alone[1]


def test_a_key_keeps_its_rows_together_through_a_rewrite():
    rows("t/a.parquet", 0, 600, user=np.arange(600, dtype=np.int32) // 3)
    held_out = ids(load("data.path=t", "data.val_fraction=0.25", "data.val_key=user").validation)
    assert 100 < len(held_out) == 3 * len({n // 3 for n in held_out}) < 200
    order = np.random.default_rng(0).permutation(600)
    write(Path("u/other.parquet"), {"id": order, "user": (order // 3).astype(str)})
    pipe = load("data.path=u", "data.val_fraction=0.25", "data.val_key=user")
    assert (ids(pipe.validation), ids(pipe)) == (held_out, sorted(set(range(600)) - set(held_out)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["data.val_key=id"], "set that too"),
        (["data.val_key=user", "data.val_fraction=0.5"], "is null in rows"),
        (["data.val_key=usr", "data.val_fraction=0.5"], "Did you mean user"),
    ],
)
def test_a_key_that_cannot_split_is_refused(settings, message):
    rows("t/a.parquet", 0, 2, user=["a", None])
    with pytest.raises(HeadraceError, match=message):
        load("data.path=t", *settings)


def test_a_refresh_never_trains_on_validation_rows():
    for first in (0, 100):
        write_deltalake("t", pa.table({"id": range(first, first + 100)}), mode="append")
    splits = [["data.val_filter=id % 4 = 0"], ["data.val_fraction=0.25", "data.val_key=id"], ["data.val_fraction=0.25"]]
    *lasting, by_place = (load("data.path=t", "data.refresh=true", *settings) for settings in splits)
    DeltaTable("t").optimize.compact()
    for pipe in lasting:
        assert sorted(epoch(pipe.at_epoch(1), 1)["id"]) == ids(pipe)
    with pytest.raises(HeadraceError, match=r"data\.val_key"):
        by_place.at_epoch(1)


def test_an_unshuffled_pipeline_reads_every_row_in_the_order_given():
    for day in range(12):
        rows(f"b/day={day}/part-0.parquet", day, day + 1)
        rows(f"a/shard{day}.parquet", 12 + day, 13 + day)
    pipe = headrace.load("task=raw", "data.keep=[id]", "data.path=[b,a]", "shuffle=none", "loader.batch_size=5")
    assert epoch(pipe)["id"].tolist() == list(range(24))


@pytest.mark.parametrize(
    "paths",
    [
        ["x=-10/a", "x=-2/a", "x=0.25/a", "x=0.5/a", "x=3/a", "x=10/a"],
        ["m=2/d=9/part-2-ffa", "m=2/d=9/part-10-0ba", "m=2/d=10/part-0-0", "m=11/d=1/part-0-0"],
        ["d=2024-1-9/a", "d=2024-1-10/a", "d=2024-10-1/a"],
        sorted(f"part-00000-{uuid.uuid5(uuid.NAMESPACE_OID, str(n))}-c000.parquet" for n in range(500)),
    ],
)
def test_numbers_in_paths_sort_by_value_and_hashes_as_text(paths):
    keys = dict(zip(paths[::-1], sort_keys(paths[::-1]), strict=True))
    assert sorted(keys, key=keys.get) == paths
