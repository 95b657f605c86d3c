"""Runs training in this process with no cluster, and reads what it left."""

import json

import torch

from headrace.config.compose import load_settings
from headrace.order.tickets import TRAINING
from train.rank.loop import run_rank
from train.state.run_dir import RunDir
from train.workflows.fit import train


def launch_here(job, pipe, on_event):
    """Stands where the launch on Ray does: the same loop, fed by `pipe.batch`."""
    phases = job.step_range.phases()
    batches = (
        (pipe if split == TRAINING else pipe.validation).batch(step) for split, steps in phases for step in steps
    )
    torch.set_num_threads(1)
    run_rank(job, batches, torch.device("cpu"), on_event)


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
