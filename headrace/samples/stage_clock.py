"""Counts the seconds that this thread spends in each stage."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class _Clock(threading.local):
    def __init__(self) -> None:
        self.spent: dict[str, float] = defaultdict(float)
        self.stage, self.since = "", 0.0

    def switch(self, stage: str) -> str:
        """Charges the time since the last switch to the current stage, starts `stage`, and returns the one it ends."""
        previous, now = self.stage, time.perf_counter()
        if previous:
            self.spent[previous] += now - self.since
        self.stage, self.since = stage, now
        return previous


_clock = _Clock()


@contextmanager
def timing(stage: str) -> Iterator[None]:
    """Counts the time inside the `with` block towards `stage`. A nested stage's time counts only for that stage."""
    outer = _clock.switch(stage)
    try:
        yield
    finally:
        _clock.switch(outer)


def collect() -> dict[str, float]:
    """Returns this thread's seconds by stage since the last call, and resets them."""
    spent, _clock.spent = dict(_clock.spent), defaultdict(float)
    return spent
