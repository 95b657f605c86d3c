"""The actor that runs tickets through Ray Data's pool, and hands each rank its blocks.

It owns the pool and the blocks, so killing it clears both away, whatever state they are in.
"""

import gc
import threading
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

import ray

from headrace.background import in_background
from headrace.order.tickets import Ticket
from pipelines.cluster import ray_internals, session
from pipelines.cluster.nodes import among
from pipelines.cluster.placement import Placement
from pipelines.store.stores import Stores
from pipelines.stream.pool import BuildSamples, BuildTicket
from pipelines.stream.rank_queues import RankQueues
from pipelines.stream.spec import StartupThrottle, StreamSpec

if TYPE_CHECKING:
    import ray.data

_EARLY_ROUNDS = 2  # the rounds that a throttled pool builds before a rank asks for more
# An early block is late if it is missing this long after the pool's newest actor became ready. On two busy cores, a
# first block takes up to half of that.
_LATE_SECONDS = 8


def ticket_dataset(
    spec: StreamSpec,
    tickets: list[Ticket],
    placement: Placement,
    stores: Stores,
    monitor: Any,
    *,
    packed: bool,
    throttle: StartupThrottle | None = None,
) -> "ray.data.Dataset":
    """Returns a lazy dataset in which the pool builds a block for each ticket, in order.

    If `packed`, a block is the one row that `blocks.unpack` reads. Otherwise it has a row for each sample.
    """
    import ray.data

    # Not `from_arrow`, which runs a task for each block and so waits for a whole free CPU.
    source = ray.data.from_items([ticket._asdict() for ticket in tickets], override_num_blocks=len(tickets))
    context, in_flight = source.context, spec.prefetch_tickets
    context.execution_options.preserve_order = True
    context.target_max_block_size = None  # one ticket, one block
    context.execution_no_progress_timeout_s = -1  # a trainer may pause for as long as it likes
    context.memory_usage_poll_interval_s = None  # or each ticket starts a thread
    session.silence_progress(source, verbose=spec.verbose)
    budget_bytes = 2 * spec.block_bytes * (in_flight * placement.actors + 2 * len(spec.ranks))
    limits = context.execution_options.resource_limits
    context.execution_options.resource_limits = limits.copy(object_store_memory=budget_bytes)
    return source.map_batches(
        BuildTicket if packed else BuildSamples,
        fn_constructor_args=(spec, stores, monitor, throttle),
        batch_size=None,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(size=placement.actors, max_tasks_in_flight_per_actor=in_flight),
        num_cpus=placement.cpus_per_actor,
        label_selector=among(placement.nodes),
    )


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
        self._stores, self._monitor, self._spec = stores, monitor, spec
        self._last_early_round = first_round + _EARLY_ROUNDS - 1
        self._more_wanted = threading.Event()
        throttle = None
        if spec.throttled:
            early = frozenset(islice(spec.tickets(first_round), _EARLY_ROUNDS * len(ranks)))
            throttle = StartupThrottle(early, ray.get_runtime_context().current_actor.lift_when_wanted.remote())
        segments = spec.segments(first_round, placement.actors)
        datasets = (
            ticket_dataset(spec, tickets, placement, stores, monitor, packed=True, throttle=throttle)
            for tickets in segments
        )
        in_background(self._run, datasets)

    def _run(self, datasets: Iterator["ray.data.Dataset"]) -> None:
        """Queues the blocks of each segment in turn, while another thread prepares the next segment's dataset."""
        try:
            if self._spec.is_private:
                ray_internals.without_data_helpers()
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

    def lift_when_wanted(self) -> None:
        """Waits until a rank asks for a round after the early ones, or one is late. Then lifts the stores' throttle.

        The reference to this call is `StartupThrottle.lifted`, so its return lifts the pool's throttle too.
        """
        self._more_wanted.wait()
        self._stores.lift_throttle()

    def take(self, rank: int, round_: int, seconds: float) -> list[Any]:
        """Returns a list with the block's object reference, or an empty one if it does not arrive within `seconds`."""
        if round_ > self._last_early_round:
            self._more_wanted.set()
        block = self._queues.take(rank - self._ranks.start, round_, seconds)
        if block is None and self._spec.throttled and not self._more_wanted.is_set():
            self._lift_if_late()
        return [] if block is None else [block]

    def _lift_if_late(self) -> None:
        """An actor takes its tickets in any order, so an early one that is late may be behind one that is held back."""
        if ray.get(self._monitor.pool_seconds.remote()) > _LATE_SECONDS:
            self._more_wanted.set()

    def laggards(self) -> list[int]:
        return [self._ranks[number] for number in self._queues.laggards()]
