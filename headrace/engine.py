"""The two things that the library asks of an engine, which runs its work in parallel, and the choice of engine.

`engine=local` is `headrace.local`. `engine=ray` is the `pipelines` package. That imports this library, so the library
knows it only by name, and loads it, and with it Ray, on the first call.
"""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from headrace.batching.bad_rows import BadRowRecord
from headrace.batching.cursor import Cursor
from headrace.batching.stage_times import StageTimes
from headrace.config.pipeline_settings import PipelineSettings
from headrace.errors import HeadraceError
from headrace.imports import application
from headrace.lake.index import Index
from headrace.local import launcher, table_jobs
from headrace.local.feed import LocalFeed
from headrace.local.workers import Work
from headrace.order.tickets import StepRange
from headrace.samples.base import Batch

log = logging.getLogger("headrace")

_PROGRESS_NOTICES = 10


class Feed(Protocol):
    """The batches of a range of steps, for every rank. It can be pickled and handed to the ranks."""

    @property
    def step_range(self) -> StepRange: ...
    @property
    def world_size(self) -> int: ...
    @property
    def ticket_steps(self) -> int: ...

    def batches(self, rank: int = 0, start_step: int | None = None) -> Iterator[Batch]:
        """One rank's batches, in order, as arrays that may be read-only."""

    def state_dict(self) -> dict[str, Any]:
        """The step that this process has reached, with the recipe and files. `pipe.feed(state=…)` goes on from it."""

    def samples(self) -> Any:
        """The same as a `ray.data.Dataset`, with a row for each sample."""

    def stage_times(self) -> StageTimes:
        """Where the workers' time has gone so far."""

    def store_counts(self) -> dict[str, int]:
        """The row stores' counters; see `GroupCache.counts`."""

    def show_notices(self) -> None:
        """Logs, in this process, what the workers have logged since the last call."""


def open_feed(
    pipe: Any, step_range: StepRange, *, world_size: int, report: Callable[[list[BadRowRecord]], None] | None = None
) -> Feed:
    """Opens the feed of a `Pipeline` for these steps. `report` is given all bad rows whenever there is a new one."""
    cursor = Cursor(pipe.pins(), step_range.start_step)
    if pipe.settings.engine == "local":
        splits = pipe.splits if step_range.val_steps else [pipe.split]
        return LocalFeed(
            pipe.settings, pipe.storage, splits, step_range, world_size=world_size, cursor=cursor, report=report
        )
    is_on_ray = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    if (ranks := launcher.torch_world().size) > 1 and not is_on_ray:
        raise HeadraceError(
            f"This process is one of {ranks} ranks that a launcher such as torchrun started. With pipe.feed, each "
            "would start a Ray of its own and wait for ever. Use pipe.loader(), which needs no Ray."
        )
    on_ray = application.load("pipelines.stream.feed").Feed
    return on_ray.open(pipe, step_range, world_size=world_size, report=report, cursor=cursor)


def run_table_job(
    settings: PipelineSettings,
    work: Work,
    items: Sequence[int],
    what: str,
    *,
    indexes: Sequence[Index],
    writes: bool = False,
) -> Iterator[Any]:
    """Yields `work`'s result for each item, in any order. Given a heading, `what`, it logs every tenth of the way.

    The work reads the tables of `indexes`. With `writes`, it also writes to `snapshot.dir`.
    """
    if not items:
        return
    if settings.engine == "local":
        results = table_jobs.run_table_job(settings, work, items)
    else:
        on_ray = application.load("pipelines.table_jobs")
        results = on_ray.run_table_job(settings, work, items, indexes=indexes, writes=writes)
    for done, result in enumerate(results, 1):
        notices_due = done * _PROGRESS_NOTICES // len(items)
        notices_given = (done - 1) * _PROGRESS_NOTICES // len(items)
        if what and notices_due > notices_given:
            log.info(f"{what}: {done:,} of {len(items):,}")
        yield result
