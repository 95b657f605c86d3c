"""The actor through which ranks, pool and stores speak to the driver, and which counts bad rows."""

import logging
import time
from collections import Counter, deque
from collections.abc import Hashable
from typing import Any, NamedTuple

import ray

from headrace.batching.bad_rows import BadRowLog, BadRowRecord
from headrace.errors import HeadraceError
from pipelines.cluster import nodes
from pipelines.cluster.remote_errors import unwrapped


class Monitor:
    """A Ray actor with the state that a run's processes share, and that must outlast a restart of the pool or ranks."""

    def __init__(self, bad_row_log: BadRowLog) -> None:
        self._bad_row_log = bad_row_log
        self._events: deque[Any] = deque(maxlen=10_000)  # bounded, in case nobody listens
        self._attempts: Counter[Hashable] = Counter()
        self._time_totals: Counter[str] = Counter()
        self._stopping = False
        self._pool_ready_at: float | None = None

    def post(self, event: Any) -> None:
        self._events.append(event)

    def drain(self) -> list[Any]:
        """Returns the events posted since the last call, oldest first."""
        events = list(self._events)
        self._events.clear()
        return events

    def add_time(self, spent: dict[str, float]) -> dict[str, float]:
        """Adds to the pool's seconds by stage and, under "steps", to the ranks' steps built. Returns the totals."""
        self._time_totals.update(spent)
        return dict(self._time_totals)

    def note_pool(self, *, ready: bool) -> None:
        """Records that an actor of the pool has become ready, or that the pool has been killed."""
        self._pool_ready_at = time.monotonic() if ready else None

    def pool_seconds(self) -> float:
        """Returns how long the pool's newest actor has been ready, or 0 while a new pool starts."""
        return 0 if self._pool_ready_at is None else time.monotonic() - self._pool_ready_at

    def ask_to_stop(self) -> None:
        """Makes every later `heartbeat` tell its rank to stop."""
        self._stopping = True

    def heartbeat(self, event: Any) -> bool:
        """Posts a rank's sign of life, and tells it whether to stop."""
        self.post(event)
        return self._stopping

    def attempt(self, work: Hashable) -> int:
        """Counts an attempt at this work, and returns how often it has been begun without being finished."""
        self._attempts[work] += 1
        return self._attempts[work]

    def attempted(self, work: Hashable) -> None:
        """Forgets the attempts at this work, which has finished."""
        del self._attempts[work]

    def add_bad_rows(self, bad_rows: list[BadRowRecord]) -> None:
        self._bad_row_log.add(bad_rows)

    def bad_row_log(self) -> BadRowLog:
        return self._bad_row_log


def start() -> Any:
    """Starts a `Monitor` on this node, for work that has no feed and counts no bad rows. Returns its actor handle."""
    return nodes.pinned(Monitor).remote(BadRowLog(0))


class MonitorClient(NamedTuple):
    """Calls a `Monitor` from another process."""

    actor: Any

    def post(self, event: Any) -> None:
        ray.get(self.actor.post.remote(event))

    def heartbeat(self, heartbeat: Any) -> bool:
        return ray.get(self.actor.heartbeat.remote(heartbeat))

    def ask_to_stop(self) -> None:
        self.actor.ask_to_stop.remote()

    def drain(self) -> list[Any]:
        """Returns the events posted since the last call, except the workers' log records, which it logs here."""
        posted = ray.get(self.actor.drain.remote())
        for event in posted:
            if isinstance(event, logging.LogRecord):
                logging.getLogger("headrace").log(event.levelno, event.msg)
        return [event for event in posted if not isinstance(event, logging.LogRecord)]

    def count_bad_rows(self, bad_rows: list[BadRowRecord]) -> None:
        """Raises if the rows pass the cap. It waits until the report is saved, so no checkpoint is ahead of that."""
        try:
            if bad_rows:
                ray.get(self.actor.add_bad_rows.remote(bad_rows))
        except HeadraceError as error:
            raise unwrapped(error) from None


class _Forwarder(logging.Handler):
    """Posts each log record to the monitor, as only its level and its formatted message."""

    def __init__(self, monitor: Any) -> None:
        super().__init__()
        self._monitor = monitor

    def emit(self, record: logging.LogRecord) -> None:
        self._monitor.post.remote(logging.makeLogRecord({"levelno": record.levelno, "msg": record.getMessage()}))


def forward_logs(monitor: Any, level: int = logging.INFO) -> None:
    """Sends this worker's log records to the driver, through the monitor, as well as to the worker's own log."""
    logger = logging.getLogger("headrace")
    logger.handlers = [_Forwarder(monitor), logging.StreamHandler()]
    logger.setLevel(level)
    logger.propagate = False
