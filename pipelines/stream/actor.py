"""The actor that runs tickets through Ray Data's pool, and hands each rank its blocks.

It owns the pool and the blocks, so killing it clears both away, whatever state they are in.
"""

import gc
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import ray

from headrace.background import in_background
from headrace.order.tickets import Ticket
from pipelines.cluster.actor_pool import dataset_of, map_on_pool
from pipelines.cluster.placement import Placement
from pipelines.store.stores import Stores
from pipelines.stream.pool import BuildTicket
from pipelines.stream.rank_queues import RankQueues
from pipelines.stream.spec import StreamSpec

if TYPE_CHECKING:
    import ray.data


def ticket_dataset(
    actor: type, spec: StreamSpec, tickets: list[Ticket], placement: Placement, stores: Stores, monitor: Any
) -> "ray.data.Dataset":
    """Returns a lazy dataset in which a pool of `actor`s builds a block for each ticket, in order."""
    source = dataset_of([ticket._asdict() for ticket in tickets], verbose=spec.verbose)
    context, in_flight = source.context, spec.prefetch_tickets
    context.execution_options.preserve_order = True
    context.target_max_block_size = None  # one ticket, one block
    context.execution_no_progress_timeout_s = -1  # a trainer may pause for as long as it likes
    context.memory_usage_poll_interval_s = None  # or each ticket starts a thread
    budget_bytes = 2 * spec.block_bytes * (in_flight * placement.actors + 2 * len(spec.ranks))
    limits = context.execution_options.resource_limits
    context.execution_options.resource_limits = limits.copy(object_store_memory=budget_bytes)
    at_once = min(2, in_flight) if spec.names_files else 1
    return map_on_pool(source, actor, spec, stores, monitor, placement=placement, in_flight=in_flight, at_once=at_once)


class Stream:
    """A Ray actor that runs its ranks' tickets, from `first_round` on, through its share of the pool, and queues them.

    Ray titles its process `ray::Stream`, after this class, and tests find the process by that title.
    """

    def __init__(self, spec: StreamSpec, first_round: int, placement: Placement, stores: Stores, monitor: Any) -> None:
        self._ranks = ranks = spec.ranks
        rounds_ahead = 2 + placement.actors // len(ranks)
        self._queues: RankQueues[Any] = RankQueues(
            world_size=len(ranks), first_round=first_round, rounds_ahead=rounds_ahead
        )
        segments = spec.segments(first_round, placement.actors)
        datasets = (ticket_dataset(BuildTicket, spec, tickets, placement, stores, monitor) for tickets in segments)
        in_background(self._run, datasets)

    def _run(self, datasets: Iterator["ray.data.Dataset"]) -> None:
        """Queues the blocks of each segment in turn, while another thread prepares the next segment's dataset."""
        try:
            current = next(datasets, None)
            while current is not None:
                bundles = current.iter_internal_ref_bundles()  # returns once the first is there
                following = in_background(next, datasets, None)
                for bundle in bundles:
                    for block in bundle.block_refs:
                        self._queues.put(block)
                current = following.result()
                gc.collect()  # a finished dataset is one large cycle, which Python would leave for many segments
        except Exception as error:
            self._queues.fail(error)

    def take(self, rank: int, round_: int, seconds: float) -> list[Any]:
        """Returns a list with the block's object reference, or an empty one if it does not arrive within `seconds`."""
        block = self._queues.take(rank - self._ranks.start, round_, seconds)
        return [] if block is None else [block]

    def laggards(self) -> list[int]:
        return [self._ranks[number] for number in self._queues.laggards()]
