"""A rank's end of the stream: fetches its blocks, through any restart, and says what a long wait is for."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import pyarrow as pa
import ray
from ray.exceptions import RayError

from headrace.background import clean_up
from headrace.batching import stalls
from headrace.errors import HeadraceError
from pipelines.cluster.remote_errors import one_line_cause, unwrapped
from pipelines.stream.dispatcher import StreamFailure, StreamHandle
from pipelines.stream.rank_queues import BlockGone

_POLL_SECONDS = 2
_ANSWER_SECONDS = 10


class Delivery:
    """Fetches one rank's blocks, in that rank's process. If the stream fails, it asks the dispatcher for another."""

    def __init__(self, dispatcher: Any, stream: int, rank: int, timeout_seconds: float) -> None:
        self._dispatcher = dispatcher  # None once closed
        self._stream = stream
        self._rank, self._timeout_seconds = rank, timeout_seconds
        self._handle: StreamHandle | None = None

    def block(self, round_: int) -> pa.Table | None:
        """Waits for this rank's block of a round and returns it. Returns None if the delivery is closed first."""
        failure = None
        while self._dispatcher:
            if failure or not self._handle:
                try:
                    self._handle = ray.get(self._dispatcher.running_stream.remote(round_, failure, self._stream))
                except HeadraceError as error:
                    raise unwrapped(error) from None
                failure = None
            assert self._handle
            try:
                references = ray.get(self._handle.stream.take.remote(self._rank, round_, _POLL_SECONDS))
                if references:
                    return ray.get(references[0])
            except BlockGone:
                failure = StreamFailure(self._handle.number, None)
            except RayError as error:
                failure = StreamFailure(self._handle.number, one_line_cause(error))
        return None

    def close(self, *, free_the_pool: bool) -> None:
        """Ends any wait in `block`. With `free_the_pool`, it also has the dispatcher kill this rank's stream.

        It lets go of the dispatcher, whose handle keeps the feed's actors alive. This object may outlive the feed:
        `ray.get` raises its errors in a reference cycle, which holds the frame of `block` until Python next collects.
        """
        dispatcher, self._dispatcher = self._dispatcher, None
        if self._handle and free_the_pool and ray.is_initialized():
            clean_up(dispatcher.release.remote, self._handle.number)

    def waited_for(self, coming: Future[Any], step: str, meanwhile: Callable[[], object]) -> Any:
        """Returns the result of `coming`, calling `meanwhile` while it waits. `step` names it in messages.

        The time that the pool takes to start does not count towards `loader.timeout_seconds`.
        """
        return stalls.wait_for(
            coming,
            f"Rank {self._rank}",
            step,
            timeout_seconds=self._timeout_seconds,
            cause=self._explain_wait,
            meanwhile=meanwhile,
            is_starting=lambda: self._pool_seconds() < self._timeout_seconds,
        )

    def _pool_seconds(self) -> float:
        """Returns how long the pool has been ready, or 0 if it is starting or the dispatcher does not answer."""
        with suppress(RayError):
            return ray.get(self._dispatcher.pool_seconds.remote(), timeout=_ANSWER_SECONDS)
        return 0

    def _explain_wait(self) -> str:
        """Asks the other actors why a block is late, and returns the likeliest cause as a clause for a message."""
        with suppress(RayError):
            placement, stores, handle = ray.get(self._dispatcher.state.remote(self._stream), timeout=_ANSWER_SECONDS)
            laggards = ray.get(handle.stream.laggards.remote(), timeout=_ANSWER_SECONDS) if handle else []
            if other_ranks := [str(rank) for rank in laggards if rank != self._rank]:
                return f"rank {', '.join(other_ranks)} is not taking its batches"
            if stores.counts().get("reading"):
                return "the row store is still reading from storage"
            where = ", ".join(map(str, placement.nodes[:4]))
            if len(placement.nodes) > 4:
                where += ", …"
            if not self._pool_seconds():
                return f"the actor pool on {where} has not started, and may be short of CPUs or memory"
            return f"storage is idle, so the actor pool on {where} is slow, stuck or short of CPUs"
        return "the stream does not answer; its node may be short of memory or CPUs"
