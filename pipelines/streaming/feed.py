"""A course of training as Ray Data streams: tickets → actor pool → a split for each rank."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

import psutil
import pyarrow as pa
import ray
import ray.data

from pipelines import memory
from pipelines.core.errors import HeadraceError, human_bytes
from pipelines.core.ledger import Ledger
from pipelines.core.tickets import TRAINING, Course, Ticket
from pipelines.core.tour import Tour
from pipelines.fill import Split
from pipelines.pipeline import Pipeline
from pipelines.settings import Loader
from pipelines.streaming import blocks, monitor, session
from pipelines.streaming.pool import FillSamples, FillTicket
from pipelines.streaming.resources import Shares, share_cpus
from pipelines.streaming.store import RowStore
from pipelines.tasks.base import Batch

log = logging.getLogger("headrace")

_TICKET_SECONDS = 0.5
_TICKET_BYTES = 48 * 2**20
# Ray stores every ticket of a stream before it runs the first, so a long run is a series of streams.
_SEGMENT_TICKETS_PER_ACTOR = 2000
_STORE_SHARE = 0.7  # of a node's object store; the rest carries blocks


@dataclass(frozen=True, kw_only=True)
class Feed:
    """Holds the stores alive. It is pickled to the ranks, so that they can restart streams on their own."""

    splits: list[Split]
    course: Course
    loader: Loader
    shares: Shares
    world_size: int
    ticket_steps: int
    stores: dict[str, Any]  # by node
    monitor: Any

    @classmethod
    def open(
        cls,
        pipe: Pipeline,
        course: Course,
        *,
        world_size: int,
        cpus_per_rank: float | Literal["auto"] | None = None,
        ledger: Ledger | None = None,
        report: monitor.Report | None = None,
    ) -> "Feed":
        """Starts the stores, which begin to read. Without `cpus_per_rank`, the ranks are the caller's own."""
        connect(pipe)
        loader = pipe.settings.loader
        splits = pipe.splits if course.val_steps else [pipe.split]
        shares = share_cpus(
            ray.cluster_resources().get("CPU", 0),
            loader,
            ranks=world_size,
            cpus_per_rank=cpus_per_rank or "auto",
            ranks_are_ours=cpus_per_rank is not None,
        )
        events = monitor.start(ledger or Ledger(pipe.settings.data.max_bad_rows), report)
        return cls(
            splits=splits,
            course=course,
            loader=loader,
            shares=shares,
            world_size=world_size,
            ticket_steps=_ticket_steps(pipe.split, loader, world_size=world_size, actors=shares.actors),
            stores=_start_stores(pipe, splits, course, events, clients=shares.actors),
            monitor=events,
        )

    def samples(self) -> ray.data.Dataset:
        """The whole course, with a row for each sample."""
        tickets = list(self.course.tickets(ticket_steps=self.ticket_steps, world_size=self.world_size))
        return self._stream(tickets, FillSamples) if tickets else ray.data.from_items([])

    def batches(self, rank: int, share: Callable[[Callable[[], Any]], Any]) -> Iterator[Batch]:
        """A rank's batches. `share(make)` must give every rank what `make()` returns on one of them."""
        for tickets in self._segments():
            iterators = share(lambda: self._stream(tickets, FillTicket).streaming_split(self.world_size))  # noqa: B023
            received = iterators[rank].iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=1)
            yield from self._checked(received, tickets[rank :: self.world_size])

    def _segments(self) -> Iterator[list[Ticket]]:
        tickets = self.course.tickets(ticket_steps=self.ticket_steps, world_size=self.world_size)
        rounds = max(1, _SEGMENT_TICKETS_PER_ACTOR * self.shares.actors // self.world_size)
        while segment := list(islice(tickets, rounds * self.world_size)):
            yield segment

    def _checked(self, received: Iterable[pa.Table], due: list[Ticket]) -> Iterator[Batch]:
        """That equal blocks go round the ranks in order is Ray's behaviour, not its contract."""
        for block, expected in zip(received, due, strict=True):
            ticket, steps = blocks.unpack(block)
            if ticket != expected:
                raise RuntimeError(f"Ray delivered {ticket} in place of {expected}.")
            for batch, faults in steps:
                monitor.count_faults(self.monitor, faults)
                yield batch

    def _stream(self, tickets: list[Ticket], actor: type) -> ray.data.Dataset:
        table = pa.Table.from_pylist([ticket._asdict() for ticket in tickets])
        dataset = ray.data.from_arrow([table.take([row]) for row in range(len(tickets))])
        context, in_flight = dataset.context, self.loader.prefetch_tickets
        context.execution_options.preserve_order = True
        context.target_max_block_size = None  # one ticket, one block
        context.execution_no_progress_timeout_s = -1  # a trainer may pause for as long as it likes
        session.quieten(dataset)
        block_bytes = self.ticket_steps * _step_bytes(self.splits[TRAINING], self.world_size)
        budget = max(2**26, 2 * block_bytes * (in_flight * self.shares.actors + 2 * self.world_size))
        limits = context.execution_options.resource_limits
        context.execution_options.resource_limits = limits.copy(object_store_memory=budget)
        return dataset.map_batches(
            actor,
            fn_constructor_args=(self.splits, self.stores, self.monitor, self.world_size),
            batch_size=None,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(size=self.shares.actors, max_tasks_in_flight_per_actor=in_flight),
            num_cpus=self.shares.cpus_per_actor,
        )


def connect(pipe: Pipeline) -> None:
    """A private cluster gets a larger object store than Ray's default only if the row store needs it."""
    plans, limit = [split.plan for split in pipe.splits], pipe.settings.cache.memory_bytes
    wanted = memory.bytes_for_two_windows(plans) if limit == "auto" else min(limit, 2 * memory.table_bytes(plans))
    size, available = int(1.1 * wanted / _STORE_SHARE), psutil.virtual_memory().available
    session.connect(
        pipe.settings.ray, object_store_bytes=min(size, available * 3 // 4) if size > available / 4 else None
    )


def _step_bytes(split: Split, world_size: int) -> int:
    kept_bytes = split.plan.group_bytes.sum() // split.plan.num_rows if split.keep else 0
    return int(split.samples.cost.bytes + kept_bytes + 16) * split.plan.rank_batch_size(world_size)


def _ticket_steps(split: Split, loader: Loader, *, world_size: int, actors: int) -> int:
    """Long enough to hide Ray's overhead, yet short enough that one epoch keeps every actor busy."""
    if loader.ticket_steps != "auto":
        return loader.ticket_steps
    by_time = _TICKET_SECONDS / (split.samples.cost.seconds * split.plan.rank_batch_size(world_size))
    by_bytes = _TICKET_BYTES / _step_bytes(split, world_size)
    return max(1, round(min(by_time, by_bytes, split.plan.steps_per_epoch * world_size / actors)))


def _start_stores(pipe: Pipeline, splits: list[Split], course: Course, events: Any, *, clients: int) -> dict[str, Any]:
    nodes = {n["NodeID"]: n["Resources"] for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU")}
    tour, asked = Tour([split.plan for split in splits]), pipe.settings.cache.memory_bytes
    room = int(_STORE_SHARE * min(resources["object_store_memory"] for resources in nodes.values()))
    limit = room if asked == "auto" else min(asked, room)
    if limit == room and room * len(nodes) < (need := memory.bytes_for_two_windows(tour.plans)):
        raise HeadraceError(
            f"Two shuffle windows take {human_bytes(need)}, but Ray's object store has room for only "
            f"{human_bytes(room * len(nodes))}. Lower shuffle.window_bytes, or give Ray more memory."
        )
    memory.check_limit(tour.plans, limit, nodes=len(nodes))
    if asked != "auto" and limit < min(asked, memory.table_bytes(tour.plans) / len(nodes)):
        log.warning(
            f"cache.memory_bytes={human_bytes(asked)} does not fit Ray's object store; using {human_bytes(limit)}."
        )
    epoch, positions = splits[TRAINING].plan.positions(step=course.start_step, steps=1, rank=0, world_size=1)
    window = splits[TRAINING].plan.window_at(epoch, int(positions[0]))
    stores = {}
    for number, node in enumerate(sorted(nodes)):
        placed = ray.remote(num_cpus=0, max_concurrency=clients + 2, label_selector={"ray.io/node-id": node})
        stores[node] = placed(RowStore).remote(
            [split.index for split in splits],
            tour,
            pipe.storage,
            events,
            number=number,
            stores=len(nodes),
            limit_bytes=limit,
            read_ahead=pipe.settings.loader.read_ahead,
            clients=clients,
        )
        stores[node].references.remote([], tour.stop(split=TRAINING, epoch=epoch, window=window), "start")
    return stores
