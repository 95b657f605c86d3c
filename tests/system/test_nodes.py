"""Placement, caching and the checks before training, on real nodes."""

import os
import re
import shutil
import signal
import time
from contextlib import closing, suppress
from pathlib import Path
from urllib.request import Request, urlopen

import numpy as np
import pytest

from tests.support.clusters import ACTOR, STORE, Nodes, Run
from tests.support.processes import command, start
from tests.support.runs import result
from tests.support.tables import ROOT, write

pytestmark = pytest.mark.release


def on(nodes, module, *overrides, **options):
    return command(module, f"ray.address={nodes.address}", "bench.model=false", *overrides, env=os.environ, **options)


def test_three_stores_hold_a_table_that_none_could_and_read_it_once(running_nodes, tmp_path, s3, upload):
    running_nodes.resize(cpu=3, trainers=0)
    content = np.random.default_rng(0).bytes
    table = write(
        tmp_path / "lake/0.parquet", {"blob": [content(1000) for _ in range(3000)]}, 50, write_statistics=False
    )
    size, in_memory = table.stat().st_size, 3000 * (1000 + 8)
    lake = [f"data.path={upload(table.parent)}", *s3.overrides, "task=raw", "data.keep=[blob]", "cache.disk_bytes=0"]
    lake += [f"cache.memory_bytes={int(in_memory / 2.5)}", "shuffle.window_rows=500", "loader.batch_size=50"]
    on(running_nodes, "app.bench", *lake, "train.epochs=2", "run.dir=two")
    store = result(Path("two"))["store"]
    assert store["loaded_bytes"] == store["held_bytes"] == pytest.approx(in_memory, rel=0.01)
    assert s3.bytes_read() < 1.1 * size
    assert 0.5 * in_memory < store["sent_bytes"] / 2 < 1.1 * in_memory


def test_with_lanes_each_node_reads_its_own_rows_and_none_crosses_nodes(running_nodes, tmp_path, s3, upload):
    running_nodes.resize(cpu=2, trainers=2)
    content = np.random.default_rng(0).bytes
    table = write(tmp_path / "lake/0.parquet", {"x": [content(1000) for _ in range(3000)]}, 50, write_statistics=False)
    lake = [f"data.path={upload(table.parent)}", *s3.overrides, "task=raw", "data.keep=[x]", "cache.disk_bytes=0"]
    lake += ["shuffle.lanes=2", "scale.workers=2", "shuffle.window_rows=500", "loader.batch_size=50"]
    on(running_nodes, "app.bench", *lake, "train.epochs=2", "run.dir=out")
    assert s3.bytes_read() < 1.1 * table.stat().st_size
    assert result(Path("out"))["store"]["sent_bytes"] < 0.1 * table.stat().st_size


def test_only_the_used_tokens_of_a_long_document_cross_nodes(running_nodes, tmp_path):
    running_nodes.resize(cpu=2, trainers=0)
    table = write(tmp_path / "lake/0.parquet", {"text": [np.arange(20_000, dtype=np.int32)] * 8}, 1)
    typed = [f"data.path={table}", "task=clm", "text.max_length=256", "loader.batch_size=8", "loader.ticket_steps=1"]
    on(running_nodes, "app.bench", *typed, "train.epochs=1", "run.dir=out")
    assert 0 < result(Path("out"))["store"]["sent_bytes"] < 8 * 20_000 * 4


def test_a_gpu_that_ray_counts_and_torch_cannot_use_is_named_at_once(running_nodes, monkeypatch):
    running_nodes.resize(cpu=1, trainers=0)
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "99")
        running_nodes.add(trains=True, num_gpus=1)
    output = on(running_nodes, "app.train", status=1)
    running_nodes.resize(cpu=1, trainers=0)
    assert re.search(r"error: Node .* has a GPU that Torch .* cannot use.*gpus_per_worker=0", output)
    assert "Lost a rank" not in output


def test_the_pool_may_share_the_trainers_nodes(running_nodes, run, unbroken_alone):
    nodes = running_nodes
    nodes.resize(cpu=1, trainers=1)
    run.hold_at(40).start(nodes, "scale.workers=1", "loader.on_trainer_nodes=true", "loader.actors=3").run_to(40)
    run.wait_for(lambda: nodes.processes(ACTOR, nodes.trainers) and nodes.processes(STORE, nodes.trainers), seconds=60)
    run.finish().assert_as(unbroken_alone)


def test_a_users_modules_and_relative_paths_reach_the_workers(running_nodes, rows):
    running_nodes.resize(cpu=1, trainers=1)
    shutil.copytree(rows, "lake")
    Path("mine/nets").mkdir(parents=True)
    Path("mine/my_steps.py").write_text("def invert(image):\n    import my_helper\n    return my_helper.TOP - image\n")
    Path("mine/my_helper.py").write_text("TOP = 255\n")
    Path("mine/nets/__init__.py").write_text("from tests.support.user_code import linear_model as build\n")
    typed = [
        "data.path=lake",
        "augment=[{_target_: my_steps.invert}, {_target_: albumentations.Resize, height: 8, width: 8}]",
    ]
    on(
        running_nodes,
        "app.train",
        *typed,
        "model._target_=nets.build",
        "snapshot.enabled=true",
        "train.epochs=1",
        "run.dir=out",
        "-cd",
        "mine",
    )
    assert result(Path("out"))["steps"] == 4


@pytest.mark.parametrize(
    ("module", "typed", "message"),
    [
        ("app.bench", "data.path=/proc/self/cwd/lake", r"does not see /proc/self/cwd/lake/.* \(data.path\)"),
        ("app.train", "run.dir=/proc/self/cwd/out", r"does not see run.dir=/proc/self/cwd/out\. Put it on S3"),
        ("app.snapshot", "snapshot.dir=/proc/self/cwd/out", r"does not see snapshot.dir=/proc/self/cwd/out\."),
    ],
    ids=["data", "run.dir", "snapshot.dir"],
)
def test_a_path_that_a_node_does_not_see_is_refused(running_nodes, rows, module, typed, message):
    """/proc/self/cwd is another folder for the driver than for the workers."""
    running_nodes.resize(cpu=1, trainers=1)
    shutil.copytree(rows, "lake")
    assert re.search(rf"error: Node 127.0.0.1 \(\w+\) {message}", on(running_nodes, module, typed, status=1))


def test_a_node_with_other_code_is_refused_at_the_start_and_left_out_later(running_nodes, run, tmp_path, monkeypatch):
    nodes = running_nodes
    nodes.resize(cpu=1, trainers=1)
    run.hold_at(3).start(nodes, "scale.workers=1").run_to(3)
    (found := tmp_path / "old/simplejpeg-0.1.dist-info").mkdir(parents=True)
    (found / "METADATA").write_text("Name: simplejpeg\nVersion: 0.1\n")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(found.parent)
        nodes.add(trains=False)
    run.wait_for(lambda: "Leaving a node out of the pool" in run.output)
    run.finish()
    assert "runs other code: simplejpeg is 0.1 there" in on(nodes, "app.bench", status=1)
    nodes.resize(cpu=1, trainers=1)


def test_a_search_on_several_nodes_picks_the_better_of_two_candidates(running_nodes):
    running_nodes.resize(cpu=1, trainers=1)
    typed = ["optimizer.lr=0,0.003", "train.epochs=1", "model.args.width=8", "logging.tensorboard=false"]
    assert "Best overrides: optimizer.lr=0.003" in on(running_nodes, "app.tune", *typed, "run.dir=out")
    scores = {trial["values"]["optimizer.lr"]: trial["score"] for trial in result(Path("out"))["trials"]}
    assert scores["0"] < 0.3 and scores["0.003"] > 0.6


def test_one_command_starts_a_cluster_that_another_shell_can_use(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    cluster = start("app.cluster", "cluster.port=0", "cluster.trainer_nodes=0")
    try:
        assert any("Up: a head, 2 CPU node(s)" in line for line in cluster.stdout)
        address = cluster.stdout.readline().split()[-1]
        assert "with 2 actors" in command("app.bench", address, "train.epochs=1", "bench.model=false")
    finally:
        cluster.send_signal(signal.SIGINT)
        cluster.communicate(timeout=60)


@pytest.mark.skipif(os.geteuid() != 0, reason="its PID namespace needs root")
def test_an_autoscaler_is_asked_for_the_ranks_and_the_pool(rows, tmp_path, unbroken_alone):
    alone = ["unshare", "--pid", "--mount-proc", "--kill-child"]
    assert "with 2 CPU ranks" in command("tests.support.autoscaled", tmp_path, rows, prefix=alone, cwd=ROOT)
    Run(tmp_path, rows).assert_as(unbroken_alone, same_weights=False)


def test_throughput_waiting_and_cache_hits_are_among_rays_metrics(run, monkeypatch):
    def counters():
        url = f"http://127.0.0.1:{cluster.cpu[0].metrics_export_port}/metrics"
        token = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
        with suppress(OSError), urlopen(Request(url, headers=token), timeout=10) as page:
            found = re.findall(r"^ray_headrace_(\w+)_total\{.*\} (\S+)$", page.read().decode(), re.MULTILINE)
            return {name: float(value) for name, value in found}
        return {}

    monkeypatch.setenv("RAY_enable_metrics_collection", "1")
    with closing(Nodes()) as cluster:
        cluster.resize(cpu=1, trainers=0)
        run.hold_at(70).start(cluster, "scale.workers=1").run_to(70)
        run.wait_for(lambda: time.sleep(1) or (len(now := counters()) == 4 and now["samples"] >= 70 * 8), seconds=90)
        assert counters()["cache_needed_bytes"] >= counters()["cache_missed_bytes"] > 0
        run.finish()
