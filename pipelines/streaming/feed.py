"""A course of training as Ray Data streams: tickets → actor pool → a split for each rank."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Literal

import psutil
import pyarrow as pa
import ray
import ray.data

from pipelines import memory
from pipelines.core.errors import HeadraceError
from pipelines.core.ledger import Ledger
from pipelines.core.tickets import TRAINING, Course, Ticket
from pipelines.core.tour import Tour
from pipelines.fill import Split
from pipelines.pipeline import Pipeline
from pipelines.settings import Loader
from pipelines.streaming import blocks, monitor, session
from pipelines.streaming.background import in_background
from pipelines.streaming.pool import FillSamples, FillTicket
from pipelines.streaming.resources import Shares, share_cpus
from pipelines.streaming.stores import OBJECT_STORE_SHARE, Stores
from pipelines.tasks.base import Batch

log = logging.getLogger("headrace")

_NOTICE_SECONDS = 90
_TICKET_SECONDS = 0.5
_TICKET_BYTES = 48 * 2**20
# Ray stores every ticket of a stream before it runs the first, so a long run is a series of streams.
_SEGMENT_TICKETS_PER_ACTOR = 2000


@dataclass(frozen=True, kw_only=True)
class Allotment:
    """A run's part of the cluster, when several run side by side, and the stores that they share."""

    parts: int = 1
    spare_cpus: float = 0
    stores: Stores | None = None

    def resources(self) -> dict[str, float]:
        total = ray.cluster_resources()
        return {"CPU": total.get("CPU", 0) / self.parts - self.spare_cpus, "GPU": total.get("GPU", 0) // self.parts}


WHOLE_CLUSTER = Allotment()


@dataclass(frozen=True, kw_only=True)
class Feed:
    """Holds the stores alive. It is pickled to the ranks, so that they can restart streams on their own."""

    splits: list[Split]
    course: Course
    loader: Loader
    shares: Shares
    world_size: int
    ticket_steps: int
    stores: Stores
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
        allotment: Allotment = WHOLE_CLUSTER,
    ) -> "Feed":
        """Starts the stores, which begin to read. Without `cpus_per_rank`, the ranks are the caller's own."""
        connect(pipe)
        loader = pipe.settings.loader
        splits = pipe.splits if course.val_steps else [pipe.split]
        shares = share_cpus(
            allotment.resources().get("CPU", 0),
            loader,
            ranks=world_size,
            cpus_per_rank=cpus_per_rank or "auto",
            ranks_are_ours=cpus_per_rank is not None,
        )
        events = monitor.start(ledger or Ledger(pipe.settings.data.max_bad_rows), report)
        stores = allotment.stores
        if not (stores and stores.hold(splits)):
            stores = Stores.start(pipe.settings, pipe.storage, splits, events, clients=shares.actors)
        for split, steps in islice(course.legs(), 1):
            epoch, positions = splits[split].plan.positions(step=steps[0], steps=1, rank=0, world_size=1)
            window = splits[split].plan.window_at(epoch, int(positions[0]))
            stores.begin_reading(Tour([s.plan for s in splits]).stop(split=split, epoch=epoch, window=window))
        return cls(
            splits=splits,
            course=course,
            loader=loader,
            shares=shares,
            world_size=world_size,
            ticket_steps=_ticket_steps(pipe.split, loader, world_size=world_size, actors=shares.actors),
            stores=stores,
            monitor=events,
        )

    def samples(self) -> ray.data.Dataset:
        """The whole course, with a row for each sample."""
        tickets = list(self.course.tickets(ticket_steps=self.ticket_steps, world_size=self.world_size))
        return self._stream(tickets, FillSamples) if tickets else ray.data.from_items([])

    def batches(self, rank: int = 0) -> Iterator[Batch]:
        """A rank's batches, as read-only arrays. Every rank must take all of its own, side by side, once."""
        for number, tickets in enumerate(self._segments()):
            if rank == 0:
                splits = self._stream(tickets, FillTicket).streaming_split(self.world_size)
                ray.get(self.monitor.offer.remote(number, [ray.put(splits)]))
            received = self._blocks(number, rank)
            for expected in tickets[rank :: self.world_size]:
                ticket, steps = blocks.unpack(self._waited_for(partial(next, received), expected))
                if ticket != expected:  # that equal blocks go round in order is Ray's behaviour, not its contract
                    raise RuntimeError(f"Ray delivered {ticket} in place of {expected}.")
                for batch, faults in steps:
                    monitor.count_faults(self.monitor, faults)
                    yield batch
            next(received, None)

    def _blocks(self, segment: int, rank: int) -> Iterator[pa.Table]:
        while not (offered := ray.get(self.monitor.offered.remote(segment))):
            time.sleep(0.05)
        yield from ray.get(offered[0])[rank].iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=1)

    def _waited_for(self, fetch: Callable[[], pa.Table], ticket: Ticket) -> pa.Table:
        """Says what a long wait is for, and ends one past `loader.timeout_seconds`."""
        coming, waited, limit = in_background(fetch), 0.0, self.loader.timeout_seconds
        while not wait([coming], min(_NOTICE_SECONDS, limit - waited)).done:
            waited = min(waited + _NOTICE_SECONDS, limit)
            if self.stores.counts().get("reading"):
                stage = "the row store is still reading from storage"
            else:
                stage = "storage is idle, so an actor is slow, stuck or short of a CPU, or another rank is behind"
            step = f"{self.splits[ticket.split].name} step {ticket.step}"
            message = f"Rank {ticket.rank} has waited {waited:g} s for {step}: {stage}."
            if waited >= limit:
                raise HeadraceError(f"{message} If that is to be expected, raise loader.timeout_seconds={limit:g}.")
            log.warning(message)
        return coming.result()

    def _segments(self) -> Iterator[list[Ticket]]:
        tickets = self.course.tickets(ticket_steps=self.ticket_steps, world_size=self.world_size)
        rounds = max(1, _SEGMENT_TICKETS_PER_ACTOR * self.shares.actors // self.world_size)
        while segment := list(islice(tickets, rounds * self.world_size)):
            yield segment

    def _stream(self, tickets: list[Ticket], actor: type) -> ray.data.Dataset:
        # Not `from_arrow`, which runs a task for each block and so waits for a whole free CPU.
        dataset = ray.data.from_items([ticket._asdict() for ticket in tickets], override_num_blocks=len(tickets))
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
            fn_constructor_args=(self.splits, self.stores.by_node, self.monitor, self.world_size),
            batch_size=None,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(size=self.shares.actors, max_tasks_in_flight_per_actor=in_flight),
            num_cpus=self.shares.cpus_per_actor,
        )


def connect(pipe: Pipeline) -> None:
    """A private cluster gets a larger object store than Ray's default only if the row store needs it."""
    plans, limit = [split.plan for split in pipe.splits], pipe.settings.cache.memory_bytes
    wanted = memory.bytes_for_two_windows(plans) if limit == "auto" else min(limit, 2 * memory.table_bytes(plans))
    size, available = int(1.1 * wanted / OBJECT_STORE_SHARE), psutil.virtual_memory().available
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
