"""A setting left at `auto` is right for the table, or stops. One that the user gave is obeyed."""

import json

import numpy as np
import pyarrow as pa
import pytest

import headrace
from headrace.config.compose import load_settings
from headrace.errors import HeadraceError
from headrace.pipeline import window_size
from headrace.text.cut_rows import too_short
from tests.support.tables import assert_same, write

ROWS = 2**21
TEXT = ["task=text", "text.vocab_size=9"]


def long_table(path, labels, groups=2):
    """Just over two default windows of rows."""
    text = pa.ListArray.from_arrays(np.arange(ROWS + 1), np.ones(ROWS, np.int8))
    return write(path, {"text": text, "label": labels}, ROWS // groups)


@pytest.fixture(scope="module")
def sorted_table(tmp_path_factory):
    return long_table(tmp_path_factory.mktemp("sorted") / "t.parquet", np.arange(ROWS) * 2 // ROWS)


def labels(pipe):
    return [pipe.batch(step)["label"] for step in (0, pipe.steps_per_epoch - 1)]


@pytest.mark.parametrize("task", [TEXT, ["task=raw", "data.keep=[label]"]])
def test_a_sorted_table_gets_a_window_that_mixes_it_and_a_resume_keeps_that(sorted_table, caplog, task):
    pipe = headrace.load(f"data.path={sorted_table}", *task)
    assert [set(batch) for batch in labels(pipe)] == [{0, 1}] * 2
    state = json.loads(json.dumps(pipe.pins() | {"step": 0}))
    assert (pipe.restored(state), state["recipe"]["shuffle.window_rows"], caplog.text) == (pipe, 2_000_000, "")


def test_a_window_that_the_user_set_is_obeyed(sorted_table, caplog):
    pipe = headrace.load(f"data.path={sorted_table}", *TEXT, "shuffle.window_rows=1000000")
    assert [len(set(batch)) for batch in labels(pipe)] == [1, 1]
    assert "shuffle.window_rows=2000000" in caplog.text
    assert_same(
        headrace.load(f"data.path={sorted_table}", *TEXT).restored(pipe.pins() | {"step": 0}).batch(0), pipe.batch(0)
    )


def test_a_table_that_needs_too_large_a_window_stops(sorted_table, monkeypatch):
    monkeypatch.setattr(window_size, "_MOST_BYTES", 2**20)
    with pytest.raises(HeadraceError, match=r"snapshot\.spread=true, or set shuffle\.window_rows=2000000"):
        headrace.load(f"data.path={sorted_table}", *TEXT)


def test_numbers_to_predict_get_a_larger_window_only_if_they_are_sorted(tmp_path):
    values = np.random.default_rng(0).integers(0, 1000, ROWS) / 8
    for name, own, windows in [("mixed", values, 2), ("sorted", np.sort(values), 1)]:
        pipe = headrace.load(f"data.path={long_table(tmp_path / name, own)}", "task=raw", "data.keep=[label]")
        assert pipe.split.order.num_windows == windows


def test_a_rare_class_under_balance_comes_all_through_the_epoch(tmp_path):
    stored = np.where(np.arange(ROWS) < 5, 19, np.arange(ROWS) % 19)
    settings = [f"data.path={long_table(tmp_path / 't', stored, groups=4)}", *TEXT, "loader.batch_size=256"]
    assert headrace.load(*settings).split.order.num_windows == 2
    assert all(19 in batch for batch in labels(headrace.load(*settings, "sampling.balance=true")))


@pytest.mark.parametrize(
    ("task", "columns", "enough"),
    [
        ("text", lambda n: {"text": ["w1 " * k for k in n], "label": n % 2}, 302),
        ("mlm", lambda n: {"text": [[7] * k + [0] * (400 - k) for k in n]}, 300),
        (
            "text",
            lambda n: {"text": ["w1 " * (k // 3) for k in n], "b": ["w2 " * (k // 3) for k in n], "label": n % 2},
            203,
        ),
        ("sft", lambda n: {"prompt": [[7]] * len(n), "response": [[8] * k for k in n]}, 302),
    ],
)
def test_a_default_length_that_would_cut_over_a_hundredth_of_the_rows_stops(text_settings, task, columns, enough):
    def load(long_rows, *more):
        table = columns(np.array([20] * (200 - long_rows) + [300] * long_rows))
        more = (*more, *["data.columns.text_pair=b"] * ("b" in table), *["text.eos_id=3"] * (task == "sft"))
        return headrace.load(*text_settings(table, task), *more)

    with pytest.raises(HeadraceError, match=rf"1\.5% of the rows .* Set text\.max_length={enough} "):
        load(3)
    assert load(3, "text.max_length=128").batch(0)["input_ids"].shape[1] <= 128
    assert load(2).settings.text.max_length == 128


def test_long_rows_are_found_in_a_few_of_many_row_groups(tmp_path):
    texts = [list(range(300 if 100 <= row < 126 else 5)) for row in range(1000)]
    write(tmp_path / "t", {"text": texts, "label": [0, 1] * 500}, 2)
    with pytest.raises(HeadraceError, match=r"Set text\.max_length=300 "):
        headrace.load("task=text", "text.vocab_size=300", f"data.path={tmp_path / 't'}")


def test_the_suggested_length_is_one_that_the_model_takes():
    assert "Set text.max_length=512, the most" in str(too_short(128, 0.5, 902, "cut", 512))


def test_saved_settings_still_say_auto():
    assert "window_rows: auto" in load_settings([]).as_yaml()
    assert "window_rows: 1000000" in load_settings(["shuffle.window_rows=1000000"]).as_yaml()


@pytest.mark.parametrize(
    "override",
    [
        "data.version=false",
        "seed=true",
        "loader.batch_size=true",
        "image_size=[true,8]",
        "cache.disk_bytes=false",
        "data.sources.a={path: t, weight: {0: true}}",
        "optimizer.lr=true",
        "augment=[{_target_: albumentations.Resize, height: true, width: 8}]",
    ],
)
def test_a_boolean_is_not_a_number(override):
    with pytest.raises(HeadraceError, match="takes a number, not true or false"):
        load_settings([override])


def test_a_quoted_number_is_one():
    own = "{_target_: tests.compat.cases.noise, year: '2024'}"
    settings = load_settings(
        [
            "optimizer.lr='1e-3'",
            "schedule.warmup='0.1'",
            "model.args.width='8'",
            "loader.batch_size='32'",
            f"augment=[{{_target_: torchvision.transforms.v2.Resize, size: ['8', '9']}}, {own}]",
        ]
    )
    assert (settings.optimizer["lr"], settings.schedule["warmup"], settings.model.args) == (0.001, 0.1, {"width": 8})
    assert (settings.loader.batch_size, settings.augment[0]["size"], settings.augment[1]["year"]) == (
        32,
        [8, 9],
        "2024",
    )
