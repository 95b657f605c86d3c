"""Each fault strikes a real run on several nodes, which must end as the unbroken run did. See `make test-faults`."""

import os
import re
import signal
import time

import pytest

from tests.support.clusters import ACTOR, RANK, STORE, STREAM, Run
from tests.support.processes import alive, wait_until
from tests.support.runs import result

pytestmark = pytest.mark.faults
release = pytest.mark.release


def test_an_actor_a_store_and_the_stream_die_in_one_run(running_nodes, run, unbroken_alone):
    nodes = running_nodes
    nodes.resize(cpu=2, trainers=1)
    run.hold_at(10).start(nodes, "scale.workers=1").run_to(10)
    run.wait_for(lambda: len(nodes.processes(ACTOR)) == 2)  # the first actor does not wait for the second
    for title in (ACTOR, STORE):
        assert [len(nodes.processes(title, [node])) for node in nodes.cpu + nodes.trainers] == [1, 1, 0]
    assert len(nodes.processes(RANK, nodes.trainers)) == 1
    nodes.processes(ACTOR)[0].kill()
    run.wait_for(lambda: "An actor of the pool died" in run.output)
    for step, title in [(30, STORE), (85, STREAM)]:
        run.run_to(step)
        nodes.processes(title)[0].kill()
    run.finish().assert_as(unbroken_alone)
    assert "Traceback" not in run.output


@release
def test_a_cpu_node_dies_and_another_joins(unbroken, nodes, run):
    run.hold_at(20).start(nodes).run_to(20)
    nodes.kill(nodes.cpu[0])
    run.run_to(60)
    assert re.search(r"Lost node .*; going on with 1 actor\(s\) on 1 node", run.output)
    new = nodes.add(trains=False)
    run.wait_for(lambda: "going on with 2 actor(s) on 2 node(s)" in run.output)
    run.run_to(80)
    assert [len(nodes.processes(title, [new])) for title in (ACTOR, STORE)] == [1, 1]
    run.finish().assert_as(unbroken)


@release
def test_a_rank_dies_and_then_a_trainers_node_for_which_the_run_waits(unbroken, nodes, run):
    run.hold_at(40).start(nodes).run_to(40)
    nodes.processes(RANK)[-1].kill()
    run.run_to(80)
    assert "Lost a rank; restarting from step 35" in run.output
    nodes.kill(nodes.trainers[0])
    run.hold_at(-1).wait_for(lambda: "for room for 2 rank(s)" in run.output)
    nodes.add(trains=True)
    run.finish().assert_as(unbroken)


@release
def test_the_driver_dies_and_then_dies_again_while_a_checkpoint_is_written(unbroken, nodes, run):
    run.typed += ["+task.objective.ballast=10_000_000", "train.checkpoint_every=20"]
    run.hold_at(35).start(nodes).run_to(35)
    run.process.kill()
    wait_until(lambda: not nodes.processes(RANK) and not nodes.processes(STORE))

    run.hold_at(79).start(nodes).run_to(79)
    assert "from step 30" in run.output
    ranks, drafts = nodes.processes(RANK), lambda: list((run.dir / "checkpoints").glob(".step-*80.pt*"))
    run.hold_at(-1)
    while not drafts():
        assert not (run.dir / "checkpoints/step-000000080.pt").exists()
    for process in [*ranks, run.process]:
        process.kill()
    assert drafts()

    run.start(nodes).finish().assert_as(unbroken)
    assert result(run.dir)["resumed_from_step"] == 60
    assert not drafts()


@release
def test_s3_is_away_for_20_seconds(unbroken, nodes, run, rows, s3, upload):
    lake = [f"data.path={upload(rows)}", *s3.overrides, "cache.disk_bytes=0", "cache.memory_bytes=80kB"]
    run.hold_at(20).start(nodes, *lake).run_to(20)
    back_at = time.monotonic() + 20
    s3.fault = lambda request: "drop" if time.monotonic() < back_at else None
    run.finish().assert_as(unbroken)
    assert "Retry 6 of 8" in run.output


@release
def test_sigterm_saves_the_step_reached_and_two_ranks_resume_as_four_and_as_one(unbroken, nodes, run):
    run.hold_at(39).start(nodes, "train.checkpoint_every=1000").run_to(39)
    run.process.terminate()
    time.sleep(3)
    assert "Stopped by SIGTERM, with a checkpoint at step 40." in run.finish(status=143).output
    assert "from step 40" in run.start(nodes, "train.max_steps=71", "scale.workers=4").finish().output
    run.start(nodes, "scale.workers=1").finish().assert_as(unbroken, same_weights=False)


@release
def test_sigterm_to_a_whole_local_run_just_before_its_validation(run, unbroken_alone):
    run.hold_at(29).start(None, "scale.workers=1").run_to(29)
    os.killpg(run.process.pid, signal.SIGTERM)
    time.sleep(3)
    assert "with a checkpoint at step 30." in run.finish(status=143).output
    assert not (run.dir / "best.pt").exists()
    run.typed.append("scale.workers=1")
    run.in_process().assert_as(unbroken_alone)


@release
def test_a_stuck_rank_is_named_and_ends_the_run(nodes, run):
    run.hold_at(5, rank=1).start(nodes, "loader.timeout_seconds=40").wait(status=1)
    assert re.search(r"stood still for 40 s: rank 1 is in \w+ \(.*\)\. If", run.output)


@release
def test_a_rank_that_dies_again_and_again_ends_the_run(nodes, run):
    model = ["model._target_=tests.support.user_code.fatal_model", "model.args={}", "scale.max_restarts=1"]
    run.start(nodes, *model, "scale.workers=1").wait(status=1)
    assert "Lost a rank 2 time(s) since step 0, and scale.max_restarts=1" in run.output


@release
def test_each_trainer_node_has_a_stream_and_lanes_and_a_fault_restarts_only_its_own(nodes, run, rows, tmp_path):
    run.hold_at(10).start(nodes, "shuffle.lanes=2").run_to(10)
    (struck,), (spared,) = (nodes.processes(STREAM, [node]) for node in nodes.trainers)
    actors = nodes.processes(ACTOR)
    struck.kill()
    run.run_to(70)
    assert len(alive([spared, *actors])) == 2 and "restarting the stream of rank(s)" in run.output
    run.finish().assert_as(Run(tmp_path / "alone", rows, "shuffle.lanes=2").in_process(), same_weights=False)
