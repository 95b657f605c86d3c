"""Chooses how many steps a ticket has."""

from collections.abc import Iterator
from itertools import islice

from headrace.batching.split import Split
from headrace.config.pipeline_settings import Loader
from headrace.order.tickets import Ticket
from headrace.samples.base import Cost

_ON_RAY = Cost(seconds=0.5, bytes=48 * 2**20)  # enough to hide Ray's overhead
_READ_GROUPS = 512  # a ticket waits for each of its row groups, so it spans about so many, or else one window
_HEADER_BYTES = 2**11
_UNKNOWN_BYTES = 2**23  # allowed for a block whose task cannot tell the size of its samples


def block_bytes(split: Split, *, steps: int, world_size: int) -> int:
    """A guess at the size of a built ticket of `steps` steps."""
    extra = _HEADER_BYTES if split.samples.cost.bytes or split.measured.bytes else _UNKNOWN_BYTES
    return steps * split.cost.bytes * split.batcher.rank_batch_size(world_size) + extra


def steps(split: Split, loader: Loader, *, world_size: int, actors: int, room: int, target: Cost = _ON_RAY) -> int:
    """The steps in a ticket: up to `target` in work and size, yet so few that one epoch keeps every actor busy.

    `loader.ticket_steps` wins unless it is `auto`. `room` is the bytes of all row stores together. If the tickets under
    way span more rows than that holds, the actors that are ahead evict what the others still need.
    """
    if loader.ticket_steps != "auto":
        return loader.ticket_steps
    order, rows = split.order, split.batcher.rank_batch_size(world_size)
    limits = [
        target.seconds / (split.cost.seconds * rows),
        target.bytes / (split.cost.bytes * rows),
        split.batcher.steps_per_epoch * world_size / actors,
        max(1 / order.num_windows, _READ_GROUPS / len(order.group_bytes)) * split.batcher.steps_per_epoch,
    ]
    if (table_bytes := order.group_bytes.sum()) > room:
        spare_rows = order.num_samples * (room - order.largest_window_bytes) / table_bytes
        limits.append(spare_rows / (actors * loader.prefetch_tickets * rows))
    return max(1, round(min(limits)))


def with_early_start(tickets: Iterator[Ticket], split: Split, *, world_size: int) -> Iterator[Ticket]:
    """The same steps. If a window has very many row groups, the first ticket is cut into ever longer ones.

    Whole, it would wait for all of those row groups, where its first batch needs only a few.
    """
    groups, rows = len(split.order.group_bytes) / split.order.num_windows, split.batcher.rank_batch_size(world_size)
    for first in islice(tickets, 1):
        steps = 1
        while groups > _READ_GROUPS and steps < first.steps and steps * rows < groups:
            yield first._replace(steps=steps)
            first, steps = first._replace(step=first.step + steps, steps=first.steps - steps), 4 * steps
        yield first
    yield from tickets
