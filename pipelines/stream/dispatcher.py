"""The actor that keeps a stream running for each trainer node, on whichever nodes there are. It handles no ticket.

A block depends on its ticket alone, so there is one remedy for every fault and for growth: kill the streams that are
concerned, and let the next rank that asks begin another from where it stands.
"""

import logging
import threading
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import ray

from headrace.background import in_background
from headrace.batching.bad_rows import BadRowLog
from headrace.errors import HeadraceError
from pipelines.cluster import nodes, preflight
from pipelines.cluster.monitor import Monitor, forward_logs
from pipelines.cluster.node_watch import NodeWatch
from pipelines.cluster.placement import Demand, Placement, unreserved_if_busy
from pipelines.store.stores import Stores
from pipelines.stream.actor import Stream
from pipelines.stream.spec import StreamSpec

log = logging.getLogger("headrace")

STREAM_THREADS = {"streams": 4}  # the concurrency group of the calls that may wait, so that the monitor's never do
_MAX_FAILURES_IN_A_ROW = 4


class StreamHandle(NamedTuple):
    """A `Stream` actor, and its number among the streams that the dispatcher has started, counting from 1."""

    number: int
    stream: Any


class StreamFailure(NamedTuple):
    """A rank's report that a stream could not give it a block."""

    stream_number: int
    cause: str | None  # None if nothing broke, but the rank went back to an earlier round, as after a restart


@dataclass
class _Slot:
    """The place of one of the feed's streams."""

    spec: StreamSpec
    handle: StreamHandle | None = None
    host: nodes.Node | None = None  # None for the dispatcher's own node
    has_run: bool = False
    failures: int = 0  # in a row
    failed_round: int = -1
    last_failure: str = ""

    def count_failure(self, round_: int, cause: str) -> None:
        self.failures, self.failed_round = 1 if round_ > self.failed_round + 1 else self.failures + 1, round_
        step, ranks = next(self.spec.tickets(round_)).step, self.spec.ranks
        self.last_failure = f"The actor pool failed {self.failures} times at step {step}: {cause}"
        if self.failures < _MAX_FAILURES_IN_A_ROW:
            whose = f" the stream of rank(s) {ranks[0]} to {ranks[-1]}" if self.spec.streams > 1 else ""
            log.warning(f"The actor pool or a row store failed; restarting{whose} at step {step}. {cause}")


class Dispatcher(Monitor):
    """Starts a stream when a rank asks for one, and kills it after a fault or a change of nodes.

    It starts the row stores and the streams, and so owns them: Ray ends them all when the feed's last handle on the
    dispatcher is dropped. It is the feed's monitor too, which saves a process.
    """

    def __init__(
        self,
        bad_row_log: BadRowLog,
        spec: StreamSpec,
        demand: Demand,
        placement: Placement,
        stores: Stores,
        requirements: preflight.Requirements,
    ) -> None:
        super().__init__(bad_row_log)
        self._lock, self._streams_started = threading.Lock(), 0
        self._monitor = ray.get_runtime_context().current_actor  # a handle that keeps nothing alive
        forward_logs(self._monitor)
        self._demand, self._placement, self._stores = demand, placement, stores
        self._slots = [_Slot(replace(spec, stream=number)) for number in range(spec.streams)]
        if not stores.by_node:  # otherwise they are running, and shared with other feeds
            self._stores = replace(stores, monitor=self._monitor)
            self._read_from(spec, 0)
        in_background(NodeWatch(demand, placement, requirements).follow, self._move)

    @ray.method(concurrency_group="streams")
    def running_stream(self, round_: int, failure: StreamFailure | None = None, stream: int = 0) -> StreamHandle:
        """Returns a running stream, first starting it for this round if there is none or `failure` is about it.

        Raises once the stream has failed several times without getting further.
        """
        with self._lock:
            slot = self._slots[stream]
            if failure and slot.handle and failure.stream_number == slot.handle.number:
                self._kill(slot)
                if failure.cause:
                    slot.count_failure(round_, failure.cause)
            if slot.failures >= _MAX_FAILURES_IN_A_ROW:
                raise HeadraceError(slot.last_failure)
            # A rank asks one round ahead, so another may still be waiting for the round before.
            return slot.handle or self._start(stream, max(0, round_ - 1) if failure and failure.cause else round_)

    @ray.method(concurrency_group="streams")
    def release(self, handle: int | None = None) -> None:
        """Frees the pool until a rank asks again. Given a stream's number, it frees only that one's share."""
        with self._lock:
            for slot in self._slots:
                if slot.handle and handle in (None, slot.handle.number):
                    self._kill(slot)

    @ray.method(concurrency_group="streams")
    def state(self, stream: int = 0) -> tuple[Placement, Stores, StreamHandle | None]:
        with self._lock:
            return self._placement, self._stores, self._slots[stream].handle

    def _kill(self, slot: _Slot) -> None:
        if slot.handle:
            ray.kill(slot.handle.stream)
            slot.handle = None
            self.note_pool(ready=False)

    def _read_from(self, spec: StreamSpec, round_: int) -> None:
        """Has a row store on each node of the pool, and starts any that is missing at this round's rows."""
        ticket = next(spec.tickets(round_), None)
        visit = self._stores.access_order.visit_at(split=ticket.split, step=ticket.step) if ticket else 0
        self._stores = self._stores.on(self._placement, visit=visit)

    def _start(self, number: int, first_round: int) -> StreamHandle:
        slot, placement, streams = self._slots[number], self._placement, len(self._slots)
        if slot.has_run or list(self._stores.by_node) != [node.id for node in placement.nodes]:
            self._read_from(slot.spec, first_round)
        share = unreserved_if_busy(placement.share(number, streams), self._demand)
        trainers = placement.trainers if streams > 1 else ()  # a lone stream stays here, and outlives a trainer node
        slot.host, slot.has_run = trainers[number % len(trainers)] if trainers else None, True
        actor = nodes.pinned(Stream, slot.host, max_concurrency=len(slot.spec.ranks) + 3)
        self._streams_started += 1
        slot.handle = StreamHandle(
            self._streams_started, actor.remote(slot.spec, first_round, share, self._stores, self._monitor)
        )
        return slot.handle

    def _move(self, placement: Placement) -> None:
        """Kills the streams that a new placement changes. If the pool's nodes differ, that is all of them."""
        with self._lock:
            for slot in self._slots:
                if slot.host not in (None, *placement.trainers) or placement.nodes != self._placement.nodes:
                    self._kill(slot)
                    slot.failures = 0
            self._placement = placement
