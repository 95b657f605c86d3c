"""What the library asks of an engine, which does its work in parallel. `headrace.engine` makes one."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from headrace.batching.bad_rows import BadRowLog
from headrace.batching.cursor import Cursor
from headrace.batching.split import Split
from headrace.batching.stage_times import StageTimes
from headrace.errors import HeadraceError
from headrace.lake.index import Index
from headrace.order.tickets import StepRange
from headrace.samples.base import Batch

log = logging.getLogger("headrace")

# Does one piece of work. After a crash its second argument is true, which asks it to try the rows in a child process.
Work = Callable[[Any, bool], Any]

_PROGRESS_NOTICES = 10


@dataclass(frozen=True, kw_only=True, eq=False)
class Feed(ABC):
    """The batches of a range of steps, for every rank. It can be pickled and handed to the ranks."""

    step_range: StepRange
    world_size: int
    cursor: Cursor | None  # only a user's feed has one; a run keeps its state in its own folder

    def batches(
        self, rank: int = 0, start_step: int | None = None, *, meanwhile: Callable[[], object] = lambda: None
    ) -> Iterator[Batch]:
        """Yields one rank's batches, in order, as arrays that may be read-only.

        All ranks must take theirs side by side, since on Ray a feed runs only a few steps ahead of its slowest rank.
        A restarted rank calls it again, with the step of its checkpoint. `meanwhile` is called about once a second
        during a wait, and may raise to end it.
        """
        first_step = self.step_range.start_step
        if not 0 <= rank < self.world_size:
            raise HeadraceError(f"There is no rank {rank} of {self.world_size}; ranks count from 0.")
        if start_step is not None and start_step < first_step:
            raise HeadraceError(f"This feed begins at step {first_step}, after start_step={start_step}.")
        with closing(self._batches(rank, start_step, meanwhile)) as batches:
            for step, batch in enumerate(batches, start_step or first_step):
                if self.cursor:
                    self.cursor.note(rank, step)
                yield batch

    def state_dict(self) -> dict[str, Any]:
        """The step that this process has reached, with the recipe and files. `pipe.feed(state=…)` goes on from it."""
        if not self.cursor:
            raise HeadraceError("Only a feed that pipe.feed() opened has a state.")
        return self.cursor.state_dict()

    def samples(self) -> Any:
        """The same steps as a `ray.data.Dataset`, with a row for each sample."""
        raise HeadraceError("pipe.dataset gives a Ray Data dataset, so it needs engine=ray. Or use pipe.loader().")

    @abstractmethod
    def _batches(
        self, rank: int, start_step: int | None, meanwhile: Callable[[], object]
    ) -> Generator[Batch, None, None]: ...

    @property
    @abstractmethod
    def ticket_steps(self) -> int:
        """The most steps in a ticket."""

    @abstractmethod
    def stage_times(self) -> StageTimes:
        """Where the workers' time has gone so far."""

    @abstractmethod
    def store_counts(self) -> dict[str, int]:
        """The row stores' counters; see `GroupCache.counts`."""


def _feed_of(feeds: Sequence[Feed], number: int, rank: int) -> Feed:
    return feeds[number]


class Engine(ABC):
    """Builds batches and runs table jobs on many workers. An engine changes only speed, never a batch."""

    @abstractmethod
    def open_feed(
        self,
        splits: Sequence[Split],
        step_range: StepRange,
        *,
        world_size: int,
        bad_row_log: BadRowLog,
        cursor: Cursor | None = None,
    ) -> Feed:
        """Opens a feed of the first split. A second is the validation rows, read only if the step range validates."""

    def one_at_a_time(
        self, phases: Sequence[tuple[Split, StepRange]], world_size: int, bad_row_log: BadRowLog
    ) -> Callable[[int, int], Feed]:
        """Returns a function that takes the number of a phase and a rank that has reached it, and gives its feed.

        This one suits an engine whose feeds start nothing until they are read.
        """
        feeds = [
            self.open_feed([split], steps, world_size=world_size, bad_row_log=bad_row_log) for split, steps in phases
        ]
        return partial(_feed_of, feeds)

    def run_table_job(
        self, work: Work, items: Sequence[int], *, reads: Sequence[Index], snapshot_dir: str = "", heading: str = ""
    ) -> Iterator[Any]:
        """Yields `work`'s result for each item, in any order. Under a `heading`, it logs every tenth of the way.

        The workers must reach the tables that the work `reads`, and `snapshot_dir` if it writes there.
        """
        notices_given = 0
        for done, result in enumerate(self._map(work, items, reads, snapshot_dir) if items else (), 1):
            if heading and (notices_due := done * _PROGRESS_NOTICES // len(items)) > notices_given:
                notices_given = notices_due
                log.info(f"{heading}: {done:,} of {len(items):,}")
            yield result

    @abstractmethod
    def _map(self, work: Work, items: Sequence[int], reads: Sequence[Index], snapshot_dir: str) -> Iterator[Any]: ...
