"""What the local engine's ranks tell each other, through the key-value store of `torch.distributed`."""

import json
import time
from collections import deque
from contextlib import suppress
from datetime import timedelta
from typing import Any

from torch import distributed

from headrace.batching.bad_rows import BadRowLog, BadRowRecord
from train.events import Failed
from train.launch.heartbeat import Heartbeat
from train.rank.job import Job

_READ_SECONDS = 0.5
_FAILURE_READ_TIMEOUT = timedelta(seconds=10)


class StoreBoard:
    """One rank's view of the heartbeats, bad rows and failures of all ranks. Rank 0's is also the driver's."""

    def __init__(self, store: distributed.Store, job: Job, world_size: int) -> None:
        self._store, self._run, self._cap = store, job.run, job.settings.data.max_bad_rows
        self._earlier_bad_rows = job.run.bad_rows()
        self._heartbeats: dict[str, bytes | None] = {f"heartbeat/{rank}": None for rank in range(world_size)}
        self._read_at = 0.0
        self._posted: list[BadRowRecord] = []
        self._own_events: deque[Any] = deque()
        self._is_stopping = False

    def post(self, event: Any) -> None:
        """Only a failure leaves this process, since the other events are rank 0's.

        It waits until rank 0 has read a failure, since a launcher would end rank 0 as soon as this rank exits.
        """
        if not isinstance(event, Failed):
            self._own_events.append(event)
            return
        self._store.set("failure", json.dumps(event))
        with suppress(distributed.DistError, RuntimeError):
            self._store.wait(["failure/read"], _FAILURE_READ_TIMEOUT)

    def heartbeat(self, heartbeat: Heartbeat) -> bool:
        """Posts a rank's sign of life, and tells it whether to stop."""
        self._store.set(f"heartbeat/{heartbeat.rank}", json.dumps([time.time(), *heartbeat]))
        return self._is_stopping

    def ask_to_stop(self) -> None:
        self._is_stopping = True

    def drain(self) -> list[Any]:
        events = [self._own_events.popleft() for _ in range(len(self._own_events))]
        if self._store.check(["failure"]):
            events.append(Failed(*json.loads(self._store.get("failure"))))
            self._store.set("failure/read", "")
        return events + self._new_heartbeats()

    def _new_heartbeats(self) -> list[Heartbeat]:
        """The last heartbeat of each rank that has sent one since the last look. It looks at most twice a second."""
        if time.monotonic() < self._read_at + _READ_SECONDS:
            return []
        self._read_at = time.monotonic()
        keys = [key for key, last in self._heartbeats.items() if last or self._store.check([key])]
        latest = dict(zip(keys, self._store.multi_get(keys), strict=True)) if keys else {}
        new = [Heartbeat(*json.loads(text)[1:]) for key, text in latest.items() if text != self._heartbeats[key]]
        self._heartbeats |= latest
        return new

    def count_bad_rows(self, bad_rows: list[BadRowRecord]) -> None:
        """Adds to the bad rows of all ranks, and saves the run's report. Raises once they are past their cap."""
        posted = self._posted_bad_rows()
        known = set(posted)
        if new := [bad_row for bad_row in bad_rows if bad_row not in known]:
            lines = "".join(f"{json.dumps(bad_row)}\n" for bad_row in new)
            self._store.append("bad_rows", lines)  # type: ignore[attr-defined]  # missing from Torch's stubs
        # Another rank may write an older report after ours. It then finds more rows here, and writes again.
        while (latest := self._posted_bad_rows()) != posted:
            posted = latest
            BadRowLog(self._cap, self._earlier_bad_rows, self._run.save_bad_rows).add(posted)

    def _posted_bad_rows(self) -> list[BadRowRecord]:
        lines = self._store.get("bad_rows").splitlines() if self._store.check(["bad_rows"]) else []
        self._posted = self._posted + [BadRowRecord(*json.loads(line)) for line in lines[len(self._posted) :]]
        return self._posted
