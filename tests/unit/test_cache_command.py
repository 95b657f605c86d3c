"""`headrace cache` lists and prunes what Headrace wrote, and nothing else."""

import os
import time
from pathlib import Path

import pytest

from app import cache
from headrace.config.compose import load_settings
from headrace.errors import HeadraceError
from headrace.lake import folder_lock
from headrace.lake.storage import Storage
from tests.support.tables import assert_same, snapshot


@pytest.fixture
def run(capsys):
    def run(*overrides):
        cache.main(load_settings(["cache.dir=cache", *overrides]))
        return capsys.readouterr().out

    return run


def files():
    return {path for path in Path().rglob("*") if path.is_file() and not path.name.endswith("lock")}


def age(*paths):
    for path in paths:
        os.utime(path, (time.time() - 10 * 24 * 3600,) * 2)


def test_it_lists_and_then_prunes_only_its_own_files(table, jobs_here, run):
    settings = load_settings(["cache.dir=cache"])
    disk = Storage(settings.storage, settings.cache).cache
    disk.put("old", b"1")
    age(disk.entries()[0][0])
    disk.put("new", b"2")
    old, new = (Path(snapshot(table, f"snapshot.size={size}").split.index.root) for size in (16, 20))
    age(*old.iterdir())
    others = [disk.folder / "mine.entry", "cache/mine", new / "notes.txt", old.parent / "mine/part-00000.parquet"]
    others += [old.parent / ("a" * 20) / "part-0.parquet", old.parent / ("b" * 20)]
    for path in map(Path, others):
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")

    before, said = files(), run()
    assert files() == before and ": 2 entries" in said and said.count(f"120 rows of {table}") == 2
    run("prune.cache=true", "prune.snapshots=true", "prune.older_than_days=5")
    assert (disk.get("old"), disk.get("new"), old.exists(), (new / "_snapshot.json").exists()) == (
        None,
        b"2",
        False,
        True,
    )
    run("prune.cache=true", "prune.snapshots=true")
    assert {path.absolute() for path in files()} == {Path(path).absolute() for path in others}


def test_a_snapshot_on_s3_is_removed_and_built_again(table, jobs_here, run, s3):
    where = ["snapshot.dir=s3://lake/to-prune", *s3.overrides]
    batch = snapshot(table, *where).batch(0)
    assert ": removed" in run(*where, "prune.snapshots=true")
    assert s3.fs.find("lake/to-prune") == []
    assert_same(snapshot(table, *where).batch(0), batch)


def test_a_snapshot_that_is_being_built_stays_and_an_age_alone_is_refused(table, jobs_here, run):
    pipe, _ = snapshot(table), snapshot(table, "snapshot.size=20")
    with folder_lock.locked(pipe.storage, pipe.split.index.root, ""), pytest.raises(HeadraceError, match="in use"):
        run("prune.snapshots=true")
    assert "120 rows" in run() and run().count("120 rows") == 1
    with pytest.raises(HeadraceError, match=r"needs prune\.cache=true"):
        run("prune.older_than_days=3")


@pytest.mark.parametrize("selection", ["data.path=photos", "snapshot.size=20"])
def test_pruning_refuses_what_looks_like_a_selection(table, jobs_here, run, selection):
    snapshot(table)
    before = files()
    with pytest.raises(HeadraceError, match=f"{selection.partition('=')[0]} would not limit it"):
        run("prune.snapshots=true", selection)
    assert files() == before


def test_pruning_follows_no_link_and_leaves_an_empty_folder(table, jobs_here, run):
    built = Path(snapshot(table).split.index.root)
    (built / "mine").mkdir()
    (elsewhere := Path("elsewhere").absolute()).mkdir()
    (elsewhere / "part-00000.parquet").write_text("mine")
    (built.parent / ("a" * 20)).symlink_to(elsewhere)
    assert run("prune.snapshots=true").count(": removed") == 1
    assert (elsewhere / "part-00000.parquet").exists() and (built / "mine").is_dir()
