"""A label means the class that it seems to, in every split and source."""

from pathlib import Path

import numpy as np
import pytest

import headrace
from headrace.errors import HeadraceError
from tests.support.tables import IDS, encode, epoch, labelled, photos, pixels, write


def load(*overrides):
    return headrace.load("data.path=t", *IDS, *overrides)


def named(pipe, classes=None):
    return [(classes or pipe.classes)[number] for number in epoch(pipe)["label"]]


@pytest.mark.parametrize("more", [[], ["sampling.balance=true"], ["sampling.balance=true", "snapshot.enabled=true"]])
def test_minus_one_in_a_class_label_is_no_label(jobs_here, more):
    labelled("t", [0, -1, 1, 1], ["no", "yes"])
    pipe = load("data.max_bad_rows=1", *more)
    assert (pipe.classes, pipe.batch(0)["label"].tolist()) == (["no", "yes"], [0, 0, 1, 1] if more else [0, 1, 1, 1])
    assert len(pipe.bad_row_log.bad_rows) == (not more)


def test_files_that_number_their_classes_differently_are_refused():
    labelled("t/a.parquet", [0, 1], ["no", "yes"])
    labelled("t/b.parquet", [0, 1], ["yes", "no"])
    with pytest.raises(HeadraceError, match="stand for other classes"):
        load()


@pytest.mark.parametrize("more", [[], ["snapshot.enabled=true"]])
@pytest.mark.parametrize(
    ("labels", "names"), [([1, 0, 1], ["cat", "dog"]), (["dog", "cat", "dog"], None), ([0, 2, 0], None)]
)
def test_validation_labels_are_matched_by_name(jobs_here, labels, names, more):
    labelled("t", [0, 1, 2, 2], ["dog", "emu", "cat"])
    labelled("v", labels, names)
    pipe = load("data.val_path=v", *more)
    assert (pipe.classes, epoch(pipe)["label"].tolist()) == (["dog", "emu", "cat"], [0, 1, 2, 2])
    assert named(pipe.validation) == ["dog", "cat", "dog"]


def test_sources_are_matched_by_name():
    labelled("a", [0, 0], ["dog", "cat"])
    labelled("b", [0, 0], ["emu", "dog"])
    pipe = headrace.load(*IDS, "data.sources.a.path=a", "data.sources.b.path=b")
    assert (
        sorted(zip(pipe.batch(0)["source"].tolist(), named(pipe), strict=True)) == [(0, "dog")] * 2 + [(1, "emu")] * 2
    )


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["cat", " cat", "a", "b"], "' cat' and 'cat' look alike"),
        (["caf\xe9", "cafe\u0301", "a", "b"], "look alike"),
        (["Cat", "cat\u200b", "a", "b"], "look alike"),
        (["1", "1.0", "a", "b"], "look alike"),
        *(
            ([word, "c", "a", "b"], "may mean that a row has no label")
            for word in ("None", "NULL", "", " ", "n/a", "-")
        ),
        ([-1, 0, 1, 1], "-1 may mean"),
        ([-100, 1, 2, 3], "-100 may mean"),
    ],
)
def test_a_doubtful_label_stops_until_the_classes_are_listed(labels, message):
    labelled("t", labels)
    with pytest.raises(HeadraceError, match=f"{message}.*data.classes"):
        load()
    pipe = headrace.load(*IDS, data={"path": "t", "classes": list(dict.fromkeys(labels))})
    assert named(pipe) == labels


@pytest.mark.parametrize(
    "labels", [["10", "1", "100", "1.5"], [-1, 1, 1, -1], [-2, -1, 0, 1], ["c", "c++", "c#", "nano"], list("+-0+")]
)
def test_other_labels_pass_without_a_word(caplog, labels):
    labelled("t", labels)
    assert (named(load()), caplog.text) == (labels, "")


def test_listed_classes_gather_their_look_alikes_and_leave_missing_labels_out():
    labelled("t", ["cat", "Cat", "cat ", "N/A", "dog", "cat", "cat", "cat"])
    assert named(load("data.classes=[dog,cat,emu]", "data.max_bad_rows=1"))[:5] == ["cat"] * 3 + ["dog"] * 2
    balanced = load("data.classes=[dog,cat,emu]", "sampling.balance=true")
    assert (balanced.classes, np.bincount(epoch(balanced)["label"]).tolist()) == (["dog", "cat", "emu"], [4, 4])
    with pytest.raises(HeadraceError, match=r"'dog' is not among data\.classes"):
        load("data.classes=[cat]")


def test_listed_classes_name_bare_numbers_and_belong_to_the_recipe():
    labelled("t", [1, 0, 1, 1])
    pipe = load("data.classes=[dog,cat]")
    assert named(pipe) == ["cat", "dog", "cat", "cat"]
    with pytest.raises(HeadraceError, match=r"data\.classes was"):
        load("data.classes=[cat,dog]").restored(pipe.pins() | {"step": 0})
    with pytest.raises(HeadraceError, match=r"data\.classes has no effect"):
        load("data.classes=[dog,cat]", "task=raw", "data.keep=[label]")


def test_validation_labels_that_training_never_sees_stop():
    labelled("t", [0, 1, 0, 1])
    labelled("v", ["cat", "dog"])
    with pytest.raises(HeadraceError, match="No validation label has a training row"):
        load("data.val_path=v")


def test_validation_rows_without_any_label_stop_at_the_start():
    labelled("t", [0, 1, 0, 1], ["no", "yes"])
    labelled("v", [-1, -1], ["no", "yes"])
    with pytest.raises(HeadraceError, match="No validation row has a label"):
        load("data.val_path=v")


def test_class_labels_of_two_tables_that_look_alike_stop_until_the_classes_are_listed():
    labelled("t", [0, 1, 0, 1], ["cat", "dog"])
    labelled("v", [1, 0], ["dog", "Cat"])
    with pytest.raises(HeadraceError, match="look alike"):
        load("data.val_path=v")
    assert named(load("data.val_path=v", "data.classes=[cat,dog]").validation) == ["cat", "dog"]


@pytest.mark.parametrize(
    ("labels", "names", "classes"), [(["b", "a"], None, "[a,b]"), ([1, 0], ["1", "2"], "[0,1]")], ids=["text", "digits"]
)
def test_bare_numbers_that_may_number_another_sources_classes_stop(labels, names, classes):
    labelled("a", labels, names)
    labelled("b", [1, 0])
    sources = [*IDS, "data.sources.a.path=a", "data.sources.b.path=b"]
    with pytest.raises(HeadraceError, match=r"One table's labels are .*data\.classes"):
        headrace.load(*sources)
    batch = headrace.load(*sources, f"data.classes={classes}").batch(0)
    assert [batch["label"][batch["source"] == source].tolist() for source in (0, 1)] == [[1, 0]] * 2


def test_booleans_keep_their_meaning_in_any_order_of_the_classes():
    labelled("t", [True, False, True, True])
    assert named(load("data.classes=['true','false']")) == ["true", "false", "true", "true"]


def test_validation_labels_that_are_off_by_one_stop():
    labelled("t", [1, 2, 3, 1])
    labelled("v", [0, 1, 2])
    with pytest.raises(HeadraceError, match="off by one"):
        load("data.val_path=v")
    assert named(load("data.val_path=v", "data.classes=[0,1,2,3]").validation) == [0, 1, 2]


def multilabel(labels, *overrides):
    write(Path("m"), {"image": [encode(pixels(0))] * len(labels), "label": labels})
    pipe = photos("m", "task=multilabel", "shuffle.enabled=false", *overrides)
    return pipe.classes, epoch(pipe)["label"].tolist()


def test_flags_of_minus_one_stop_until_their_meaning_is_set():
    flags = [[1, 0, -1], [0, 0, 1]]
    with pytest.raises(HeadraceError, match=r"task\.samples\.minus_one"):
        multilabel(flags)
    assert multilabel(flags, "task.samples.minus_one=1") == ([0, 1, 2], [[1, 0, 1], [0, 0, 1]])
    assert multilabel(flags, "task.samples.minus_one=0", "data.classes=[a,b,c]") == (
        ["a", "b", "c"],
        [[1, 0, 0], [0, 0, 1]],
    )
    with pytest.raises(HeadraceError, match="-1 may mean"):
        multilabel([[3, 1], [-1]])


def test_two_flags_are_not_taken_for_a_list_of_both_classes():
    assert multilabel([[1, 0], [0, 1]]) == ([0, 1], [[1, 0], [0, 1]])
    assert multilabel([[1, 0], [1]]) == ([0, 1], [[1, 1], [0, 1]])


def test_a_class_labels_numbers_are_not_matched_with_names_that_are_digits():
    labelled("t", [0, 1, 2, 1], ["01", "02", "03"])
    assert named(load("data.classes=['03','02','01']")) == ["01", "02", "03", "02"]
