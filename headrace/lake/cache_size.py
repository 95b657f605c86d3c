"""Works out how much memory a cache of row groups needs."""

from collections.abc import Sequence

from headrace.errors import HeadraceError, human_bytes
from headrace.order.base import Order


def table_bytes(orders: Sequence[Order]) -> int:
    """Return the uncompressed size of the row groups of all splits together."""
    return sum(int(order.group_bytes.sum()) for order in orders)


def bytes_for_two_windows(orders: Sequence[Order]) -> int:
    """Return the room for one window in use and one being read, or for the whole table if that is less."""
    return min(2 * max(order.largest_window_bytes for order in orders), table_bytes(orders))


def check_limit(orders: Sequence[Order], limit_bytes: int, *, nodes: int) -> None:
    """Raise unless `nodes` caches of `limit_bytes` each can hold two windows between them.

    The window is not shrunk to fit, because that would change the batches.
    """
    needed_bytes = bytes_for_two_windows(orders)
    if limit_bytes * nodes < needed_bytes:
        largest_group_bytes = max(int(order.group_bytes.max()) for order in orders)
        if needed_bytes <= 2 * largest_group_bytes:
            alternative = "rewrite the table with smaller row groups"
        else:
            alternative = "lower shuffle.window_bytes"
        where = f" on each of {nodes} nodes" if nodes > 1 else ""
        raise HeadraceError(
            f"cache.memory_bytes={human_bytes(limit_bytes)} cannot hold two shuffle windows, which take "
            f"{human_bytes(needed_bytes)}. Raise it to {human_bytes(1.1 * needed_bytes / nodes)}{where}, "
            f"or {alternative}."
        )
