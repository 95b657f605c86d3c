"""Runs training in this process with no cluster, and the commands as a user would."""

import json
import os
import subprocess
import sys
import time

import psutil
import torch

from app.config import load_settings
from pipelines.core.tickets import TRAINING
from train.job import train
from train.loop import run_rank
from train.run_dir import RunDir


def launch_here(job, pipe, watch):
    """Stands where the launch on Ray does: the same loop, fed by `pipe.batch`."""
    legs = job.course.legs()
    batches = ((pipe if split == TRAINING else pipe.validation).batch(step) for split, steps in legs for step in steps)
    torch.set_num_threads(1)
    run_rank(job, batches, torch.device("cpu"), watch)


def train_here(folder, *overrides, config_dir=None):
    settings = load_settings([f"run.dir={folder}", "logging.tensorboard=false", *overrides], config_dir=config_dir)
    return train(settings, RunDir(settings), lambda event: None, launch_here)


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
