"""Counts the batches that a feed has handed over, for its `state_dict`."""

from typing import Any


class Cursor:
    """`pins` is the rest of the state: what `Pipeline.pins` gives. Each process counts for its own ranks."""

    def __init__(self, pins: dict[str, Any], start_step: int) -> None:
        self._pins, self._start_step = pins, start_step
        self._next_steps: dict[int, int] = {}

    def note(self, rank: int, step: int) -> None:
        """Records that the batch of this step is being handed to this rank."""
        self._next_steps[rank] = step + 1

    def state_dict(self) -> dict[str, Any]:
        return self._pins | {"step": min(self._next_steps.values(), default=self._start_step)}
