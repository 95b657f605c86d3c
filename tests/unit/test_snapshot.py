import json
import logging
import os
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from headrace import engine
from headrace.errors import HeadraceError
from tests.support.tables import assert_same, difference, epoch, photo_table, photos, snapshot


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
    def interrupted(_, work, todo, what, **more):
        yield from (work(n, False) for n in todo[:5])
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine, "run_table_job", interrupted)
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
