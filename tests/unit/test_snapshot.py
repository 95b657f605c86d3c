import json
import logging
import os
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from headrace import load
from headrace.batching.engine import Engine
from headrace.errors import HeadraceError
from headrace.fields import Image
from headrace.pipeline.pipeline import build_pipeline
from tests.support.tables import assert_same, difference, encode, epoch, photo_table, photos, pixels, snapshot, write


def test_a_raw_snapshot_at_full_size_gives_the_batches_of_its_source(table, jobs_here):
    settings = ["data.val_fraction=0.2", "data.filter=id > 3", "augment=cifar", "image_size=40"]
    stored, source = (
        snapshot(table, *settings, "snapshot.format=raw"),
        snapshot(table, *settings, "snapshot.enabled=false"),
    )
    assert_same(epoch(stored, 1), epoch(source, 1))
    assert_same(epoch(stored.validation), epoch(source.validation))
    assert not np.array_equal(epoch(stored, 0)["id"], epoch(stored, 1)["id"])


def test_a_jpeg_snapshot_is_ordinary_parquet_of_smaller_images(table, jobs_here):
    steps = "snapshot.steps=[{_target_: albumentations.CenterCrop, height: 40, width: 40}]"
    pipe = snapshot(table, "snapshot.size=20", steps, "augment=[]", "shuffle.enabled=false")
    rows = pq.read_table(pipe.split.index.root)
    assert rows["id"].to_pylist() == rows["_source_row_id"].to_pylist() == list(range(120))
    expected = photos(table, "augment=none", "image_size=20", "shuffle.enabled=false").batch(0)["image"]
    assert difference(pipe.batch(0)["image"], expected) < 16


def test_sources_and_steps_rebuild_it_and_other_settings_do_not(tmp_path, jobs_here):
    lake = photo_table(tmp_path, rows=16, classes=2)
    first = snapshot(lake).split.index.root
    jobs_here.clear()
    same = ["loader.actors=1", "seed=4", "augment=cifar", "cache.memory_bytes=1GiB", "loader.batch_size=4"]
    assert (snapshot(lake, *same).split.index.root, jobs_here) == (first, [])
    changes = [
        "snapshot.size=30",
        "snapshot.format=raw",
        "snapshot.quality=70",
        "snapshot.spread=true",
        "data.filter=id > 0",
    ]
    changes += [f"snapshot.steps=[{{_target_: tests.support.user_code.brighten, by: {by}}}]" for by in (1, 2)]
    roots = {snapshot(lake, change).split.index.root for change in changes}
    os.utime(lake / "label=0/0.parquet", (1, 1))
    assert len({first, *roots, snapshot(lake).split.index.root}) == len(changes) + 2


@pytest.mark.parametrize("spread", [False, True])
def test_an_interrupted_snapshot_is_not_whole_and_goes_on(table, jobs_here, monkeypatch, caplog, spread):
    def interrupted(engine, work, todo, **more):
        yield from (work(n, False) for n in todo[:5])
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Engine, "run_table_job", interrupted)
        snapshot(table, f"snapshot.spread={spread}")
    assert not list(Path("snapshots").glob("*/_snapshot.json"))
    with caplog.at_level(logging.INFO, "headrace"):
        resumed = snapshot(table, f"snapshot.spread={spread}")
    assert jobs_here[:7] == list(range(5, 12))
    assert "going on after 5 of 12 parts" in caplog.text
    assert_same(epoch(resumed), epoch(snapshot(table, f"snapshot.spread={spread}", "snapshot.dir=again")))


def test_a_damaged_part_is_rebuilt(table, jobs_here):
    expected, root = epoch(pipe := snapshot(table)), Path(pipe.split.index.root)
    assert json.loads((root / "_snapshot.json").read_text())["version"] == 1
    (root / "part-00003.parquet").write_bytes(b"PAR1")
    jobs_here.clear()
    assert_same(epoch(snapshot(table)), expected)
    assert jobs_here == [3]


@pytest.mark.parametrize(
    "step",
    [
        "albumentations.HorizontalFlip, p: 0.001",
        "albumentations.RandomCrop, height: 8, width: 8",
        "tests.support.user_code.noise",
        "tests.support.user_code.GlobalNoise",
    ],
)
def test_random_steps_are_refused(table, step):
    with pytest.raises(HeadraceError, match=r"snapshot\.steps: .* is random"):
        snapshot(table, f"snapshot.steps=[{{_target_: {step}}}]")


def test_bad_rows_stay_bad_and_keep_their_reason(tmp_path, jobs_here):
    lake = photo_table(tmp_path, broken={31: b"<html>"})
    with pytest.raises(HeadraceError, match=f"Bad row 1 of {lake}/label=1/0.parquet"):
        snapshot(lake)
    pipe = snapshot(lake, "data.max_bad_rows=1")
    assert 31 not in epoch(pipe)["id"]
    (bad_row,) = pipe.bad_row_log.bad_rows.values()
    assert "<html>" in bad_row.reason


def step(name, side):
    return f"{{_target_: albumentations.{name}, height: {side}, width: {side}}}"


@pytest.mark.parametrize(
    ("setting", "size"),
    [
        ("image_size=224", 256),
        ("image_size=[200,300]", 300),
        (f"augment=[{step('Resize', 290)}, {step('CenterCrop', 8)}]", 290),
        (f"val_augment=[{step('Resize', 280)}]", 280),
        ("augment=flip_cutout", 320),
    ],
)
def test_a_snapshot_is_as_large_as_the_transforms_need(tmp_path, jobs_here, setting, size):
    path = write(tmp_path / "t.parquet", {"image": [encode(np.zeros((320, 320, 3), np.uint8))] * 2, "label": [0, 1]})
    pipe = photos(path, "snapshot.enabled=true", "snapshot.format=raw", "loader.batch_size=2", setting)
    assert pq.read_table(pipe.split.index.root)["image"][0].as_py().startswith(b"P6\n%d %d\n" % (size, size))
    assert pipe.pins()["recipe"]["snapshot.size"] == size


def named_file_table(folder, cell="x.png"):
    path = write(folder / "t.parquet", {"image": [cell] * 8, "label": [0, 1] * 4})
    (folder / "x.png").write_bytes(encode(np.full((8, 8, 3), 10, np.uint8), "PNG"))
    os.utime(folder / "x.png", (1, 1))
    return path


def repaint(folder):
    (folder / "x.png").write_bytes(encode(np.full((8, 8, 3), 200, np.uint8), "PNG"))
    os.utime(folder / "x.png", (2**32, 2**32))


@pytest.mark.parametrize("cell", ["x.png", {"bytes": b"", "path": "x.png"}])
def test_a_changed_image_file_gives_a_new_snapshot(tmp_path, jobs_here, cell):
    path = named_file_table(tmp_path / "t", cell)
    assert len({photos(path, "snapshot.enabled=true").split.index.root for _ in range(2)}) == 1
    repaint(tmp_path / "t")
    assert photos(path, "snapshot.enabled=true").batch(0)["image"].mean() == pytest.approx(200, abs=2)


def test_a_snapshot_that_recorded_no_files_serves_until_they_change_and_then_only_resumes(
    tmp_path, jobs_here, monkeypatch
):
    path = named_file_table(tmp_path / "t")
    with monkeypatch.context() as patch:
        patch.setattr(Image, "files_recipe", lambda *_: {})
        old = photos(path, "snapshot.enabled=true")
    assert photos(path, "snapshot.enabled=true").split.index.root == old.split.index.root
    repaint(tmp_path / "t")
    assert build_pipeline(old.settings, epochs=1, tables=old.tables).split.index.root == old.split.index.root
    assert photos(path, "snapshot.enabled=true").batch(0)["image"].mean() == pytest.approx(200, abs=2)


@pytest.mark.parametrize("task", ["detect", "segment"])
def test_steps_may_change_the_colours_under_boxes_and_masks_but_not_move_them(tmp_path, jobs_here, task):
    row = {"image": encode(pixels(0), "PNG"), "mask": encode(np.eye(40, 48, dtype=np.uint8), "PNG")}
    row |= {"boxes": [[2, 3, 10, 20]], "label": ["a"]}
    path = write(tmp_path / "t.parquet", {name: [value] * 8 for name, value in row.items()})
    typed = [f"task={task}", "augment=none", "snapshot.enabled=true", "snapshot.format=raw"]
    plain = photos(path, *typed).batch(0)
    inverted = photos(path, *typed, "snapshot.steps=[{_target_: albumentations.InvertImg, p: 1}]").batch(0)
    assert difference(255 - inverted.pop("image"), plain.pop("image")) < 1
    assert_same(inverted, plain)
    with pytest.raises(HeadraceError, match="would move images from under their"):
        photos(path, *typed, "snapshot.steps=[{_target_: albumentations.HorizontalFlip, p: 1}]")


@pytest.mark.parametrize(
    "settings",
    [
        ["data.path=t", "task=text", "shuffle.lanes=2"],
        ["data.path=t", "task=text", "sampling.weight=w", "sampling.balance=true"],
        ["data.path=t", "task=text", "text.bucket=true"],
        ["data.path=t", "task=text", "data.refresh=true", "data.val_key=id"],
        ["data.path=t", "task=clm", "text.eos_id=3"],
        ["data.sources.a={path: t/a.parquet, weight: 3}", "data.sources.b={path: t/b.parquet, weight: 1}", "task=mlm"],
    ],
)
def test_a_snapshot_leaves_the_batches_of_any_order_as_they_are(jobs_here, tokenizer, settings):
    for name, ids in {"a": range(24), "b": range(24, 48)}.items():
        texts = [" ".join(f"w{n % 7}" for n in range(id_, id_ + 1 + id_ % 5)) for id_ in ids]
        columns = {"id": ids, "text": texts, "label": np.array(ids) % 3, "w": 1 + np.array(ids) % 2}
        write(Path(f"t/{name}.parquet"), columns, 12)
    typed = [f"text.tokenizer={tokenizer}", "text.max_length=8", "loader.batch_size=4", "data.val_fraction=0.25"]
    source, stored = (load(*settings, *typed, f"snapshot.enabled={enabled}") for enabled in (False, True))
    for step in (0, 3, source.steps_per_epoch):
        assert_same(stored.batch(step), source.batch(step))
    assert_same(stored.validation.batch(0), source.validation.batch(0))


BRIGHTNESS = {"divisor": 1}


def dimmed(image):
    return image // BRIGHTNESS["divisor"]


def test_a_snapshot_is_built_anew_when_a_value_that_its_step_uses_has_changed(table, jobs_here, monkeypatch):
    step = f"snapshot.steps=[{{_target_: {__name__}.dimmed}}]"
    before = snapshot(table, step).batch(0)["image"]
    monkeypatch.setitem(BRIGHTNESS, "divisor", 4)
    assert snapshot(table, step).batch(0)["image"].mean() == pytest.approx(before.mean() / 4, rel=0.05)
