"""How much memory the row stores need."""

from collections.abc import Sequence

from pipelines.core.errors import HeadraceError, human_bytes
from pipelines.core.plan import Plan


def table_bytes(plans: Sequence[Plan]) -> int:
    return sum(int(plan.group_bytes.sum()) for plan in plans)


def bytes_for_two_windows(plans: Sequence[Plan]) -> int:
    """One window in use and one being read; or the whole table, if that is less."""
    return min(2 * max(plan.largest_window_bytes for plan in plans), table_bytes(plans))


def check_limit(plans: Sequence[Plan], limit_bytes: int, *, nodes: int) -> None:
    """A limit that is too small is refused: shrinking the window would change the batches."""
    need = bytes_for_two_windows(plans)
    if limit_bytes * nodes < need:
        largest_group = max(int(plan.group_bytes.max()) for plan in plans)
        other_way = (
            "rewrite the table with smaller row groups" if need <= 2 * largest_group else "lower shuffle.window_bytes"
        )
        where = f" on each of {nodes} nodes" if nodes > 1 else ""
        raise HeadraceError(
            f"cache.memory_bytes={human_bytes(limit_bytes)} cannot hold two shuffle windows, which take "
            f"{human_bytes(need)}. Raise it to {human_bytes(1.1 * need / nodes)}{where}, or {other_way}."
        )
