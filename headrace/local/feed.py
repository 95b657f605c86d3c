"""The local engine's feed, which gives each rank that asks a stream of its own."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NoReturn

from headrace.batching.bad_rows import BadRowLog, BadRowRecord
from headrace.batching.cursor import Cursor
from headrace.batching.split import Split
from headrace.batching.stage_times import StageTimes
from headrace.config.pipeline_settings import PipelineSettings
from headrace.errors import HeadraceError
from headrace.lake.storage import Storage
from headrace.local.launcher import World
from headrace.local.stream import LocalStream
from headrace.order.tickets import StepRange
from headrace.samples.base import Batch


class LocalFeed:
    """The `headrace.engine.Feed` of `engine=local`. It starts nothing until a rank asks for its batches.

    `report` is given all the bad rows that this process has met, whenever there is a new one.
    """

    def __init__(
        self,
        settings: PipelineSettings,
        storage: Storage,
        splits: Sequence[Split],
        step_range: StepRange,
        *,
        world_size: int,
        cursor: Cursor,
        report: Callable[[list[BadRowRecord]], object] | None = None,
    ) -> None:
        self._settings, self._storage, self._splits = settings, storage, splits
        self.step_range, self.world_size = step_range, world_size
        self._cursor, self._report = cursor, report
        self._bad_row_log = BadRowLog(settings.data.max_bad_rows)
        self._streams: dict[int, LocalStream] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_streams": {}}

    def batches(self, rank: int = 0, start_step: int | None = None) -> Iterator[Batch]:
        step_range = self.step_range
        if start_step is not None:
            if start_step < step_range.start_step:
                raise HeadraceError(f"This feed begins at step {step_range.start_step}, after start_step={start_step}.")
            step_range = replace(step_range, start_step=start_step)
        world = World(rank, self.world_size)
        self._streams[rank] = stream = LocalStream(
            self._settings, self._storage, self._splits, step_range, world, count_bad_rows=self._count_bad_rows
        )
        with closing(stream):
            for step, batch in enumerate(stream, step_range.start_step):
                self._cursor.note(rank, step)
                yield batch

    def _count_bad_rows(self, bad_rows: list[BadRowRecord]) -> None:
        try:
            self._bad_row_log.add(bad_rows)
        finally:
            if self._report:
                self._report(list(self._bad_row_log.bad_rows.values()))

    def state_dict(self) -> dict[str, Any]:
        return self._cursor.state_dict()

    def samples(self) -> NoReturn:
        raise HeadraceError("pipe.dataset gives a Ray Data dataset, so it needs engine=ray. Or use pipe.loader().")

    def show_notices(self) -> None:
        """Does nothing, since local workers log as they go."""

    @property
    def ticket_steps(self) -> int:
        return next(iter(self._streams.values())).ticket_steps

    def stage_times(self) -> StageTimes:
        return next(iter(self._streams.values())).stage_times()

    def store_counts(self) -> dict[str, int]:
        """The counters of whichever rank saw the most of the row store's life."""
        return max((stream.store_counts() for stream in self._streams.values()), key=lambda n: n.get("loaded_bytes", 0))
