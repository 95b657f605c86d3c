"""Changes in the middle of a run, planned or accepted. test_random_changes.py tries them with every other feature."""

import json
from collections import Counter

import albumentations as A
import numpy as np
import pytest
import yaml

import headrace
from headrace import fields
from headrace.config.compose import load_settings
from headrace.errors import HeadraceError
from headrace.order import repacked
from headrace.order.left_out import LeftOut
from tests.support.tables import assert_same, photo_table, photos, raw, write

SHUFFLED = ("shuffle.enabled=true", "shuffle.window_rows=30")


@pytest.fixture
def table(tmp_path):
    return write(tmp_path / "t/0.parquet", {"id": range(100), "shard": np.arange(100) // 10}, 10).parent


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    return photo_table(tmp_path_factory.mktemp("changes") / "photos", rows=24)


def load(table, *overrides):
    return raw(table, "[id]", "engine=local", "loader.batch_size=4", *SHUFFLED, *overrides)


def state_at(pipe, step):
    return json.loads(json.dumps(pipe.pins() | {"step": step}))


def ids(pipe, steps):
    return [int(n) for batch in map(pipe.batch, steps) for n in batch["id"][batch["valid"]]]


def test_a_planned_change_is_an_accepted_one(table):
    plain, planned = load(table), load(table, "loader.batch_size={0: 4, 5: 12}")
    accepted = load(table, "loader.batch_size=12").restored(state_at(plain, 5), accept_changes=True)
    assert ids(planned, range(12)) == ids(accepted, range(12)) == ids(plain, range(25))
    assert ids(planned, range(12, 21)) == ids(accepted, range(12, 21)) == ids(plain, range(25, 50))
    for pipe in (planned, accepted):
        assert [pipe.first_step_of(epoch) for epoch in range(3)] == [0, 12, 21] and pipe.steps_per_epoch == 12
        assert pipe.timeline.samples_before(7) == 5 * 4 + 2 * 12
        assert pipe.timeline.phase_at(5).changes == ("loader.batch_size was 4, and is now 12",)


@pytest.mark.slow
def test_a_loader_and_a_feed_cross_the_phases_of_a_plan(table):
    pipe = load(table, "loader.batch_size={0: 4, 5: 12, 8: 20, 13: 8}", "loader.drop_last=true", "train.epochs=3")
    loader, sizes = pipe.loader(workers=1, rank=1, world_size=2), []
    for epoch in range(3):
        loader.set_epoch(epoch)
        sizes.append((len(loader), [len(batch["id"]) for batch in loader]))
    assert sizes == [(10, [2] * 5 + [6] * 3 + [10] * 2), (8, [10] * 3 + [4] * 5), (12, [4] * 12)]
    feed = pipe.feed(2, state=state_at(pipe, 3))
    for step, batch in enumerate(feed.batches(1, start_step=6), 6):
        assert_same(batch, pipe.batch(step, 1, 2))
    assert feed.state_dict()["step"] == step + 1 == 30
    with pytest.raises(HeadraceError, match="batch_size=20 does not divide among 3 ranks"):
        load(table, "loader.batch_size={0: 6, 5: 20}").loader(rank=0, world_size=3)


@pytest.mark.slow
def test_a_filter_keeps_the_ids_of_the_other_rows_and_can_be_taken_back_by_going_back(table):
    plain = load(table)
    narrow = load(table, "data.filter=shard != 0").restored(state_at(plain, 3), accept_changes=True)
    before, rest = ids(plain, range(3)), ids(narrow, range(3, narrow.first_step_of(1)))
    assert rest == [n for n in ids(plain, range(3, 25)) if n >= 10] and narrow.num_rows == 90
    later = narrow.batch(narrow.first_step_of(1))
    assert later["row_id"].tolist() == later["id"].tolist() and narrow.locate(42)[1] == 42
    with pytest.raises(HeadraceError, match=r"data\.filter can only become narrower.*row 0 of 0\.parquet"):
        load(table, "data.filter=shard != 1").restored(state_at(narrow, 4), accept_changes=True)
    other = load(table, "data.filter=shard != 1").restored(state_at(narrow, 3), accept_changes=True)
    assert set(before + ids(other, range(3, other.first_step_of(1)))) >= set(range(100)) - set(range(10, 20))
    assert ids(load(table).restored(state_at(narrow, 3)), range(50)) == ids(plain, range(50))


@pytest.mark.slow
def test_a_filter_narrows_the_validation_rows_that_it_chose_too(table):
    state = state_at(plain := load(table, "data.val_fraction=0.3"), 3)
    fresh = load(table, "data.val_fraction=0.3", "data.filter=shard > 4")
    validation = fresh.restored(state, accept_changes=True).validation
    assert ids(validation, range(validation.steps_per_epoch)) == ids(
        fresh.validation, range(validation.steps_per_epoch)
    )
    loader = fresh.validation.loader(workers=1)
    loader.load_state_dict(state_at(plain.validation, plain.validation.steps_per_epoch), accept_changes=True)
    assert len(list(loader)) == validation.steps_per_epoch


@pytest.mark.parametrize(
    ("changes", "accepts", "message"),
    [
        (["loader.batch_size=8"], False, r"batch_size was 4, and is now 8\n.*\n.*with accept_changes=True"),
        (["loader.batch_size={0: 4, 9: 8}"], False, r'batch_size was 4, and is now \{"0": 4, "9": 8\}'),
        (["loader.batch_size=8", "seed=1"], False, "A run cannot change seed, even with accept_changes=True"),
        (["loader.batch_size=8", "seed=1"], True, r"settings:\n  seed was 0, and is now 1\nRestore"),
        (["shuffle.lanes=2"], True, "cannot change shuffle.lanes"),
        (["data.path=null", "data.sources.a.path=t"], True, "cannot change data.sources"),
    ],
)
@pytest.mark.slow
def test_a_refusal_offers_what_can_be_accepted_and_names_what_cannot(table, changes, accepts, message, monkeypatch):
    monkeypatch.chdir(table.parent)
    with pytest.raises(HeadraceError, match=message):
        load(table, *changes).restored(state_at(load(table), 3), accept_changes=accepts)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ("loader.batch_size={5: 8}", "no value for step 0"),
        ("loader.batch_size={0: 4, x: 8}", "has 'x' for a step"),
        ("loader.batch_size={0: 4, 5: 0}", "is 0 from step 5, but it should be greater than 0"),
        ("text.max_length={0: 4, 5: 8}", "plan of text.max_length cannot act"),
    ],
)
@pytest.mark.slow
def test_a_plan_is_checked_at_the_start(table, plan, message):
    with pytest.raises(HeadraceError, match=message):
        load(table, plan)


@pytest.mark.slow
def test_a_saved_config_keeps_its_plans(tmp_path):
    settings = load_settings(["image_size={0: 16, 7: [24, 32]}"], values={"loader": {"batch_size": {0: 2, 9: 4}}})
    (tmp_path / "config.yaml").write_text(text := settings.at(20).as_yaml())
    assert yaml.safe_load(text)["image_size"] == {0: 16, 7: [24, 32]}
    assert load_settings(config_dir=tmp_path).at(20).augment == settings.at(20).augment != settings.augment


def test_a_plan_replaces_an_earlier_one_and_saved_transforms_follow_a_new_size(tmp_path):
    sources = "data.sources={b: {path: b, weight: {0: 1, 7: 3}}, a: {path: a, weight: {0: 1, 7: 3}}}"
    saved = load_settings([sources, "loader.batch_size={0: 4, 5: 8}", "image_size={0: 16, 5: 32}"])
    (tmp_path / "config.yaml").write_text(saved.as_yaml())
    typed = ["loader.batch_size={0: 4, 9: 8}", "data.sources.a.weight={0: 1, 9: 3}", "image_size={0: [24, 40], 9: 8}"]
    now = load_settings(typed, config_dir=tmp_path, values={"data": {"sources": {"b": {"weight": {0: 2}}}}})
    fresh = load_settings([sources, *typed])
    assert now.plans["loader.batch_size"] == {0: 4, 9: 8} and now.plans == fresh.plans and now.augment == fresh.augment
    assert [own.weight for own in now.data.sources.values()] == [{0: 2}, {0: 1, 9: 3}]


def test_a_plan_in_a_config_file_replaces_the_one_that_it_inherits(tmp_path):
    (folder := tmp_path / "experiment").mkdir()
    (folder / "base.yaml").write_text("# @package _global_\nloader: {batch_size: {0: 4, 5: 8}}")
    (folder / "late.yaml").write_text(
        "# @package _global_\ndefaults: [base, _self_]\nloader: {batch_size: {0: 4, 9: 8}}"
    )
    assert load_settings(["experiment=late"], config_dir=tmp_path).plans == {"loader.batch_size": {0: 4, 9: 8}}


@pytest.mark.parametrize("refresh", ["false", "true"])
def test_a_new_source_is_kept_apart_from_one_that_the_settings_have_dropped(table, refresh):
    def mixture(**sources):
        typed = (f"data.sources.{name}={own}" for name, own in sources.items())
        return load(table, "data.path=null", f"data.refresh={refresh}", *typed)

    state = state_at(mixture(old=f"{{path: {table}, weight: 1, val_filter: 'id < 20'}}"), 2)
    pipe = mixture(new=f"{{path: {table}, weight: 1, filter: 'id < 40'}}").restored(state, accept_changes=True)
    later = pipe.at_epoch(1)
    assert set(ids(pipe, range(2, 12))) == set(ids(later, range(later.first_step_of(1), 60))) == set(range(20, 40))
    narrower = mixture(new=f"{{path: {table}, weight: 1, filter: 'id < 30'}}")
    assert set(ids(narrower.restored(state_at(pipe, 3), accept_changes=True), range(3, 9))) == set(range(20, 30))
    with pytest.raises(HeadraceError, match=r"new would be validated on 10 training rows of data\.sources\.old"):
        mixture(new=f"{{path: {table}, weight: 1, val_filter: 'id < 30'}}").restored(state, accept_changes=True)


@pytest.mark.slow
def test_images_grow_by_plan_and_past_steps_keep_their_transforms(pictures):
    planned, large = photos(pictures, "loader.batch_size=4", "image_size={0: 8, 2: 12}"), "image_size=12"
    assert_same(planned.batch(3), photos(pictures, "loader.batch_size=4", large).batch(3))
    later = photos(pictures, "loader.batch_size=2", "image_size=[6,10]", "augment=cifar", "batch_mix.mixup=1")
    later = later.restored(state_at(planned, 4), accept_changes=True)
    assert later.batch(4)["image"].shape == (2, 6, 10, 3) and "mix_label" in later.batch(4)
    for step in (0, 3):
        assert_same(later.batch(step), planned.batch(step))


@pytest.mark.slow
def test_past_steps_take_a_scripts_objects_from_the_present_ones_or_are_refused(pictures):
    def darker(image):
        return image // 2

    def with_size(size, function):
        image = fields.Image(augment=[A.RandomCrop(size, size), function])
        return headrace.load(f"data.path={pictures}", "loader.batch_size=4", fields={"image": image})

    first = with_size(8, darker)
    second = with_size(12, darker).restored(state_at(first, 2), accept_changes=True)
    assert_same(second.batch(1), first.batch(1))
    third = with_size(12, lambda image: image // 3).restored(state := state_at(second, 3), accept_changes=True)
    with pytest.raises(HeadraceError, match="steps from 0 on were built with another augment"):
        third.batch(1)
    assert third.rows(1).tolist() == first.batch(1)["row_id"].tolist()
    assert_same(with_size(5, darker).restored(state, accept_changes=True).batch(1), first.batch(1))


@pytest.mark.slow
def test_one_snapshot_serves_a_plan_but_is_not_enlarged_unasked(pictures, jobs_here):
    def stored(size):
        return photos(pictures, "engine=local", "loader.batch_size=4", "snapshot.enabled=true", f"image_size={size}")

    planned = stored("{0: 8, 2: 260}")
    assert_same(planned.batch(2), stored(260).batch(2))
    assert planned.at_step(2).split.index.root == planned.split.index.root
    assert stored(16).restored(state_at(planned, 3), accept_changes=True).split.index.root == planned.split.index.root
    with pytest.raises(HeadraceError, match=r"snapshot\.size was 256, and is now 260"):
        stored(260).restored(state_at(stored(8), 2), accept_changes=True)


def packed(path, task, *overrides):
    text = ["text.vocab_size=9000", "text.pad_id=0", "loader.batch_size=2", "loader.drop_last=false", "engine=local"]
    return headrace.load(f"data.path={path}", f"task={task}", *text, *overrides)


@pytest.mark.slow
def test_a_longer_context_joins_what_is_left_of_a_document_and_takes_examples_that_were_too_long(tmp_path, jobs_here):
    texts = [list(range(1 + 200 * n, 1 + 200 * n + (200 if n < 20 else 6))) for n in range(40)]
    columns = {"text": texts, "prompt": [ids[:1] for ids in texts], "response": [ids[1:] for ids in texts]}
    path = write(tmp_path / "t.parquet", columns)
    pipe = packed(path, "clm", "text.max_length={0: 8, 3: 64}")
    assert np.median([pipe.batch(step)["position_ids"].max() for step in range(3, 20)]) == 63
    pipe = packed(path, "sft", "text.max_length={0: 8, 3: 256}")
    tokens = np.concatenate([pipe.batch(step)["input_ids"].ravel() for step in range(pipe.steps_per_epoch)])
    assert Counter(tokens[tokens > 0].tolist()) == Counter(token for ids in texts for token in ids)


@pytest.mark.release
def test_a_hundred_changes_cost_a_step_nothing_and_the_state_little(tmp_path, jobs_here, monkeypatch):
    texts = [[1 + n] * (5 + n % 50) for n in range(2000)]
    path = write(tmp_path / "t.parquet", {"text": texts, "id": range(2000)}, 100)
    pipe, sizes = packed(path, "clm", "text.max_length=16"), []
    for step in range(1, 101):
        sizes.append(len(json.dumps(state := state_at(pipe, step))))
        changed = packed(path, "clm", f"text.max_length={16 + step % 7}", f"data.filter=id >= {step}")
        pipe = changed.restored(state, accept_changes=True)
    assert max(np.diff(sizes)) < 2000
    packings, pack = [], repacked.Repacked._packed
    monkeypatch.setattr(repacked.Repacked, "_packed", lambda *args: packings.append(1) or pack(*args))
    pipe.batch(100)
    assert 0 < len(packings) <= 4


def test_left_out_rows_agree_with_a_mask():
    rng, left_out, steps = np.random.default_rng(0), LeftOut(), np.full(200, 99)
    for step in range(5):
        rows = np.flatnonzero(np.convolve(rng.random(200) < 0.05, [1, 1, 1], "same"))
        left_out, steps[rows] = left_out.with_rows(rows, step, deleted=False), np.minimum(steps[rows], step)
    own, mask, edges = LeftOut.from_bytes(left_out.to_bytes()).at(3), steps <= 3, np.arange(0, 201, 8)
    assert np.array_equal(own.has(np.arange(200)), mask) and len(own) == mask.sum()
    assert np.array_equal(own.ids_of(np.arange(200 - len(own))), np.flatnonzero(~mask))
    assert np.array_equal(own.between(edges), mask.reshape(-1, 8).sum(axis=1))
