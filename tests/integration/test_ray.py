"""What is particular to Ray, on a real cluster that these tests share. test_engines.py has the rest."""

import gc
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import botocore.session
import numpy as np
import psutil
import pytest
import ray

from headrace.config.compose import load_settings
from headrace.errors import HeadraceError
from headrace.kernel import library
from headrace.lake.storage import AccessDenied
from pipelines.stream.spec import StreamSpec
from tests.support.clusters import ACTOR, STORE, STREAM, titled
from tests.support.loaders import RECIPE, assert_are_steps, assert_stream_is_the_reference, drain
from tests.support.processes import alive, wait_until
from tests.support.s3 import KEY, MINIO, SECRET
from tests.support.tables import ROOT, assert_same, encode, joined, photo_table, photos, write
from train.state.run_dir import RunDir
from train.workflows.fit import train

pytestmark = pytest.mark.usefixtures("cluster")
RESIZE = "{_target_: albumentations.Resize, height: 8, width: 8}"


@pytest.mark.slow
def test_s3_is_read_once_across_epochs_and_segments(table, s3, upload, monkeypatch):
    monkeypatch.setattr("pipelines.ray_engine.StreamSpec", partial(StreamSpec, first_segment_tickets=4))
    pipe = photos(
        upload(table),
        *RECIPE,
        *s3.overrides,
        "cache.disk_bytes=0",
        "loader.actors=1",
        "loader.ticket_steps=7",
        "data.val_fraction=0",
    )
    s3.reset()
    s3.fail_reads("throttle", "cut")
    batches = drain(pipe.feed(stop_step=36))
    assert s3.bytes_read() < 1.2 * sum(path.stat().st_size for path in table.rglob("*.parquet"))
    assert_stream_is_the_reference(
        batches, photos(table, *RECIPE, "data.val_fraction=0"), pipe.step_range(stop_step=36)
    )


def test_a_dataset_has_a_row_for_each_sample_from_one_quiet_pool(table):
    pipe = photos(table, *RECIPE, "loader.actors=2", "loader.ticket_steps=3")
    splits = pipe.dataset(world_size=2, start_step=5).streaming_split(2)
    with ThreadPoolExecutor(2) as pool:
        for rank, batches in enumerate(pool.map(lambda split: list(split.iter_batches(batch_size=4)), splits)):
            assert len(batches) == 3 * pipe.steps_per_epoch - 5
            for step, batch in enumerate(batches, 5):
                assert_same(batch, pipe.batch(step, rank, 2))


@pytest.mark.slow
def test_bad_rows_stop_training_are_reported_and_a_resume_may_raise_the_cap(tmp_path, s3, upload, caplog):
    url = upload(photo_table(tmp_path / "lake", broken={33: b"<html>", 70: None, 115: b"junk"}))
    typed = [
        f"data.path={url}",
        f"run.dir={url}-run",
        *s3.overrides,
        "image_size=16",
        "loader.batch_size=8",
        "train.epochs=2",
    ]
    typed += ["shuffle.enabled=false", "data.filter=id < 104", "data.val_filter=id >= 107", "train.checkpoint_every=2"]

    def run(*overrides):
        settings = load_settings([*typed, "loader.actors=1", *overrides])
        return train(settings, RunDir(settings), lambda event: None)

    with pytest.raises(
        HeadraceError, match=r"^Bad row 10 of s3://.*label=2/0.parquet.*That makes 2, and data.max_bad_rows=1"
    ):
        run("data.max_bad_rows=1")
    found = run("data.max_bad_rows=3", "scale.workers=2")
    assert (found["resumed_from_step"], found["steps"], found["val_rows"]) == (8, 26, 12)
    assert (found["rows"]["replaced"], found["rows"]["masked_in_validation"]) == (2, 1)
    report = [json.loads(line) for line in s3.fs.cat(f"{url}-run/bad_rows.jsonl").splitlines()]
    assert [(fault["split"], fault["row"]) for fault in report] == [
        ("training", 3),
        ("training", 10),
        ("validation", 25),
    ]
    logs = ray._private.worker._global_node.get_session_dir_path()
    assert not [path for path in Path(logs).rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]
    assert SECRET not in caplog.text


@pytest.mark.slow
def test_a_stall_is_named_and_ends_the_wait_but_the_start_of_the_pool_is_no_stall(table, tmp_path):
    tally, sleeping = tmp_path / "tally", "{_target_: tests.support.user_code.sleep, seconds: 100}"
    stalling = f"augment=[{{_target_: tests.support.user_code.tally, path: {tally}}}, {sleeping}]"
    feed = photos(table, stalling, "loader.timeout_seconds=6", "loader.actors=1").feed(stop_step=1)
    tally.write_bytes(b"")
    with pytest.raises(HeadraceError, match=r"Rank 0 has waited .* step 0: .* is slow, stuck .*timeout_seconds=6\."):
        next(feed.batches())
    assert tally.read_bytes() == b"."


@pytest.mark.release
def test_ranks_may_go_back_and_a_slow_one_holds_the_pool_back(table, tmp_path):
    counting = f"augment=[{{_target_: tests.support.user_code.tally, path: {tmp_path}/tally}}, {RESIZE}]"
    pipe = photos(table, counting, "train.epochs=200", "loader.ticket_steps=2", "loader.timeout_seconds=20")
    feed = pipe.feed(world_size=2)
    with pytest.raises(HeadraceError, match=r"Rank 0 has waited \d+ s .*: rank 1 is not taking its batches"):
        list(feed.batches(0))
    assert (tmp_path / "tally").stat().st_size < 50 * 8
    for start_step in (21, 5):
        for step, *batches in zip(range(start_step, 30), *(feed.batches(r, start_step) for r in (0, 1)), strict=False):
            assert_same(joined(batches), pipe.batch(step))


@pytest.mark.release
def test_a_validation_feed_runs_while_a_training_feed_holds_every_cpu(table, caplog):
    cpus = int(ray.cluster_resources()["CPU"])
    training = photos(table, *RECIPE, "train.epochs=500", "loader.cpus_per_actor=1", f"loader.actors={cpus}")
    next(holding := training.feed().batches())
    pipe = photos(table, *RECIPE, "loader.actors=1").validation
    with caplog.at_level("INFO", "headrace"):
        assert_same(next(pipe.feed(stop_step=1).batches()), pipe.batch(0))
    assert "so it shares them" in caplog.text
    holding.close()


@pytest.mark.slow
def test_a_feed_that_is_dropped_takes_its_actors_with_it(table, request):
    """It is dropped while its next block is being fetched, and the garbage collector gives no help."""

    def started():
        children = psutil.Process().children(recursive=True)
        return {process for title in (STORE, STREAM, ACTOR, "ray::Dispatcher") for process in titled(title, children)}

    gc.disable()
    request.addfinalizer(gc.enable)
    before, slow = started(), "augment=[{_target_: tests.support.user_code.sleep, seconds: 0.2}]"
    batches = photos(table, slow, "train.epochs=500", "loader.actors=1", "loader.ticket_steps=1").feed().batches()
    next(batches)
    own = started() - before
    assert len(own) == 4
    del batches
    wait_until(lambda: not alive(own), seconds=30)


@pytest.mark.release
def test_a_feed_lives_on_in_a_rank_after_the_driver_has_dropped_it(table):
    pipe = photos(table, "loader.actors=1")
    take = ray.remote(num_cpus=0)(lambda feed: [next(feed.batches(0, step)) for step in (3, 1)])
    for step, batch in zip((3, 1), ray.get(take.remote(pipe.feed())), strict=True):
        assert_same(batch, pipe.batch(step))


@pytest.mark.release
@pytest.mark.skipif(not MINIO, reason="moto enforces no policy")
def test_a_whole_run_needs_no_right_outside_its_prefix(table, s3, upload):
    """The policy is that of docs/clusters.md."""
    prefix = upload(table).removeprefix("s3://lake/")
    policy = re.search(r"```json\n(.*?)```", (ROOT / "docs/clusters.md").read_text(), re.DOTALL)[1]
    policy = policy.replace("photos", prefix).replace("runs", f"{prefix}-runs")
    options = {"endpoint_url": s3.direct_url, "aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    sts = botocore.session.get_session().create_client("sts", "us-east-1", **options)
    role = {"RoleArn": "arn:minio:iam:::role/unused", "RoleSessionName": "run"}
    given = sts.assume_role(**role, Policy=json.dumps(json.loads(policy)))["Credentials"]
    options = {"key": given["AccessKeyId"], "secret": given["SecretAccessKey"], "token": given["SessionToken"]}
    typed = [f"storage.options.{k}='{v}'" for k, v in (options | {"endpoint_url": s3.direct_url}).items()]
    typed += [f"data.path=s3://lake/{prefix}", "image_size=8", "loader.batch_size=8", "data.val_fraction=0.2"]
    typed += ["snapshot.enabled=true", f"snapshot.dir=s3://lake/{prefix}-runs/snapshots", "loader.actors=1"]

    def run(folder, epochs):
        settings = load_settings([*typed, f"run.dir=s3://lake/{folder}", f"train.epochs={epochs}"])
        return train(settings, RunDir(settings), lambda event: None)

    with pytest.raises(AccessDenied):
        run("elsewhere", 1)
    steps = run(f"{prefix}-runs/first", 1)["steps"]
    assert run(f"{prefix}-runs/first", 2)["resumed_from_step"] == steps > 0


@pytest.mark.slow
@pytest.mark.skipif(not library.find(), reason="the kernel is not built")
def test_actors_share_the_entry_points_of_jpegs_which_change_no_batch(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (16, 240, 320, 3), np.uint8)
    table = write(tmp_path / "t.parquet", {"image": list(map(encode, noise)), "label": [0, 1] * 8}, 5)
    pipe = photos(table, "train.epochs=4", "loader.actors=2", "loader.ticket_steps=1")
    feed = pipe.feed()
    assert_are_steps(list(feed.batches()), pipe, range(8))
    files = (
        path
        for each in titled(STORE, psutil.Process().children(True))
        for path in Path(f"/proc/{each.pid}/fd").glob("*")
    )
    hints = [path.read_bytes() for path in files if "headrace-hints" in os.path.realpath(path)]
    assert hints and np.frombuffer(hints[0], np.uint8).reshape(16, -1).any(axis=1).all()
