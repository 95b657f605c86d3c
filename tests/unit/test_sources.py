"""`data.sources`, and `data.refresh`."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

import headrace
from headrace.config.compose import load_settings
from headrace.errors import HeadraceError
from headrace.pipeline import accounts
from headrace.pipeline.describe import describe
from tests.support.loaders import arrays
from tests.support.tables import assert_same, encode, epoch, joined, pixels, raw, write
from tests.support.texts import EOS, documents


@pytest.fixture
def two(tmp_path):
    """The overrides of 300 rows in large row groups, mixed 70 to 30 with 11 rows."""
    write(tmp_path / "big/0.parquet", {"id": pa.array(range(300), pa.int16())}, 100)
    write(tmp_path / "small/0.parquet", {"id": range(1000, 1011)}, 3)
    sources = [f"big.path={tmp_path}/big", "big.weight=0.7", f"small.path={tmp_path}/small", "small.weight=0.3"]
    return [
        "task=raw",
        "data.keep=[id]",
        "loader.batch_size=8",
        "shuffle.window_rows=100",
        *(f"data.sources.{key}" for key in sources),
    ]


def test_each_batch_has_its_shares_and_each_source_its_own_epochs(two):
    pipe = headrace.load(*two)
    batches = [pipe.batch(step) for step in range(120)]
    assert (pipe.sources, pipe.steps_per_epoch) == (["big", "small"], 38)
    assert {int(batch["source"].sum()) for batch in batches} == {2, 3}
    rows = joined(batches)
    for source, ids in enumerate([range(300), range(1000, 1011)]):
        own = rows["id"][rows["source"] == source]
        epochs = own[: len(own) // len(ids) * len(ids)].reshape(-1, len(ids))
        assert (np.sort(epochs) == ids).all() and epochs[0].tolist() != epochs[1].tolist()
    assert_same(joined(pipe.batch(77, rank, 4) for rank in range(4)), batches[77])
    file, row = pipe.locate(rows["row_id"][rows["id"] == 1004][0])
    assert (file.endswith("small/0.parquet"), row) == (True, 4)


def test_weights_change_at_their_steps_and_default_to_the_sizes(two):
    pipe = headrace.load(*two, "data.sources.big.weight={0:1,5:0}", "data.sources.small.weight={0:0,3:1}")
    assert [int(pipe.batch(step)["source"].sum()) for step in range(7)] == [0, 0, 0, 4, 4, 8, 8]
    by_size = headrace.load(*(typed for typed in two if ".weight=" not in typed), "loader.batch_size=311")
    assert sorted(by_size.batch(0)["id"]) == [*range(300), *range(1000, 1011)]


def test_filters_add_up_and_validation_has_each_row_of_each_source_once(two):
    typed = ["data.filter=id % 2 = 0", "data.sources.big.filter=id < 20", "data.sources.big.val_filter=id > 290"]
    pipe = headrace.load(*two, *typed, "data.val_fraction=0.4")
    validated, trained = epoch(pipe.validation), set(joined(map(pipe.batch, range(9)))["id"].tolist())
    held_out = validated["id"][validated["source"] == 1].tolist()
    assert validated["id"][validated["source"] == 0].tolist() == list(range(291, 300))
    assert held_out and sorted([*trained, *held_out]) == [*range(0, 20, 2), *range(1000, 1011, 2)]
    only_small = headrace.load(*two, "data.sources.small.val_filter=id = 1003").validation.batch(0)
    assert only_small["source"].tolist() == [1, *[-1] * 7]


def test_sources_store_their_images_in_their_own_ways_and_a_bad_row_is_replaced_from_its_own(
    table, tmp_path, jobs_here
):
    (tmp_path / "white.png").write_bytes(encode(np.full((20, 20, 3), 255, np.uint8), "PNG"))
    write(tmp_path / "t.parquet", {"file": ["white.png", "gone.png", "white.png"], "kind": [9, 9, 9]})
    sources = {"a": {"path": table, "weight": 1}, "b": {"path": tmp_path / "t.parquet", "weight": 1}}
    sources["b"]["columns"] = {"image": "file", "label": "kind"}
    for snapshot in (False, True):
        typed = ["image_size=16", "loader.batch_size=8", f"snapshot.enabled={snapshot}"]
        pipe = headrace.load(*typed, data={"sources": sources, "max_bad_rows": 1})
        batch = pipe.batch(0)
        assert (batch["source"].sum(), pipe.classes) == (4, list(range(10)))
        assert ((batch["label"] == 9) == batch["source"]).all()
        assert ((batch["image"].min(axis=(1, 2, 3)) > 250) == batch["source"]).all()
        assert len(pipe.bad_row_log.bad_rows) == 1


def test_packed_text_and_ids_are_mixed_by_tokens(tmp_path, tokenizer, jobs_here):
    write(tmp_path / "a.parquet", {"body": ["w0 w1 w2"] * 50}, 9)
    write(tmp_path / "b.parquet", {"text": documents(40, first=50)}, 9)
    sources = {"a": {"path": tmp_path / "a.parquet", "weight": 1, "columns": {"text": "body"}}}
    sources["b"] = {"path": tmp_path / "b.parquet", "weight": 3}
    typed = [
        "task=clm",
        f"text.tokenizer={tokenizer}",
        "text.vocab_size=2000",
        f"text.eos_id={EOS}",
        "text.max_length=16",
    ]
    pipe = headrace.load(*typed, "loader.batch_size=4", "shuffle.window_rows=20", data={"sources": sources})
    batches = joined(map(pipe.batch, range(40)))
    assert (batches["source"].reshape(40, 4).sum(axis=1) == 3).all()
    assert batches["input_ids"][batches["source"] == 0].max() == 7
    own = batches["input_ids"][batches["source"] == 1][: pipe.split.order.parts[1].num_samples]
    assert sorted(own[own > EOS]) == [token for ids in documents(40, first=50) for token in ids]
    assert_same(joined(pipe.batch(31, rank, 2) for rank in range(2)), pipe.batch(31))


def test_a_state_pins_each_sources_files_and_weight(two, tmp_path):
    began = headrace.load(*two)
    state = json.loads(json.dumps(began.pins() | {"step": 5}))
    write(tmp_path / "small/1.parquet", {"id": [7]})
    assert_same(headrace.load(*two).restored(state).batch(50), began.batch(50))
    with pytest.raises(HeadraceError, match=r"data\.sources\.big\.weight was"):
        headrace.load(*two, "data.sources.big.weight=0.6").restored(state)


def test_describe_gives_each_sources_share_and_epochs(two):
    report = "\n".join(describe(load_settings([*two, "data.sources.small.weight={0:0.3,50:0}", "train.max_steps=10"])))
    assert "Training table of source small" in report
    assert "Shares from step 0: big 70%, small 30%\nShares from step 50: big 100%, small 0%" in report
    assert "Source small: 30.0% of the samples, 2.18 epochs of its 11 rows." in report


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("data.path=x", "data.path has no effect with data.sources"),
        ("data.sources.big.weight=null", "big has no weight for step 0"),
        ("data.sources.big.weight=-1", "data.sources.big.weight"),
        ("data.sources.big.wieght=1", r"no setting data.sources.big.wieght\. Did you mean weight"),
        ("data.sources.big.weight={5:1}", "big has no weight for step 0; add one"),
        ("data.sources=[a,b]", "Each source has a name"),
        ("data.sources.other.weight=1", "data.sources.other.path"),
        ("data.sources.big.path=nowhere", r"data.sources.big.path=\S+nowhere does not exist"),
        ("data.sources.big.filter=nothing = 1", "data.sources.big.filter"),
        ("data.sources.big.columns.txet=id", "reads no data.sources.big.columns.txet"),
        ("data.keep=[source]", "a batch has a source of its own"),
    ],
)
def test_mistakes_name_the_source(two, typed, message):
    with pytest.raises(HeadraceError, match=message):
        headrace.load(*two, typed)


def test_refresh_takes_the_newest_rows_at_each_epochs_start_and_a_state_replays_all(tmp_path):
    def load():
        return headrace.load(
            f"data.path={tmp_path}/t", "task=raw", "data.keep=[id]", "loader.batch_size=2", "data.refresh=true"
        )

    write_deltalake(tmp_path / "t", pa.table({"id": range(4)}))
    loader, epochs = load().loader(), []
    changes = [range(4, 10), None, "id < 4", None]
    for change in changes:
        epochs.append([])
        for batch in loader:
            epochs[-1].append(arrays(batch))
            if len(epochs[-1]) == 1 and isinstance(change, range):
                write_deltalake(tmp_path / "t", pa.table({"id": change}), mode="append")
            elif len(epochs[-1]) == 1 and change:
                middle = loader.state_dict()
                DeltaTable(tmp_path / "t").delete(change)
    assert [sorted(joined(batches)["id"]) for batches in epochs] == [
        list(range(*ends)) for ends in [(4,), (10,), (10,), (4, 10)]
    ]
    assert (loader.step, loader.epoch, len(loader)) == (15, 4, 3)

    write_deltalake(tmp_path / "t", pa.table({"id": [99]}), mode="append")
    state, seen = json.loads(json.dumps(loader.state_dict())), [batch for batches in epochs for batch in batches]
    replayed = load().restored(state)
    for step, batch in enumerate(seen):
        assert_same(replayed.batch(step), batch)
    resumed = load().loader()
    for saved, rest in [(middle, epochs[2][1:]), (state | {"step": 2}, epochs[1])]:  # without the rows deleted since
        resumed.load_state_dict(saved)
        ids, before = joined(map(arrays, resumed))["id"].tolist(), [n for n in joined(rest)["id"].tolist() if n >= 4]
        assert (ids == before[:4]) if saved is middle else (sorted(ids) == sorted(before))  # a fifth row is the tail


def test_refresh_refuses_a_new_class_and_ranks_that_cannot_agree(table, tmp_path):
    lake = shutil.copytree(table, tmp_path / "lake")
    pipe = headrace.load(f"data.path={lake}", "image_size=16", "data.refresh=true")
    write(lake / "label=7/0.parquet", {"id": [0], "image": [encode(pixels(0))]})
    with pytest.raises(HeadraceError, match="the new label 7"):
        pipe.loader().set_epoch(1)
    with pytest.raises(HeadraceError, match=r"through torch\.distributed"):
        pipe.loader(rank=1, world_size=2).set_epoch(1)


def test_under_refresh_a_feed_covers_one_epoch(tmp_path):
    write(tmp_path / "t/0.parquet", {"id": range(4)})
    pipe = raw(tmp_path / "t", "[id]", "loader.batch_size=2", "data.refresh=true", "engine=local")
    with pytest.raises(HeadraceError, match="those from 2 on depend on files that are chosen later"):
        pipe.feed()
    write(tmp_path / "t/1.parquet", {"id": range(4, 6)})
    pipe = pipe.at_epoch(1)
    assert joined(pipe.feed(start_step=2, stop_step=2 + pipe.steps_per_epoch).batches())["id"].tolist() == [*range(6)]


def refreshed_sources(tmp_path, *overrides):
    """`slow` gives 8 of its 40 rows to a step, and `fast` has so few that an epoch is 3 steps."""
    write(tmp_path / "slow/0.parquet", {"id": range(20)}, 5)
    write(tmp_path / "slow/1.parquet", {"id": range(20, 40)}, 5)
    write(tmp_path / "fast/0.parquet", {"id": range(-8, 0)}, 2)
    typed = [f"data.sources.{name}={{path: {tmp_path / name}, weight: 1}}" for name in ("slow", "fast")]
    return headrace.load(*typed, "task=raw", "data.keep=[id]", "loader.batch_size=16", "data.refresh=true", *overrides)


@pytest.mark.parametrize("lanes", [1, 2])
def test_rows_that_are_added_to_a_source_join_the_epoch_that_it_is_in(tmp_path, lanes):
    loader, seen = refreshed_sources(tmp_path, f"shuffle.lanes={lanes}").loader(workers=1), []
    for number in range(5):
        seen += [row for batch in loader for row in batch["id"].tolist() if row >= 0]
        if number == 0:
            write(tmp_path / "slow/2.parquet", {"id": range(40, 56)}, 4)
    assert sorted(seen[:40]) == [*range(40)]
    assert sorted(seen[40:56]) == [*range(40, 56)]
    assert sorted(seen[56:112]) == [*range(56)]
    assert loader.pipe.num_rows == 64
    assert accounts.of_sources(loader.pipe.split, loader.step)["slow"]["samples"] == len(seen)


def test_a_source_that_has_lost_rows_begins_a_new_epoch_without_them(tmp_path):
    loader = refreshed_sources(tmp_path).loader(workers=1)
    list(loader)
    (tmp_path / "slow/0.parquet").unlink()
    seen = [row for _ in range(3) for batch in loader for row in batch["id"].tolist() if row >= 0]
    assert sorted(seen[:20]) == [*range(20, 40)]


def test_a_state_grows_with_the_files_that_are_added_and_not_with_the_epochs(tmp_path):
    for number in range(60):
        write(tmp_path / f"t/{np.random.default_rng(number).bytes(16).hex()}.parquet", {"id": [number]})
    pipe, sizes = raw(tmp_path / "t", "[id]", "data.refresh=true"), []
    for number in range(9):
        if number > 4:
            write(tmp_path / f"t/new {number}.parquet", {"id": [number]})
        pipe = pipe.at_epoch(number)
        sizes.append(len(json.dumps(pipe.pins())))
    assert len(set(sizes[:5])) == 1
    assert sizes[4] < sizes[-1] < 1.3 * sizes[4]


def test_lightning_is_refused_under_refresh_since_it_would_cut_epochs_short(table):
    import lightning
    import torch

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            pytest.fail("It trains.")

        def configure_optimizers(self):
            return torch.optim.SGD([torch.ones(1, requires_grad=True)])

    loader = headrace.load(f"data.path={table}", "image_size=16", "data.refresh=true").loader()
    with pytest.raises(HeadraceError, match="Lightning fixes the length of an epoch"):
        lightning.Trainer(max_epochs=1, accelerator="cpu", barebones=True).fit(Module(), loader)


def test_a_resume_may_pin_the_version_that_its_state_read_and_no_other(tmp_path):
    typed = [f"data.path={tmp_path}/t", "task=raw", "data.keep=[id]", "loader.batch_size=2"]
    write_deltalake(tmp_path / "t", pa.table({"id": range(4)}))
    first = headrace.load(*typed)
    state = first.loader().state_dict()
    write_deltalake(tmp_path / "t", pa.table({"key": range(4)}), mode="overwrite", schema_mode="overwrite")
    assert_same(headrace.load(*typed, "data.version=0").restored(state).batch(1), first.batch(1))
    with pytest.raises(HeadraceError, match=r"data\.version was 0, and is now 1"):
        headrace.load(*typed, "data.keep=[key]", "data.version=1").restored(state)


@pytest.mark.parametrize(("key", "value"), [("image_root", "photos"), ("columns.text", "id")])
def test_a_sources_idle_setting_is_warned_of(two, caplog, key, value):
    headrace.load(*two, f"data.sources.big.{key}={value}")
    assert caplog.messages == [f"data.sources.big.{key} has no effect with task=raw."]


@pytest.mark.parametrize("paired", ["a", "b"])
def test_pairs_in_only_one_source_are_refused(tmp_path, tokenizer, paired):
    path = write(tmp_path / "t.parquet", {"text": ["w1"] * 8, "other": ["w2"] * 8, "label": [0, 1] * 4})
    typed = [*(f"data.sources.{name}.path={path}" for name in "ab"), "task=text", f"text.tokenizer={tokenizer}"]
    with pytest.raises(HeadraceError, match=r"Only one of .* gives token_type_ids"):
        headrace.load(*typed, f"data.sources.{paired}.columns.text_pair=other")
