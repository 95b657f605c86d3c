"""The engine that needs no Ray: each rank has threads or forked processes of its own, on its own machine."""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import as_completed
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

from headrace.background import clean_up
from headrace.batching.bad_rows import BadRowLog
from headrace.batching.cursor import Cursor
from headrace.batching.engine import Engine, Feed, Work
from headrace.batching.split import Split
from headrace.batching.stage_times import StageTimes
from headrace.config.pipeline_settings import Loader
from headrace.lake.index import Index
from headrace.local import machine
from headrace.local.launcher import World
from headrace.local.row_cache import StoreOptions
from headrace.local.stream import RankStream
from headrace.local.workers import ProcessWorkers
from headrace.order.tickets import StepRange
from headrace.samples.base import Batch


@dataclass(frozen=True, kw_only=True)
class LocalEngine(Engine):
    loader: Loader
    store: StoreOptions

    def open_stream(self, splits: Sequence[Split], step_range: StepRange, world: World, **options: Any) -> RankStream:
        """Starts one rank's workers at once. `options` are those of `RankStream`."""
        read = splits if step_range.val_steps else splits[:1]
        return RankStream(self.loader, self.store, read, step_range, world, **options)

    def open_feed(
        self,
        splits: Sequence[Split],
        step_range: StepRange,
        *,
        world_size: int,
        bad_row_log: BadRowLog,
        cursor: Cursor | None = None,
    ) -> Feed:
        return LocalFeed(self, splits, bad_row_log, step_range=step_range, world_size=world_size, cursor=cursor)

    def _map(self, work: Work, items: Sequence[int], reads: Sequence[Index], snapshot_dir: str) -> Iterator[Any]:
        machine.require_linux()
        workers = machine.cores() if self.loader.actors == "auto" else self.loader.actors
        pool = ProcessWorkers(lambda: work, min(workers, len(items)))
        try:
            for finished in as_completed([pool.submit(item, f"Part {item} of the table") for item in items]):
                yield finished.result()
        finally:
            clean_up(pool.close)


@dataclass(frozen=True, eq=False)
class LocalFeed(Feed):
    """Gives each rank that asks a stream of its own, and starts nothing until then."""

    engine: LocalEngine
    splits: Sequence[Split]
    bad_row_log: BadRowLog  # of the ranks in this process
    _streams: dict[int, RankStream] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_streams": {}}

    def _batches(
        self, rank: int, start_step: int | None, meanwhile: Callable[[], object]
    ) -> Generator[Batch, None, None]:
        step_range = self.step_range if start_step is None else replace(self.step_range, start_step=start_step)
        world, add = World(rank, self.world_size), self.bad_row_log.add
        stream = self.engine.open_stream(self.splits, step_range, world, count_bad_rows=add, meanwhile=meanwhile)
        self._streams[rank] = stream
        with closing(stream):
            yield from stream

    @property
    def ticket_steps(self) -> int:
        return next(iter(self._streams.values())).ticket_steps

    def stage_times(self) -> StageTimes:
        return next(iter(self._streams.values())).stage_times()

    def store_counts(self) -> dict[str, int]:
        """The counters of whichever rank saw the most of the row store's life."""
        return max((stream.store_counts() for stream in self._streams.values()), key=lambda n: n.get("loaded_bytes", 0))
