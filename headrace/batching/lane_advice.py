"""Advice on `shuffle.lanes`: when they would spare each node the whole table, and when there are too many."""

import logging
from collections.abc import Sequence

from headrace.errors import human_bytes
from headrace.order.base import Order
from headrace.order.batcher import Batcher

log = logging.getLogger("headrace")

_LARGE_BYTES = 2**33  # of the table, times the nodes
_MOST_READ = 1.1  # tables, by all lanes together


def tables_read(lanes: Sequence[Order]) -> float:
    """A row group in which one lane ends and the next begins is read by both."""
    sizes = lanes[0].group_bytes
    return float(sum(sizes[lane.groups].sum() for lane in lanes) / max(1, sizes.sum()))


def warn_of_overlap(order: Order) -> None:
    if (read := tables_read(order.lanes)) > _MOST_READ:
        log.warning(
            f"shuffle.lanes={len(order.lanes)} read {read:.2f}× the table, since neighbours share some of its "
            f"{len(order.table.rows):,} row groups. Use fewer lanes, or write smaller row groups."
        )


def advise(batcher: Batcher, *, trainer_nodes: int) -> None:
    """Warns a large, shuffled run on several trainer nodes, unless its lanes divide among them."""
    order = batcher.order
    lanes, size = len(order.lanes), int(order.group_bytes.sum())
    can_be_cut = not batcher.batch_size % trainer_nodes and len(order.table.rows) >= 10 * trainer_nodes
    if lanes % trainer_nodes and can_be_cut and size * trainer_nodes > _LARGE_BYTES and order.is_shuffled:
        log.warning(
            f"With shuffle.lanes={lanes}, the {trainer_nodes} trainer nodes draw on the same row groups, of "
            f"{human_bytes(size)} in all. In a new run, shuffle.lanes={trainer_nodes} would give each its own."
        )
