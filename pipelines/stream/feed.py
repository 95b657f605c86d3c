"""The feed, which turns a step range into each rank's batches: tickets → actor pool → blocks → batches."""

import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import psutil
import ray

from headrace.background import in_background
from headrace.batching import lane_advice, ticket_size
from headrace.batching.bad_rows import BadRowLog
from headrace.batching.cursor import Cursor
from headrace.batching.split import Split
from headrace.batching.stage_times import StageTimes
from headrace.errors import HeadraceError
from headrace.lake import cache_size
from headrace.local import machine
from headrace.order.access_order import AccessOrder
from headrace.order.tickets import TRAINING, StepRange
from headrace.pipeline.pipeline import Pipeline
from headrace.samples.base import Batch, widened
from pipelines.cluster import metrics, monitor, nodes, preflight, session
from pipelines.cluster.placement import Demand, Placement, count_streams, plan_placement, unreserved_if_busy
from pipelines.store.stores import OBJECT_STORE_SHARE, Stores
from pipelines.stream import blocks
from pipelines.stream.actor import ticket_dataset
from pipelines.stream.delivery import Delivery
from pipelines.stream.dispatcher import STREAM_THREADS, Dispatcher
from pipelines.stream.spec import StreamSpec

if TYPE_CHECKING:
    import ray.data

_POLL_ROUNDS = 8
_REPORTS_A_SECOND = 10  # the most that all ranks together send to the monitor, with their blocks' stage times


@dataclass(frozen=True, kw_only=True)
class Feed:
    """Gives the ranks their batches, through any restart of the stream.

    The driver opens it and pickles it to the ranks, which is cheap. It keeps the row stores and the pool alive.
    """

    spec: StreamSpec
    placement: Placement  # as planned at the start; the dispatcher has the current one
    demand: Demand
    dispatcher: Any
    cursor: Cursor | None = None  # only a user's feed has one; a run keeps its state in its own folder

    @classmethod
    def open(
        cls,
        pipe: Pipeline,
        step_range: StepRange,
        *,
        world_size: int,
        demand: Demand | None = None,
        bad_row_log: BadRowLog | None = None,
        report: monitor.Report | None = None,
        stores: Stores | None = None,
        cursor: Cursor | None = None,
    ) -> "Feed":
        """Connects to Ray, checks the nodes, and starts the dispatcher and the row stores.

        The stores begin to read at once, while the pool starts only when it is asked for. If the given `stores` hold
        the same tables, they are used instead. Without a `demand`, the ranks are taken to be the user's own processes.
        """
        connect(pipe)
        settings, loader = pipe.settings, pipe.settings.loader
        demand = demand or Demand(loader=loader, ranks=world_size, can_grow=nodes.can_grow(settings.ray))
        splits = pipe.splits if step_range.val_steps else [pipe.split]
        placement = plan_placement(demand, nodes.at_least_one(settings.ray, loader.timeout_seconds))
        requirements = preflight.pool_requirements(settings, pipe.storage, [split.index for split in splits])
        if not (is_private := session.is_private(settings.ray)):
            preflight.check(placement.nodes, requirements)
        name = f"headrace-{uuid.uuid4().hex}"
        actor = nodes.pinned(Dispatcher, name=name, concurrency_groups=STREAM_THREADS)
        dispatcher = actor.remote(bad_row_log or BadRowLog(settings.data.max_bad_rows), report)
        ranks_are_ours = demand.cpus_per_rank is not None
        throttled = ranks_are_ours and not placement.apart
        if not (stores and stores.serve([split.index for split in splits])):
            # A handle that is got by name keeps nothing alive. With ours, it and its stores would keep each other.
            stores = start_stores(pipe, splits, placement, ray.get_actor(name), step_range, throttled=throttled)
        room = stores.limit_bytes * len(placement.nodes)
        ticket_steps = ticket_size.steps(pipe.split, loader, world_size=world_size, actors=placement.actors, room=room)
        spec = StreamSpec(
            splits=ray.put(splits),
            names=[split.name for split in splits],
            narrow=pipe.split.narrow,
            step_range=step_range,
            world_size=world_size,
            ticket_steps=ticket_steps,
            block_bytes=ticket_size.block_bytes(pipe.split, steps=ticket_steps, world_size=world_size),
            prefetch_tickets=loader.prefetch_tickets,
            verbose=settings.ray.verbose,
            is_private=is_private,
            throttled=throttled,
            streams=count_streams(placement, demand),
        )
        if pipe.split.training:
            lane_advice.advise(pipe.split.batcher, trainer_nodes=spec.streams)
        if ranks_are_ours:  # the pool may be planned again, but the ranks keep the CPUs that they have
            demand = replace(demand, cpus_per_rank=placement.cpus_per_rank)
        dispatcher.serve.remote(spec, demand, placement, stores, requirements)
        return cls(spec=spec, placement=placement, demand=demand, dispatcher=dispatcher, cursor=cursor)

    @property
    def monitor(self) -> Any:
        return self.dispatcher

    @property
    def step_range(self) -> StepRange:
        return self.spec.step_range

    @property
    def world_size(self) -> int:
        return self.spec.world_size

    @property
    def ticket_steps(self) -> int:
        return self.spec.ticket_steps

    @property
    def stores(self) -> Stores:
        """The current row stores, which change with the cluster's nodes."""
        _, stores, _ = ray.get(self.dispatcher.state.remote())
        return stores

    def stage_times(self) -> StageTimes:
        """Returns where the pool's time has gone so far, in seconds for a step."""
        placement, stores, _ = ray.get(self.dispatcher.state.remote())
        return StageTimes.from_counts(
            ray.get(self.monitor.add_time.remote({})),
            stores.counts(),
            orders=stores.access_order.orders,
            world_size=self.world_size,
            nodes=len(placement.nodes),
            actors=placement.actors,
            ticket_steps=self.ticket_steps,
        )

    def store_counts(self) -> dict[str, int]:
        return self.stores.counts()

    def show_notices(self) -> None:
        monitor.events(self.monitor)

    def state_dict(self) -> dict[str, Any]:
        """The step that this process has reached, with the recipe and files. `pipe.feed(state=…)` goes on from it."""
        if not self.cursor:
            raise HeadraceError("Only a feed that pipe.feed() opened has a state.")
        return self.cursor.state_dict()

    def samples(self) -> "ray.data.Dataset":
        """Returns the whole step range as a dataset with a row for each sample. It does not follow changes of nodes."""
        import ray.data

        if not (tickets := list(self.spec.tickets())):
            return ray.data.from_items([])
        placement = unreserved_if_busy(self.placement, self.demand)
        return ticket_dataset(self.spec, tickets, placement, self.stores, self.monitor, packed=False)

    def warm_up(self, start_step: int | None = None) -> None:
        """Starts the pool before the ranks ask, unless it might take CPUs that they need on some node."""
        ray.get(self.dispatcher.release.remote())
        if self.placement.apart or len(self.placement.nodes) == 1:
            for stream in range(self.spec.streams):
                self.dispatcher.running_stream.remote(self._first_round(start_step), None, stream)

    def batches(
        self, rank: int = 0, start_step: int | None = None, *, meanwhile: Callable[[], object] = lambda: None
    ) -> Iterator[Batch]:
        """Yields one rank's batches, as read-only arrays.

        All ranks must take theirs side by side, since a stream runs only a few rounds ahead of its slowest.
        Restarted ranks call it again, with the step of their checkpoint. `meanwhile` is called every few rounds, and
        about once a second during a wait.
        """
        spec, first_round = self.spec, self._first_round(start_step)
        if not 0 <= rank < spec.world_size:
            raise HeadraceError(f"There is no rank {rank} of {spec.world_size}; ranks count from 0.")
        delivery = Delivery(self.dispatcher, spec.stream_of(rank), rank, self.demand.loader.timeout_seconds)
        tickets, exported = spec.tickets(first_round, range(rank, rank + 1)), metrics.RankMetrics(rank)

        def poll() -> None:
            meanwhile()
            if rank == 0 and self.demand.cpus_per_rank is None:  # no driver of ours is there to show the workers' logs
                self.show_notices()

        finished = False
        try:
            prefetched: Future[Any] | None = None
            unreported, report_at = Counter[str](), 0.0
            for round_, (expected, next_ticket) in enumerate(pairwise(_then_none(tickets)), first_round):
                name, began = f"{spec.names[expected.split]} step {expected.step}", time.monotonic()
                block = delivery.waited_for(prefetched or in_background(delivery.block, round_), name, poll)
                prefetched = in_background(delivery.block, round_ + 1) if next_ticket else None
                ticket, steps, stage_seconds = blocks.unpack(block)
                unreported.update(stage_seconds, steps=ticket.steps)
                exported.note(samples=len(steps) * len(steps[0].batch["valid"]), wait_seconds=time.monotonic() - began)
                if next_ticket is None or began > report_at:
                    self.monitor.add_time.remote(unreported)
                    unreported, report_at = Counter(), began + max(1, spec.world_size / _REPORTS_A_SECOND)
                if next_ticket is None or round_ % _POLL_ROUNDS == 0:
                    poll()
                if ticket != expected:
                    raise RuntimeError(f"Ray delivered {ticket} in place of {expected}.")
                # A checkpoint's step may lie in the middle of a ticket.
                steps_done = max(0, start_step - ticket.step) if start_step and ticket.split == TRAINING else 0
                for step, (batch, bad_rows) in enumerate(steps[steps_done:], ticket.step + steps_done):
                    monitor.count_bad_rows(self.monitor, bad_rows)
                    if self.cursor:
                        self.cursor.note(rank, step)
                    yield widened(batch, spec.narrow)
            finished = True
        finally:
            delivery.close(free_the_pool=not finished)

    def _first_round(self, start_step: int | None) -> int:
        """Returns the round that holds this training step, or round 0 if none is given."""
        step_range = self.spec.step_range
        if start_step is not None and start_step < step_range.start_step:
            raise HeadraceError(f"This feed begins at step {step_range.start_step}, after start_step={start_step}.")
        return 0 if start_step is None else step_range.round_of(start_step, ticket_steps=self.spec.ticket_steps)


def _then_none(items: Iterator[Any]) -> Iterator[Any]:
    yield from items
    yield None


def start_stores(
    pipe: Pipeline,
    splits: list[Split],
    placement: Placement,
    events: Any,
    step_range: StepRange,
    *,
    throttled: bool = False,
) -> Stores:
    """Starts a row store on each node of the pool, reading from the step range's first visit.

    `events` is the monitor, to which the stores send their logs.
    """
    access_order = AccessOrder([split.batcher for split in splits])
    visit = next((access_order.visit_at(split=split, step=steps[0]) for split, steps in step_range.phases()), 0)
    indexes = [split.index for split in splits]
    stores = Stores.plan(pipe.settings, pipe.storage, indexes, access_order, placement.nodes, events)
    return stores.on(placement.nodes, clients=placement.actors, visit=visit, throttled=throttled)


def connect(pipe: Pipeline) -> None:
    """Connects to Ray. A private cluster gets a larger object store than the default only if the row store needs it."""
    orders, limit = [split.order for split in pipe.splits], pipe.settings.cache.memory_bytes
    if limit == "auto":
        row_store_bytes = cache_size.bytes_for_two_windows(orders)
    else:
        row_store_bytes = min(limit, 2 * cache_size.table_bytes(orders))
    needed = int(1.1 * row_store_bytes / OBJECT_STORE_SHARE)
    available = min(psutil.virtual_memory().available, machine.memory_bytes())
    default_is_enough = needed <= available / 4
    session.connect(pipe.settings, object_store_bytes=None if default_is_enough else min(needed, available * 3 // 4))
