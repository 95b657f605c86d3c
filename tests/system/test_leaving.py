"""How processes end: a script with an open iterator, and the ranks of a run."""

import os
import subprocess
import sys

import pytest

from tests.support.processes import TORCHRUN, command
from tests.support.tables import ROOT, photo_table

ENDLESS = """
import logging, sys, torch, headrace

def forever(loader):
    while True:
        yield from loader

typed = [*sys.argv[1:], "image_size=112", "loader.batch_size=8", "shuffle.window_rows=10", "cache.memory_bytes=60kB"]
logging.disable()  # so small a window mixes poorly
pipes = [headrace.load(*typed), headrace.load(*typed, batch_steps=[lambda batch: batch])]
logging.disable(logging.NOTSET)
streams = [forever(pipe.loader(workers=1)) for pipe in pipes]
for stream in streams:
    next(stream)
torch.optim.AdamW(torch.nn.Linear(1, 1).parameters())  # which imports Dynamo, and so changes the order of the exit
print("running", flush=True)
input()
for stream in streams:
    next(stream), next(stream)
"""


def test_a_script_with_open_iterators_ends_quietly_while_its_storage_hangs(table, s3, upload):
    typed = [f"data.path={upload(table)}", *s3.overrides, "cache.disk_bytes=0", "storage.timeout_seconds=600"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    script = subprocess.Popen([sys.executable, "-c", ENDLESS, *typed, "loader.ticket_steps=2"], text=True, **pipes)
    try:
        assert script.stdout.readline() == "running\n", script.stderr.read()
        s3.delay_seconds = 600
        assert (script.communicate("\n", timeout=120), script.returncode) == (("", ""), 0)
    finally:
        script.kill()


ON_THREADS = """
import sys, threading, time, headrace

def forever(loader):
    while True:
        yield from loader

def drain(stream):
    for _ in stream:
        pass

pipe = headrace.load(sys.argv[1], "image_size=16", "loader.batch_size=8")
streams = [forever(pipe.loader(workers=1)) for _ in range(3)]
for stream in streams:
    next(stream)
threading.Thread(target=drain, args=streams[:1], name="fetches ahead", daemon=True).start()
threading.Thread(target=drain, args=streams[1:2], name="trains").start()
threading.Thread(target=time.sleep, args=[1]).start()
time.kept = [streams.pop(), *sys.modules.values()]  # so that this loop is closed after the modules have been emptied
"""


@pytest.mark.slow
def test_at_exit_only_a_thread_that_python_waits_for_hears_that_its_loop_has_ended(table):
    argv = [sys.executable, "-c", ON_THREADS, f"data.path={table}"]
    errors = subprocess.run(argv, capture_output=True, text=True, timeout=120, check=True).stderr
    assert [line for line in errors.splitlines() if line.startswith("Exception")] == ["Exception in thread trains:"]
    assert errors.endswith("Have it join the thread that trains.\n")


NOTES_THE_END = """
from torch.distributed import distributed_c10d as c10d

def noting(group, update=c10d._update_default_pg):
    if group is None:
        open(f"destroyed-{c10d.get_rank()}", "w").close()
    update(group)

c10d._update_default_pg = noting
"""


@pytest.mark.release
@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("launcher", [[], [*TORCHRUN, "--nproc-per-node=2", "-m"]], ids=["alone", "torchrun"])
def test_every_rank_destroys_its_process_group(tmp_path, launcher, fails):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(NOTES_THE_END)
    env = os.environ | {"PYTHONPATH": f"{tmp_path}/site{os.pathsep}{ROOT}", "GLOO_SOCKET_IFNAME": "lo"}
    lake = photo_table(tmp_path / "lake", rows=32, broken={22: b"<html>"} if fails else None)  # a row of rank 1
    typed = [f"data.path={lake}", "image_size=16", "loader.batch_size=8", "shuffle.enabled=false", "train.epochs=1"]
    typed += ["engine=local", "scale.workers=2", "data.max_bad_rows=0", "run.dir=out"]
    output = command(*launcher, "headrace", "train", *typed, env=env, cwd=tmp_path, status=int(fails))
    assert ("Bad row" in output) == fails
    assert sorted(path.name for path in tmp_path.glob("destroyed-*")) == ["destroyed-0", "destroyed-1"], output
