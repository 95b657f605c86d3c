"""Patience and schedules, in a run whose epochs differ in length."""

import pytest
import torch

from headrace import load_settings
from headrace.order.tickets import StepRange
from headrace.pipeline.step_sizes import StepSizes, Stretch
from train.rank.updates import Updater
from train.state.resume import out_of_patience


def third_epoch(steps):
    """After two epochs of 10 steps."""
    return StepRange(start_step=20, stop_step=20 + steps, steps_per_epoch=steps, step_shift=2 * steps - 20)


@pytest.mark.parametrize("steps", [2, 10, 100])
def test_patience_counts_epochs_whatever_their_length(steps):
    best, step_range = {"step": 10, "epoch": 1}, third_epoch(steps)
    spent = [out_of_patience(best, step, step_range, 2) for step in range(20, 21 + steps)]
    assert spent == [False] * steps + [True]
    assert not out_of_patience(best, 20 + steps, step_range, 3)


def test_patience_goes_on_from_a_released_checkpoint():
    assert [out_of_patience({"step": 10}, step, third_epoch(10), 2) for step in (29, 30)] == [False, True]


@pytest.mark.parametrize("schedule", [{"_target_": "CosineAnnealingLR"}, {"_target_": "OneCycleLR", "max_lr": 1}])
def test_a_torch_scheduler_spans_a_run_that_has_grown(schedule):
    config, optimizer = load_settings().train, {"_target_": "torch.optim.SGD", "lr": 1.0}
    schedule = schedule | {"_target_": f"torch.optim.lr_scheduler.{schedule['_target_']}"}

    def run(steps, total_steps, state=None):
        model, rates = torch.nn.Linear(1, 1), []
        updater = Updater(model, config, optimizer=optimizer, schedule=schedule, total_steps=total_steps)
        if state:
            updater.restore(state | {"step": steps.start})
        for step in steps:
            rates.append(updater.rate)
            updater.learn(model.weight.sum(), step)
        return rates, updater.state()

    _, state = run(range(5), total_steps=10)
    assert run(range(5, 20), 20, state)[0] == run(range(20), 20)[0][5:]


@pytest.mark.parametrize(
    "schedule",
    [
        {"_target_": "train.schedules.linear", "_partial_": True},
        {"_target_": "torch.optim.lr_scheduler.PolynomialLR", "total_iters": 4},
    ],
)
def test_the_rate_that_is_logged_for_a_step_is_that_of_its_update(schedule):
    config, model = load_settings().train.changed({"accumulate": 2}), torch.nn.Linear(1, 1)
    optimizer, sizes = {"_target_": "torch.optim.SGD", "lr": 1.0}, StepSizes([Stretch(0, 2), Stretch(2, 4)])
    updater = Updater(model, config, optimizer=optimizer, schedule=schedule, total_steps=5, sizes=sizes)
    rates = []
    for step in range(5):
        updater.learn(model.weight.sum(), step)
        rates.append(updater.step_rate)
    assert rates == pytest.approx([1, 1, 0.75, 0.75, 0.25])
