"""The actor that keeps a stream running, on whichever nodes there are.

A block depends on its ticket alone, so there is one remedy for every fault and for growth: kill the stream, and let
the next rank that asks begin another from where it stands.
"""

import logging
import threading
import time
from dataclasses import replace
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError

from headrace.background import in_background
from headrace.errors import HeadraceError
from pipelines.cluster import nodes, preflight
from pipelines.cluster.monitor import forward_logs
from pipelines.cluster.nodes import Node
from pipelines.cluster.placement import Demand, Placement, plan_placement, unreserved_if_busy
from pipelines.store.stores import Stores
from pipelines.stream.actor import Stream
from pipelines.stream.spec import StreamSpec

log = logging.getLogger("headrace")

_WATCH_SECONDS = 1
_SETTLE_SECONDS = 5  # wait this long for more new nodes: they come in groups, and each new stream costs a few seconds
_RECHECK_SECONDS = 600  # how long a node that failed its preflight check stays out of the pool
_MAX_FAILURES_IN_A_ROW = 4


class StreamHandle(NamedTuple):
    """A `Stream` actor, and its number among the streams that the dispatcher has started, counting from 1."""

    number: int
    stream: Any


class StreamFailure(NamedTuple):
    """A rank's report that a stream could not give it a block."""

    stream_number: int
    cause: str | None  # None if nothing broke, but the rank went back to an earlier round, as after a restart


def _nothing() -> None:
    """Does nothing. As a pending task, it shows the autoscaler a demand for CPUs."""


class Dispatcher:
    """A Ray actor that starts a stream when a rank asks for one, and kills it after a fault or a change of nodes.

    The ranks call it concurrently, and a thread of its own watches the nodes.
    """

    def __init__(
        self,
        spec: StreamSpec,
        demand: Demand,
        placement: Placement,
        stores: Stores,
        requirements: preflight.Requirements,
        monitor: Any,
    ) -> None:
        forward_logs(monitor)
        self._spec, self._demand, self._placement = spec, demand, placement
        self._stores, self._requirements, self._monitor = stores, requirements, monitor
        self._approved_nodes = set(placement.nodes)  # those that need no further preflight check
        self._barred_until: dict[Node, float] = {}
        self._handle: StreamHandle | None = None
        self._streams_started = 0
        self._failures, self._failed_round, self._failure_message = 0, -1, ""
        self._cpu_requests: list[Any] = []
        self._lock = threading.Lock()
        self._ask_for_missing_cpus()
        in_background(self._watch_nodes)

    def running_stream(self, round_: int, failure: StreamFailure | None = None) -> StreamHandle:
        """Returns the running stream, first starting one for this round if there is none or `failure` is about it.

        Raises once the stream has failed several times without getting further.
        """
        with self._lock:
            if failure and self._handle and failure.stream_number == self._handle.number:
                self._kill_stream()
                if failure.cause:
                    self._count_failure(round_, failure.cause)
            if self._failures >= _MAX_FAILURES_IN_A_ROW:
                raise HeadraceError(self._failure_message)
            if not self._handle:
                # A rank asks one round ahead, so another may still be waiting for the round before.
                self._start_stream(max(0, round_ - 1) if failure and failure.cause else round_)
            assert self._handle
            return self._handle

    def release(self, handle: int | None = None) -> None:
        """Frees the pool until a rank asks again. Given a stream's number, it acts only if that stream is running."""
        with self._lock:
            if self._handle and handle in (None, self._handle.number):
                self._kill_stream()

    def state(self) -> tuple[Placement, Stores, StreamHandle | None]:
        return self._placement, self._stores, self._handle

    def _count_failure(self, round_: int, cause: str) -> None:
        has_progressed = round_ > self._failed_round + 1
        self._failures = 1 if has_progressed else self._failures + 1
        self._failed_round = round_
        ticket = next(self._spec.tickets(round_))
        self._failure_message = f"The actor pool failed {self._failures} times at step {ticket.step}: {cause}"
        if self._failures < _MAX_FAILURES_IN_A_ROW:
            log.warning(f"The actor pool or a row store failed; restarting at step {ticket.step}. {cause}")

    def _kill_stream(self) -> None:
        if self._handle:
            ray.kill(self._handle.stream)
        self._handle = None
        self._monitor.note_pool.remote(ready=False)

    def _start_stream(self, first_round: int) -> None:
        spec, placement = self._spec, unreserved_if_busy(self._placement, self._demand)
        stores_match_nodes = list(self._stores.by_node) == [node.id for node in placement.nodes]
        if self._streams_started or not stores_match_nodes:  # the first stream finds the stores already reading
            ticket = next(spec.tickets(first_round))
            visit = self._stores.access_order.visit_at(split=ticket.split, step=ticket.step)
            self._stores = self._stores.on(placement.nodes, clients=placement.actors, visit=visit)
        actor = nodes.pinned(Stream, max_concurrency=spec.world_size + 3)
        self._streams_started += 1
        self._handle = StreamHandle(
            self._streams_started, actor.remote(spec, first_round, placement, self._stores, self._monitor)
        )
        self._spec = replace(spec, throttled=False)  # only the first stream is throttled

    def _watch_nodes(self) -> None:
        """Follows the cluster for ever: at once if the pool loses a node, and otherwise once the nodes have settled."""
        last_seen, changed_at = nodes.alive(), time.monotonic()
        while True:
            time.sleep(_WATCH_SECONDS)
            alive = nodes.alive()
            if alive != last_seen:
                last_seen, changed_at = alive, time.monotonic()
            lost = [node for node in self._placement.nodes if node not in alive]
            if lost or time.monotonic() > changed_at + _SETTLE_SECONDS:
                try:
                    self._update_placement(alive, lost)
                except RayError as error:
                    log.warning(f"Cannot follow the cluster's change yet: {error}")

    def _update_placement(self, alive: list[Node], lost: list[Node]) -> None:
        """Plans the pool on the live nodes that pass their preflight check, and moves it if its nodes would change."""
        while usable := [node for node in alive if self._barred_until.get(node, 0) < time.monotonic()]:
            placement = plan_placement(self._demand, usable, shrink_to_fit=True)
            if unchecked := [node for node in placement.nodes if node not in self._approved_nodes]:
                self._approve_or_bar(unchecked)
                continue
            if placement.nodes != self._placement.nodes:
                self._move_pool(placement, lost)
            return

    def _approve_or_bar(self, unchecked: list[Node]) -> None:
        problems = preflight.problems(unchecked, self._requirements)
        self._approved_nodes |= set(unchecked) - problems.keys()
        self._barred_until |= dict.fromkeys(problems, time.monotonic() + _RECHECK_SECONDS)
        for problem in problems.values():
            log.warning(f"Leaving a node out of the pool. {problem}")

    def _move_pool(self, placement: Placement, lost: list[Node]) -> None:
        """Kills the stream, so that the next rank to ask starts one with this placement."""
        reason = f"Lost node {', '.join(map(str, lost))}" if lost else "The cluster has changed"
        size = f"{placement.actors} actor(s) on {len(placement.nodes)} node(s)"
        log.log(logging.WARNING if lost else logging.INFO, f"{reason}; going on with {size}.")
        with self._lock:
            self._placement, self._failures = placement, 0
            self._kill_stream()
        self._ask_for_missing_cpus()

    def _ask_for_missing_cpus(self) -> None:
        """Shows the autoscaler a pending task for each missing actor.

        No present node may run these tasks, and they vanish with this actor.
        """
        for request in self._cpu_requests:
            ray.cancel(request)
        task = ray.remote(num_cpus=self._placement.cpus_per_actor or 1, label_selector=nodes.new_cpu_node())(_nothing)
        self._cpu_requests = [task.remote() for _ in range(self._placement.missing_actors)]
