"""Learning-rate schedules: the share of `optimizer.lr` at an update. Functions of the step, so nothing is saved."""

import math
from collections.abc import Callable

from pipelines.core.errors import HeadraceError


def _after_warmup(decay: Callable[[float], float], step: int, total_steps: int, warmup: float) -> float:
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
