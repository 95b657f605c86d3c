"""What a run tells its watcher."""

from typing import NamedTuple


class Progress(NamedTuple):
    step: int
    loss: float
    samples: int  # trained on since this start
    seconds: float  # spent on them, since the first batch
    wait_seconds: float  # the part of that spent waiting for data


class Validated(NamedTuple):
    step: int
    rows: int
    metrics: dict[str, float]


class Failed(NamedTuple):
    rank: int
    message: str
    expected: bool  # a HeadraceError; otherwise the message is a traceback
