"""Counts the seconds that this thread spends in each stage."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class _Clock(threading.local):
    def __init__(self) -> None:
        self.spent: dict[str, float] = defaultdict(float)
        self.counted = 0.0  # the seconds of all stages so far


_clock = _Clock()


@contextmanager
def timing(stage: str) -> Iterator[None]:
    """Counts the time inside the `with` block towards `stage`. A nested stage's time counts only for that stage."""
    began, counted = time.perf_counter(), _clock.counted
    try:
        yield
    finally:
        own = time.perf_counter() - began - (_clock.counted - counted)
        _clock.spent[stage] += own
        _clock.counted += own


def collect() -> dict[str, float]:
    """Returns this thread's seconds by stage since the last call, and resets them."""
    spent, _clock.spent = dict(_clock.spent), defaultdict(float)
    return spent
