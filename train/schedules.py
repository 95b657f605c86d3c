"""Learning-rate schedules, each of which returns the factor on `optimizer.lr`.

`step` and `total_steps` count optimizer updates, and `warmup` is the share of them over which the factor rises linearly
to 1. A schedule is a pure function, so a checkpoint saves nothing for it.
"""

import math
from collections.abc import Callable

from headrace.errors import HeadraceError


def _after_warmup(decay: Callable[[float], float], step: int, total_steps: int, warmup: float) -> float:
    """Warms up, then calls `decay` with the share of the remaining updates that is done."""
    if not 0 <= warmup < 1:
        raise HeadraceError(f"schedule.warmup={warmup} must be a share of the run, from 0 to below 1.")
    warmup_steps = round(warmup * total_steps)
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    return decay((step - warmup_steps) / max(1, total_steps - warmup_steps))


def cosine(step: int, total_steps: int, warmup: float = 0) -> float:
    return _after_warmup(lambda done: (1 + math.cos(math.pi * done)) / 2, step, total_steps, warmup)


def linear(step: int, total_steps: int, warmup: float = 0) -> float:
    return _after_warmup(lambda done: 1 - done, step, total_steps, warmup)


def constant(step: int, total_steps: int, warmup: float = 0) -> float:
    return _after_warmup(lambda done: 1, step, total_steps, warmup)
