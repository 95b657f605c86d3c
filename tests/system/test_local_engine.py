"""The commands with `engine=local`, by themselves and under torchrun."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support.clusters import Run
from tests.support.processes import TORCHRUN, alive, command, start, wait_until
from tests.support.runs import result
from tests.support.tables import ROOT, photo_table

TWO_RANKS = [*TORCHRUN, "--nproc-per-node=2", "-m"]


@pytest.fixture
def no_ray(tmp_path):
    """An environment in which importing Ray fails."""
    (tmp_path / "absent").mkdir()
    (tmp_path / "absent/ray.py").write_text("raise ModuleNotFoundError('ray')")
    return os.environ | {"PYTHONPATH": f"{tmp_path}/absent{os.pathsep}{ROOT}", "GLOO_SOCKET_IFNAME": "lo"}


def start_run(run, *launcher, env):
    with (run.folder / "output").open("w") as output:
        run.process = start(*launcher, "app.train", *run.typed, "engine=local", env=env, stdout=output)
    return run


@pytest.fixture(scope="module")
def unbroken_pair(rows, tmp_path_factory):
    return Run(tmp_path_factory.mktemp("pair"), rows, "scale.workers=2").start(None, "engine=local").finish()


def test_one_rank_trains_to_the_weights_of_the_bare_loop(rows, tmp_path, unbroken_alone, no_ray):
    run = start_run(Run(tmp_path, rows), env=no_ray).finish()
    run.assert_as(unbroken_alone)
    assert result(run.dir) == result(unbroken_alone.dir)


@pytest.mark.faults
def test_a_run_goes_from_torchrun_to_ray_and_back_with_the_same_weights(run, unbroken_pair, no_ray):
    start_run(run.hold_at(24), *TWO_RANKS, env=no_ray).run_to(24)
    processes = psutil.Process(run.process.pid).children(recursive=True)
    time.sleep(2)  # for a heartbeat, which tells rank 0 that there is training to save
    run.process.send_signal(signal.SIGTERM)
    time.sleep(3)  # for the request to reach the held rank, which would otherwise race it to the end of the run
    run.hold_at(-1).process.wait(60)
    assert "Stopped by SIGTERM, with a checkpoint at step" in run.output
    wait_until(lambda: not alive(processes), seconds=10)

    run.hold_at(80).start(None, "loader.actors=1").run_to(80)
    processes = psutil.Process(run.process.pid).children(recursive=True)
    run.process.kill()
    wait_until(lambda: not alive(processes))

    assert "from step 77" in start_run(run.hold_at(-1), env=no_ray).finish().output
    run.assert_as(unbroken_pair)


@pytest.mark.faults
@pytest.mark.release
@pytest.mark.parametrize("victim", ["rank 0", "rank 1", "Ctrl-C"])
def test_a_lost_rank_ends_the_run_and_leaves_nothing(run, victim, unbroken_pair, no_ray):
    start_run(run.hold_at(24), env=no_ray).run_to(24)
    processes = psutil.Process(run.process.pid).children(recursive=True)
    if victim == "rank 1":
        next(child for child in processes if "train.launch.local" in child.cmdline()).kill()
        assert "error: Lost a rank" in run.wait(1, 60).output
    else:
        os.kill(run.process.pid, signal.SIGINT if victim == "Ctrl-C" else signal.SIGKILL)
        if victim == "Ctrl-C":  # the held rank cannot save, so it takes a second
            run.wait_for(lambda: "Press Ctrl-C again" in run.output)
            os.kill(run.process.pid, signal.SIGINT)
        run.wait(130 if victim == "Ctrl-C" else -9, 60)
    assert "Traceback" not in run.output
    wait_until(lambda: not alive(processes), seconds=10)
    start_run(run.hold_at(-1), env=no_ray).finish().assert_as(unbroken_pair)


def test_bad_rows_count_across_ranks_and_end_the_run_with_one_message(tmp_path, no_ray):
    lake = photo_table(tmp_path / "lake", broken={33: b"<html>", 70: None})  # one for each rank
    typed = [f"data.path={lake}", "image_size=16", "loader.batch_size=8", "shuffle.enabled=false", "run.dir=out"]
    output = command(
        *TWO_RANKS, "headrace", "train", "engine=local", *typed, "data.max_bad_rows=1", env=no_ray, status=1
    )
    assert output.count("That makes 2, and data.max_bad_rows=1") == 1
    assert [json.loads(line)["row_id"] for line in Path("out/bad_rows.jsonl").read_text().splitlines()] == [33, 70]


@pytest.mark.parametrize("launcher", [[], pytest.param(TWO_RANKS, marks=pytest.mark.release, id="torchrun")])
def test_the_other_commands_need_no_ray(table, launcher, no_ray):
    typed = ["engine=local", f"data.path={table}", "image_size=16", "loader.batch_size=8", "data.val_fraction=0.2"]

    def headrace(name, *more):
        return command(*launcher, "headrace", name, *typed, *more, env=no_ray)

    assert headrace("describe", "describe.scan=true").count("Bad rows: 0 of 120") == 1
    assert "snapshot" in headrace("snapshot", "snapshot.dir=snapshots").lower()
    assert len(list(Path("snapshots").rglob("*.parquet"))) > 1
    assert headrace("bench", "train.epochs=2").count("sets the pace") == 1
    headrace("train", "train.epochs=1", "run.dir=out")
    assert f"accuracy {result(Path('out'))['val_accuracy']:.4f}" in headrace("evaluate", "model.init_from=out/model.pt")


@pytest.mark.release
def test_ray_under_torchrun_is_refused():
    assert "Set engine=local" in command(*TWO_RANKS, "app.train", status=1)


@pytest.mark.release
def test_the_slurm_script_trains_two_ranks(tmp_path, no_ray):
    """With stand-ins for Slurm's two programs, which is as near to Slurm as this suite gets."""
    for name, text in {"scontrol": "echo 127.0.0.1", "srun": 'shift 2; exec "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "a", "SLURM_JOB_NUM_NODES": "1", "SLURM_CPUS_PER_TASK": "2"}
    env = (
        no_ray | job | {"RANKS_PER_NODE": "2", "HEADRACE_VENV": sys.prefix, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    )
    done = subprocess.run(
        [ROOT / "cluster/slurm.sbatch", "train.max_steps=3"], env=env, capture_output=True, text=True, check=False
    )
    assert "with 2 CPU ranks" in done.stdout, done.stderr
    assert result(Path("runs/slurm-7"))["steps"] == 3


@pytest.mark.faults
@pytest.mark.parametrize("engine", ["local", pytest.param("ray", marks=pytest.mark.release)])
def test_ctrl_c_saves_a_checkpoint_and_a_second_one_leaves_at_once(run, engine):
    run.hold_at(4).start(None, f"engine={engine}").run_to(4)
    time.sleep(2)
    os.killpg(run.process.pid, signal.SIGINT)
    run.wait_for(lambda: "Press Ctrl-C again" in run.output)
    time.sleep(2)  # for the request to reach the held rank
    assert run.hold_at(-1).process.wait(60) == 130
    assert "Interrupted, with a checkpoint at step" in run.output

    run.hold_at(24).start(None, f"engine={engine}").run_to(24)
    processes = psutil.Process(run.process.pid).children(recursive=True)
    time.sleep(2)
    for _ in range(2):
        os.killpg(run.process.pid, signal.SIGINT)
        time.sleep(0.5)
    assert run.process.wait(15) == 130
    wait_until(lambda: not alive(processes), seconds=10)
