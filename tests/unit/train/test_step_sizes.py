"""The schedule and the accumulation of gradients, in a run whose steps differ in size."""

import pytest
import torch

from headrace import load_settings
from headrace.pipeline.step_sizes import StepSizes, Stretch
from train.rank.updates import Updater

COSINE = {"_target_": "train.schedules.cosine", "warmup": 0.25, "_partial_": True}
ONE_CYCLE = {"_target_": "torch.optim.lr_scheduler.OneCycleLR", "max_lr": 1, "cycle_momentum": False}
CONSTANT = COSINE | {"_target_": "train.schedules.constant", "warmup": 0}


def updater(schedule, total_steps, *stretches, accumulate=1):
    model, config = torch.nn.Linear(1, 1, bias=False), load_settings().train.changed({"accumulate": accumulate})
    torch.nn.init.zeros_(model.weight)
    optimizer, sizes = {"_target_": "torch.optim.SGD", "lr": 1.0}, StepSizes(Stretch(*own) for own in stretches)
    return Updater(model, config, optimizer=optimizer, schedule=schedule, total_steps=total_steps, sizes=sizes)


def rates(own, steps):
    """The rate with which each step was learned."""
    used = []
    for step in steps:
        own.model.weight.data.zero_()
        own.learn(-own.model.weight.sum(), step)
        used.append(own.model.weight.item())
    return used


@pytest.mark.parametrize("schedule", [COSINE, ONE_CYCLE])
@pytest.mark.parametrize("later", [(4, 8, 16), (4, 4, 32)], ids=["batch", "length"])
def test_the_rate_follows_the_tokens_across_a_change_that_is_planned_or_not(schedule, later):
    plain = rates(updater(schedule, 16, (0, 4, 16)), range(16))
    assert rates(updater(schedule, 10, (0, 4, 16), later), range(10)) == plain[:4] + plain[4::2]
    rates(before := updater(schedule, 16, (0, 4, 16)), range(4))
    (after := updater(schedule, 10, (0, 4, 16), later)).restore(before.state() | {"step": 4})
    assert rates(after, range(4, 10)) == plain[4::2]


@pytest.mark.parametrize("schedule", [COSINE, ONE_CYCLE])
def test_smaller_steps_share_the_rate_of_their_samples(schedule):
    plain = rates(updater(schedule, 8, (0, 4)), range(8))
    assert rates(updater(schedule, 12, (0, 4), (4, 2)), range(12)) == plain[:4] + [r for r in plain[4:] for _ in "ab"]


@pytest.mark.parametrize("weight", [None, torch.tensor(0.5)])
def test_a_group_that_spans_a_change_takes_the_mean_of_its_samples(weight):
    before = updater(CONSTANT, 4, (0, 2), accumulate=4)
    before.learn(-1 * before.model.weight.sum(), 0, weight)
    (after := updater(CONSTANT, 4, (0, 2), (1, 6), (3, 2), accumulate=4)).restore(before.state() | {"step": 1})
    for step, slope in enumerate([10, 100, 1000], 1):
        after.learn(-slope * after.model.weight.sum(), step, weight)
    assert after.model.weight.item() == pytest.approx((2 * 1 + 6 * 10 + 6 * 100 + 2 * 1000) / 16)


def test_a_search_begins_new_trials_for_another_plan_or_checkpoint():
    from train.workflows.tune import _trial_name

    typed = ["loader.batch_size={0: 64, 5: 8}", "loader.batch_size={0: 64, 9: 8}", "image_size={0: 224, 5: 8}"]
    typed += ["seed=0", "run.from_checkpoint=run/checkpoints/step-000000001.pt"]
    assert len({_trial_name({}, load_settings(["data.path=/lake", own]), "table") for own in typed}) == len(typed)
