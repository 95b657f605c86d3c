"""Runs training in this process with no cluster, and the commands as a user would."""

import json
import os
import subprocess
import sys
import time

import psutil
import torch

from pipelines.core.tickets import TRAINING
from train.loop import Learner, fit


def train_here(settings, run, pipe, course, objective, watch):
    """Stands where the launch on Ray does in `train.job`: the same loop, fed by `pipe.batch`."""
    from train.checkpoints import Checkpoints

    checkpoints, learner = Checkpoints(run.storage, run.url), Learner(settings, objective, torch.device("cpu"))
    if state := checkpoints.latest():
        learner.restore(state)
    batches = (
        (pipe if split == TRAINING else pipe.validation).batch(s) for split, steps in course.legs() for s in steps
    )
    fit(learner, batches, course, settings, save=checkpoints.save, tell=watch)


def weights(folder):
    return torch.load(folder / "model.pt")["model"]


def same_weights(one, other):
    a, b = weights(one), weights(other)
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def result(folder):
    return json.loads((folder / "result.json").read_text())


def start(module, *arguments, prefix=(), python=sys.executable, **options):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "NO_ALBU", "GLOO_"))}
    command = [*prefix, python, "-m", module, *map(str, arguments)]
    options = {"env": env, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} | options
    return subprocess.Popen(command, text=True, start_new_session=True, **options)


def command(module, *arguments, status=0, **options):
    process = start(module, *arguments, **options)
    try:
        output = process.communicate(timeout=400)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def wait_until(condition, process=None, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process is None or process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.02)


def alive(processes):
    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if running(process)]
