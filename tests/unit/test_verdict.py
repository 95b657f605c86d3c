"""Counting the time of each stage, and the advice that follows from it."""

import time
from dataclasses import replace

import pytest

from app.progress import model_verdict
from headrace.batching.stage_times import STAGES, StageTimes, remedy
from headrace.config.compose import load_settings
from headrace.samples import stage_clock


def test_a_stage_within_another_counts_only_for_itself(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", iter([0, 1, 11, 111]).__next__)
    stage_clock.collect()
    with stage_clock.timing("augment"), stage_clock.timing("decode"):
        pass
    assert (stage_clock.collect(), stage_clock.collect()) == ({"augment": 101, "decode": 10}, {})


def stage_times(slow, **changes):
    seconds = {stage: 1 if stage == slow else 0.01 for stage in STAGES}
    return replace(
        StageTimes(seconds=seconds, hit_rate=0, reread_bytes_per_node=0, actors=3, ticket_steps=5), **changes
    )


@pytest.mark.parametrize(
    ("found", "typed", "expected"),
    [
        (stage_times("storage"), [], "storage.threads=32"),
        (stage_times("storage", reread_bytes_per_node=10 * 2**30), [], "cache.memory_bytes=11GiB"),
        (stage_times("transfer"), [], "loader.ticket_steps=10"),
        (stage_times("decode"), [], "snapshot.enabled=true"),
        (stage_times("decode"), ["snapshot.enabled=true"], "snapshot.format=raw"),
        (stage_times("decode"), ["snapshot.enabled=true", "snapshot.format=raw"], "loader.actors=6"),
    ],
)
def test_the_remedy_is_a_setting_that_can_be_typed(found, typed, expected):
    assert remedy(found, load_settings(typed)).partition(",")[0] == expected
    load_settings([expected])


@pytest.mark.parametrize(("on_gpu", "expected"), [(True, "train.precision=bf16"), (False, "scale.gpus_per_worker=1")])
def test_half_precision_is_advised_only_on_a_gpu(on_gpu, expected):
    assert f"Try {expected}" in model_verdict(load_settings([]), on_gpu=on_gpu)
    load_settings([expected])
