"""Kept columns, token ids and batch steps, with the kernel and without it."""

import numpy as np
import pyarrow as pa
import pytest

import headrace
from headrace.errors import HeadraceError
from headrace.kernel import library, records, sorting
from headrace.order.draws import derive, uniform
from headrace.samples.rows import Rows
from tests.support.tables import assert_same, encode, epoch, joined, photos, pixels, raw, write


@pytest.fixture(params=["kernel", "numpy"])
def either(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(library, "find", lambda: None)
    elif not library.find():
        pytest.skip("the kernel is not built")


@pytest.fixture
def table(tmp_path):
    columns = {
        "id": [0, 1, 2, 3, 4],
        "n_count": [7, None, 9, 10, None],
        "n_share": pa.array([0.5, 1.5, None, float("nan"), 4.5], pa.float32()),
        "flag": [True, None, False, True, True],
        "seen": pa.array([[1, 2, 3], [], [4], [5, 6], [7, 8, 9, 10]], pa.list_(pa.int32())),
        "holes": [[1, None], None, [], [2], [3]],
        "pair": pa.array([[1, 2], [3, None], [5, 6], [7, 8], [9, 10]], pa.list_(pa.int16(), 2)),
        "name": list("abcde"),
        "inner": [{"x": n, "y": -n} for n in range(5)],
    }
    return write(tmp_path / "table" / "0.parquet", columns, 2).parent


def batch(table, keep, *overrides, step=0):
    arrays = raw(table, keep, "loader.batch_size=5", *overrides).batch(step)
    return {name: array.tolist() for name, array in arrays.items() if name not in ("row_id", "valid")}


def test_by_default_nulls_and_lists_are_python_objects(either, table):
    assert batch(table, "[n_count,holes]") == {
        "n_count": [7, None, 9, 10, None],
        "holes": [[1, None], None, [], [2], [3]],
    }


def test_nulls_are_filled_and_keep_the_columns_type(either, table):
    arrays = raw(table, "[n_count,n_share,flag,pair]", "loader.batch_size=5", "data.nulls=fill").batch(0)
    expected = {
        "n_count": np.int64([7, 0, 9, 10, 0]),
        "n_share": np.float32([0.5, 1.5, 0, np.nan, 4.5]),
        "flag": np.array([True, False, False, True, True]),
        "pair": np.int16([[1, 2], [3, 0], [5, 6], [7, 8], [9, 10]]),
    }
    assert_same(arrays, {"row_id": np.arange(5), "valid": np.ones(5, bool), **expected})


def test_a_mask_says_which_values_were_there(either, table):
    assert batch(table, "[id,n_count,name]", "data.nulls=mask", "data.fill_value=-1") == {
        "id": [0, 1, 2, 3, 4],
        "id_mask": [True] * 5,
        "n_count": [7, -1, 9, 10, -1],
        "n_count_mask": [True, False, True, True, False],
        "name": list("abcde"),
    }


def test_lists_come_as_values_and_offsets_for_each_batch(either, table):
    settings = "[seen]", "data.lists=offsets", "loader.batch_size=3"
    assert batch(table, *settings) == {"seen": [1, 2, 3, 4], "seen_offsets": [0, 3, 3, 4]}
    assert batch(table, *settings, step=1) == {"seen": [5, 6, 7, 8, 9, 10], "seen_offsets": [0, 2, 6, 6]}


def test_lists_are_padded_to_the_batchs_longest_or_to_a_set_length(either, table):
    settings = "[seen]", "data.lists=padded", "data.fill_value=-1", "loader.batch_size=2"
    assert batch(table, *settings, step=1) == {"seen": [[4, -1], [5, 6]], "seen_lengths": [1, 2]}
    assert batch(table, *settings, "data.list_length=3", step=2) == {
        "seen": [[7, 8, 9], [-1] * 3],
        "seen_lengths": [3, 0],
    }


@pytest.mark.parametrize("length", [3, -3, -20])
def test_a_list_keeps_its_first_or_its_last_items_however_it_is_delivered(either, tmp_path, length):
    rng = np.random.default_rng(0)
    lists = [rng.integers(1, 99, n).tolist() if n < 8 else None for n in rng.integers(0, 9, 23)]
    path = write(tmp_path / "t.parquet", {"x": pa.array(lists, pa.list_(pa.int32()))}, 5)
    cut = [own and (own[:length] if length > 0 else own[length:]) for own in lists]
    typed = [f"data.path={path}", "data.keep=[x]", f"data.list_length={length}", "loader.batch_size=20"]

    def first(*overrides, **functions):
        return headrace.load(*typed, "task=raw", *overrides, **functions).batch(0)

    objects = first()
    expected = [cut[row] for row in objects["row_id"]]
    assert objects["x"].tolist() == expected
    assert first(map=lambda row: {"x": str(row["x"])})["x"] == list(map(str, expected))
    expected = [own or [] for own in expected]
    flat, padded = (first(f"data.lists={way}", "data.nulls=fill") for way in ("offsets", "padded"))
    assert [own.tolist() for own in np.split(flat["x"], flat["x_offsets"][1:-1])] == expected
    assert padded["x"].tolist() == [own + [0] * (abs(length) - len(own)) for own in expected]
    assert padded["x_lengths"].tolist() == list(map(len, expected))


def test_nulls_in_lists_need_a_setting(either, table):
    with pytest.raises(HeadraceError, match=r"cannot hold the nulls in holes\. Set data\.nulls"):
        batch(table, "[holes]", "data.lists=offsets")
    assert batch(table, "[holes]", "data.lists=offsets", "data.nulls=mask") == {
        "holes": [1, 0, 2, 3],
        "holes_offsets": [0, 2, 2, 2, 3, 4],
        "holes_mask": [True, False, True, True, True],
    }


@pytest.mark.parametrize(
    ("keep", "names"),
    [
        ("[n_*,id]", ["n_count", "n_share", "id"]),
        ("[id,i?,inner.*]", ["id", "inner.x", "inner.y"]),
        ("[*]", ["id", "n_count", "n_share", "flag", "seen", "holes", "pair", "name", "inner"]),
    ],
)
def test_patterns_choose_columns(table, keep, names):
    assert list(batch(table, keep)) == names


def test_a_pattern_leaves_out_the_tasks_own_arrays_and_a_name_is_not_a_pattern(tmp_path):
    write(tmp_path / "0.parquet", {"image": [encode(pixels(0))] * 8, "label": [0] * 8, "a*": [1] * 8, "ab": [2] * 8})
    assert photos(tmp_path, "data.keep=[*]").split.keep == ("a*", "ab")
    assert photos(tmp_path, "data.keep=[a*]").split.keep == ("a*",)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["[z*]"], r"no column z\*"),
        (["[id]", "data.lists=padded"], "needs a column of lists"),
        (["[name]", "data.nulls=fill"], "needs a column of numbers"),
        (["[id,pair]", "data.list_length=3"], "list_length=3 needs a column of lists"),
        (["[seen]", "data.list_length=0"], "would keep nothing"),
        (["[id]", "data.fill_value=3"], "needs data.nulls=fill"),
        (["[id,n_count]", "data.nulls=fill", "data.fill_value=0.5"], "does not fit n_count"),
        (["[flag]", "data.nulls=fill", "data.fill_value=-1"], "does not fit flag"),
        (["[seen]", "data.lists=padded", "task.samples.collate={_target_: headrace.tasks.raw.stack}"], "batch_steps"),
    ],
)
def test_a_setting_that_cannot_act_is_refused(table, settings, message):
    with pytest.raises(HeadraceError, match=message):
        raw(table, *settings)


def test_a_bad_rows_substitute_brings_its_own_columns(either, tmp_path):
    images = [b"junk" if n in (2, 3, 9) else encode(pixels(n)) for n in range(16)]
    write(tmp_path / "0.parquet", {"image": images, "label": [0] * 16, "ids": [[n] * n for n in range(16)]}, 5)
    pipe = photos(tmp_path, "data.keep=[ids]", "data.lists=offsets", "data.max_bad_rows=3")
    for step in range(2):
        made = pipe.batch(step)
        assert made["ids"].tolist() == np.repeat(made["row_id"], made["row_id"]).tolist()
    assert len(pipe.bad_row_log.bad_rows) == 3


@pytest.mark.parametrize("kind", ["int8", "uint16", "int32", "int64", "float16", "float32", "float64"])
def test_a_column_is_gathered_as_arrow_would(either, kind):
    rng = np.random.default_rng(0)
    numbers = pa.array(rng.integers(0, 100, 900).astype(kind), mask=rng.random(900) < 0.2)
    offsets = np.cumsum(rng.integers(0, 5, 301))
    lists = pa.LargeListArray.from_arrays(
        offsets, pa.array(np.arange(2000).astype(kind))[7:], mask=numbers[:300].is_null()
    )
    whole = pa.table({"numbers": numbers[:300], "sound": numbers.drop_null()[:300], "lists": lists})
    wanted, places = [np.sort(rng.integers(0, 99, 40)) for _ in range(3)], rng.permutation(120)
    rows = Rows([(whole.slice(3 + 99 * n, 99), own) for n, own in enumerate(wanted)], places)
    expected = whole.take(np.concatenate([3 + 99 * n + own for n, own in enumerate(wanted)])[np.argsort(places)])
    for name in whole.column_names:
        assert rows.column(name).equals(expected[name].combine_chunks()), name


@pytest.mark.skipif(not library.find(), reason="the kernel is not built")
@pytest.mark.parametrize("seed", range(20))
def test_records_give_back_every_bit_of_their_columns(seed):
    rng = np.random.default_rng(seed)
    kinds = rng.choice(["int8", "uint16", "int32", "int64", "uint64", "float16", "float32", "float64"], 1 + seed)

    def column(kind, rows):
        bits = 8 * np.dtype(kind).itemsize
        lowest, highest = np.sort(rng.choice([0, bits, *rng.integers(0, bits, 3)], 2)).tolist()
        noise = rng.integers(0, 2**64, rows + 1, np.uint64)
        varying = np.uint64(2**highest - 2**lowest)
        numbers = (noise[1:] & varying | noise[0] & ~varying).astype(f"u{bits // 8}").view(kind)
        return pa.array(numbers, mask=rng.random(rows) < rng.choice([0, 0.3, 1]))

    groups = [pa.table({str(n): column(kind, rows) for n, kind in enumerate(kinds)}) for rows in (1, 70, 600)]
    wanted, places = [rng.integers(0, len(group), 50) for group in groups], rng.permutation(150)
    packed = [records.pack(group, group.column_names) for group in groups]
    unpacked = Rows(list(zip(packed, wanted, strict=True)), places).unpacked(list(groups[0].schema))
    for name, values in unpacked.items():
        expected = Rows(list(zip(groups, wanted, strict=True)), places).column(name)
        as_bits = pa.type_for_alias(f"uint{values.type.bit_width}")
        assert (values.type, values.view(as_bits)) == (expected.type, expected.view(as_bits))
    assert len(unpacked) == len(kinds)


def test_a_row_that_does_not_exist_is_an_error(either):
    with pytest.raises(IndexError):
        Rows([(pa.table({"n": [1, 2]}), np.array([0, 2]))], np.arange(2)).column("n")


@pytest.mark.parametrize("count", [5, 3000, 200_000])
def test_the_kernel_sorts_as_numpy_does(count):
    rng = np.random.default_rng(count)
    hashes = derive(np.arange(count))
    close_pairs = np.concatenate([hashes, hashes ^ np.uint64(5)])
    for keys in (
        hashes,
        close_pairs,
        rng.permutation(count) + 2**34,
        rng.integers(0, 9, count),
        rng.integers(0, 2**31, count),
    ):
        order = sorting.argsort(keys)
        assert np.array_equal(keys[order], np.sort(keys))
        assert np.array_equal(np.sort(order), np.arange(len(keys)))


@pytest.mark.parametrize("stored", ["int16", "uint16", "int32", "uint32", "int64"])
@pytest.mark.parametrize(
    "vocabulary",
    [["text.vocab_size=200", "text.pad_id=3", "text.special_ids=[1,2]"], ["text.vocab_size=70000"], []],
    ids=["int16", "int32", "int64"],
)
def test_token_rows_are_the_same_without_the_kernel(stored, vocabulary, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    rows = [
        [*rng.integers(0, 12, rng.integers(40)), *[2] * rng.integers(2), *[3] * rng.integers(4)] for _ in range(300)
    ]
    rows[5], rows[17], rows[40] = None, [1, 30_000], [1, 7 if stored[0] == "u" else -4]
    write(tmp_path / "0.parquet", {"text": pa.array(rows, pa.list_(pa.type_for_alias(stored))), "label": [0] * 300}, 70)

    def run():
        settings = ["task=text", "text.max_length=19", "loader.batch_size=100", "data.max_bad_rows=3", *vocabulary]
        pipe = headrace.load(f"data.path={tmp_path}", *settings)
        return epoch(pipe), dict(pipe.bad_row_log.bad_rows)

    batches, bad_rows = run()
    monkeypatch.setattr(library, "find", lambda: None)
    assert_same(batches, run()[0])
    assert bad_rows == run()[1] != {}


def logarithm(batch):
    return {"x": np.log1p(batch["id"])}


def noise(batch, keys, rng):
    return batch | {"by_row": uniform(keys, 1)[:, 0], "by_batch": rng.random(len(keys)) + np.random.random()}


def stepped(table, *steps):
    return headrace.load(f"data.path={table}", "task=raw", "data.keep=[id]", "loader.batch_size=4", batch_steps=steps)


def test_batch_steps_take_whole_batches_and_draw_repeatably(table):
    pipe = stepped(table, logarithm, noise)
    whole, halves = pipe.batch(0), joined(pipe.batch(0, rank, 2) for rank in range(2))
    assert list(whole) == ["row_id", "valid", "x", "by_row", "by_batch"]
    assert whole["x"].tolist() == np.log1p(whole["row_id"]).tolist()
    assert_same(whole, stepped(table, logarithm, noise).batch(0))
    assert whole["by_row"].tolist() == halves["by_row"].tolist()
    assert not set(whole["by_row"]) & set(pipe.batch(1)["by_row"])


def test_a_batch_step_sees_token_ids_as_the_loop_would(tmp_path):
    write(tmp_path / "0.parquet", {"text": [[200, 5]] * 4, "label": [0] * 4})
    settings = [f"data.path={tmp_path}", "task=text", "text.vocab_size=300", "loader.batch_size=4"]
    pipe = headrace.load(*settings, batch_steps=[lambda batch: {"scaled": batch["input_ids"] * 1000}])
    assert pipe.batch(0)["scaled"][0].tolist() == [200_000, 5000]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda batch: None, "returned NoneType"),
        (lambda batch: batch["x"], "KeyError"),
        (lambda batch: {name: array[:2] for name, array in batch.items()}, "changed `row_id`"),
        (lambda batch: batch | {"valid": batch["id"] % 2}, "one boolean for each row"),
    ],
)
def test_a_batch_step_that_goes_wrong_is_named(table, step, message):
    with pytest.raises(HeadraceError, match=f"batch_steps: .*lambda.*{message}"):
        stepped(table, step).batch(0)


def test_a_run_from_before_these_settings_resumes_only_with_their_defaults(table):
    pipe = raw(table, "[id]")
    state = pipe.pins() | {"step": 0}
    del state["recipe"]["data.nulls"], state["recipe"]["batch_steps"]
    assert pipe.restored(state) is pipe
    with pytest.raises(HeadraceError, match=r'data\.nulls was "objects", and is now "fill"'):
        raw(table, "[id]", "data.nulls=fill").restored(state)
