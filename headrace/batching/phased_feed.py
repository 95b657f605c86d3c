"""A feed whose steps lie in several phases. Each phase has a feed of its own, which opens when a rank reaches it."""

from bisect import bisect_right
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

from headrace.batching.engine import Feed
from headrace.batching.stage_times import StageTimes
from headrace.errors import HeadraceError
from headrace.samples.base import Batch


@dataclass(frozen=True, eq=False)
class PhasedFeed(Feed):
    """Its figures are those of the phase that this process read last."""

    first_steps: Sequence[int]
    feed_of: Callable[[int, int], Feed]  # see `Engine.one_at_a_time`
    _latest: list[Feed] = field(default_factory=list)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest": []}

    def _batches(
        self, rank: int, start_step: int | None, meanwhile: Callable[[], object]
    ) -> Generator[Batch, None, None]:
        step = start_step or self.step_range.start_step
        for number in range(bisect_right(self.first_steps, step) - 1, len(self.first_steps)):
            self._latest[:] = [feed := self.feed_of(number, rank)]
            yield from feed.batches(rank, max(step, self.first_steps[number]), meanwhile=meanwhile)

    def samples(self) -> Any:
        raise HeadraceError(
            f"A dataset has the steps of one phase, and another begins at step {self.first_steps[1]}. Make one up to "
            "there with stop_step, and the next from there with start_step. Or use pipe.feed()."
        )

    @property
    def _current(self) -> Feed:
        return self._latest[0] if self._latest else self.feed_of(0, 0)

    @property
    def ticket_steps(self) -> int:
        return self._current.ticket_steps

    def stage_times(self) -> StageTimes:
        return self._current.stage_times()

    def store_counts(self) -> dict[str, int]:
        return self._current.store_counts()
