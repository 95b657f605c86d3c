"""The feed on Ray, which turns a step range into each rank's batches: tickets → actor pool → blocks → batches."""

import time
from collections import Counter
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any

import ray

from headrace.background import in_background
from headrace.batching.engine import Feed
from headrace.batching.stage_times import StageTimes
from headrace.order.tickets import TRAINING
from headrace.samples.base import Batch, widened
from pipelines.cluster import metrics
from pipelines.cluster.monitor import MonitorClient
from pipelines.cluster.placement import Demand, Placement, unreserved_if_busy
from pipelines.stream import blocks
from pipelines.stream.actor import ticket_dataset
from pipelines.stream.delivery import Delivery
from pipelines.stream.pool import BuildSamples
from pipelines.stream.spec import StreamSpec

if TYPE_CHECKING:
    import ray.data

_POLL_ROUNDS = 8
_REPORTS_A_SECOND = 10  # the most that all ranks together send to the monitor, with their blocks' stage times


@dataclass(frozen=True, eq=False)
class RayFeed(Feed):
    """Gives the ranks their batches, through any restart of the stream.

    The driver opens it and pickles it to the ranks, which is cheap. Its actors all end with the last of those copies.
    """

    spec: StreamSpec
    placement: Placement  # as planned at the start; the dispatcher has the current one
    demand: Demand
    dispatcher: Any
    first_round: int = 0  # where ranks begin if they name no training step

    @property
    def monitor(self) -> MonitorClient:
        return MonitorClient(self.dispatcher)

    @property
    def ticket_steps(self) -> int:
        return self.spec.ticket_steps

    def stage_times(self) -> StageTimes:
        placement, stores, _ = ray.get(self.dispatcher.state.remote())
        return StageTimes.from_counts(
            ray.get(self.dispatcher.add_time.remote({})),
            stores.counts(),
            orders=stores.access_order.orders,
            world_size=self.world_size,
            nodes=len(placement.nodes),
            actors=placement.actors,
            ticket_steps=self.ticket_steps,
        )

    def store_counts(self) -> dict[str, int]:
        _, stores, _ = ray.get(self.dispatcher.state.remote())
        return stores.counts()

    def samples(self) -> "ray.data.Dataset":
        """Returns the whole step range as a dataset with a row for each sample. It does not follow changes of nodes."""
        import ray.data

        if not (tickets := list(self.spec.tickets())):
            return ray.data.from_items([])
        _, stores, _ = ray.get(self.dispatcher.state.remote())
        placement = unreserved_if_busy(self.placement, self.demand)
        return ticket_dataset(BuildSamples, self.spec, tickets, placement, stores, self.dispatcher)

    def from_validation_after(self, steps_done: int) -> "RayFeed":
        """The same feed, for restarted ranks that begin with the validation that follows so many training steps."""
        if steps_done == self.step_range.start_step:
            return self
        return replace(self, first_round=self._first_round(steps_done - 1) + 1)

    def warm_up(self, start_step: int | None = None) -> None:
        """Starts the pool before the ranks ask, unless it might take CPUs that they need on some node."""
        ray.get(self.dispatcher.release.remote())
        if self.placement.apart or len(self.placement.nodes) == 1:
            for stream in range(self.spec.streams):
                self.dispatcher.running_stream.remote(self._first_round(start_step), None, stream)

    def _batches(
        self, rank: int, start_step: int | None, meanwhile: Callable[[], object]
    ) -> Generator[Batch, None, None]:
        spec, monitor, first_round = self.spec, self.monitor, self._first_round(start_step)
        delivery = Delivery(self.dispatcher, spec.stream_of(rank), rank, self.demand.loader.timeout_seconds)
        tickets, exported = spec.tickets(first_round, range(rank, rank + 1)), metrics.RankMetrics(rank)

        def poll() -> None:
            meanwhile()
            if rank == 0 and self.demand.cpus_per_rank is None:  # no driver of ours is there to show the workers' logs
                monitor.drain()

        finished = False
        try:
            prefetched: Future[Any] | None = None
            unreported, report_at = Counter[str](), 0.0
            for round_, (expected, next_ticket) in enumerate(pairwise(chain(tickets, [None])), first_round):
                assert expected
                name, began = f"{spec.names[expected.split]} step {expected.step}", time.monotonic()
                block = delivery.waited_for(prefetched or in_background(delivery.block, round_), name, poll)
                prefetched = in_background(delivery.block, round_ + 1) if next_ticket else None
                ticket, steps, stage_seconds = blocks.unpack(block)
                unreported.update(stage_seconds, steps=ticket.steps)
                exported.note(samples=len(steps) * len(steps[0].batch["valid"]), wait_seconds=time.monotonic() - began)
                if next_ticket is None or began > report_at:
                    self.dispatcher.add_time.remote(unreported)
                    unreported, report_at = Counter(), began + max(1, spec.world_size / _REPORTS_A_SECOND)
                if next_ticket is None or round_ % _POLL_ROUNDS == 0:
                    poll()
                if ticket != expected:
                    raise RuntimeError(f"Ray delivered {ticket} in place of {expected}.")
                # A checkpoint's step may lie in the middle of a ticket.
                steps_done = max(0, start_step - ticket.step) if start_step and ticket.split == TRAINING else 0
                for batch, bad_rows in steps[steps_done:]:
                    monitor.count_bad_rows(bad_rows)
                    yield widened(batch, spec.narrow)
            finished = True
        finally:
            delivery.close(free_the_pool=not finished)

    def _first_round(self, start_step: int | None) -> int:
        """Returns the round that holds this training step, or `first_round` if none is given."""
        if start_step is None:
            return self.first_round
        return self.step_range.round_of(start_step, ticket_steps=self.ticket_steps)
