import time

import pytest

from headrace.errors import HeadraceError
from train.launch.heartbeat import Heartbeat
from train.launch.watchdog import Watchdog


def verdict(monkeypatch, beats):
    """`beats(second)` gives the pulses of each second. Returns when the run was ended, and why."""
    clock = [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    watchdog = Watchdog(world_size=2, timeout_seconds=60, start_up_seconds=300)
    for clock[0] in range(1000):
        for heartbeat in beats(clock[0]):
            watchdog.note(heartbeat)
        try:
            watchdog.check()
        except HeadraceError as error:
            return clock[0], str(error).split(": ")[1].partition(". If")[0]
    return None


WAITING, HUNGRY = "waits for the other ranks", "waits for data"


@pytest.mark.parametrize(
    ("beats", "expected"),
    [
        (lambda now: [Heartbeat(0, now // 50, WAITING), Heartbeat(1, now // 50, "is in forward")], None),
        (lambda now: [Heartbeat(0, 3, WAITING), Heartbeat(1, 3, "is in forward")], (60, "rank 1 is in forward")),
        (
            lambda now: [Heartbeat(0, 3, WAITING), Heartbeat(1, 3, WAITING)][: 1 + (now < 5)],
            (60, "rank 1 does not answer"),
        ),
        (lambda now: [Heartbeat(0, 3, WAITING), Heartbeat(1, 3, WAITING)], (90, f"rank 0 {WAITING}; rank 1 {WAITING}")),
        (lambda now: [Heartbeat(0, 1 + now // 170, HUNGRY), Heartbeat(1, 1 + now // 170, WAITING)], None),
        (lambda now: [Heartbeat(0, 3, HUNGRY), Heartbeat(1, 3, WAITING)], (210, f"rank 0 {HUNGRY}; rank 1 {WAITING}")),
        (lambda now: [], (300, "rank 0 does not answer; rank 1 does not answer")),
    ],
    ids=["slow", "stuck", "frozen", "deadlocked", "pool restarts", "starved", "never started"],
)
def test_a_run_that_stands_still_is_ended_with_the_rank_at_fault(monkeypatch, beats, expected):
    assert verdict(monkeypatch, beats) == expected
