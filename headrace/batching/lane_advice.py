"""Advice on `shuffle.lanes`: when they would spare each node the whole table, and when there are too many."""

import logging

from headrace.config.pipeline_settings import PipelineSettings
from headrace.errors import human_bytes
from headrace.order.base import BasePlan
from headrace.order.lanes import Lanes
from headrace.order.plan import Plan
from headrace.samples.packed import PackedSamples
from headrace.samples.task_columns import task_class

log = logging.getLogger("headrace")

_LARGE_BYTES = 2**33  # of the table, times the nodes
_MOST_READ = 1.1  # tables, by all lanes together


def obstacle_to_lanes(settings: PipelineSettings) -> str | None:
    """The setting with which the table cannot be cut into lanes, if there is one."""
    obstacles = {
        "data.sources": settings.data.sources or settings.data.is_a_source,
        "data.refresh": settings.data.refresh,
        "sampling": settings.sampling.balance or settings.sampling.weight,
        "text.bucket": settings.text.bucket,
        f"the packing of task={settings.task.name}": issubclass(task_class(settings), PackedSamples),
    }
    return next((name for name, is_set in obstacles.items() if is_set), None)


def tables_read(plan: Plan, lanes: Lanes) -> float:
    """A row group in which one lane ends and the next begins is read by both."""
    return float(sum(lane.plan.group_bytes.sum() for lane in lanes.lanes) / max(1, plan.group_bytes.sum()))


def warn_of_overlap(plan: Plan, lanes: Lanes) -> None:
    if (read := tables_read(plan, lanes)) > _MOST_READ:
        log.warning(
            f"shuffle.lanes={len(lanes.lanes)} read {read:.2f}× the table, since neighbours share some of its "
            f"{len(plan.group_rows):,} row groups. Use fewer lanes, or write smaller row groups."
        )


def advise(plan: BasePlan, *, trainer_nodes: int) -> None:
    """Warns a large run on several trainer nodes, unless its lanes divide among them."""
    lanes, size = len(getattr(plan, "lanes", [0])), int(plan.group_bytes.sum())
    would_do = (
        lanes % trainer_nodes and not plan.batch_size % trainer_nodes and len(plan.group_rows) >= 10 * trainer_nodes
    )
    if would_do and size * trainer_nodes > _LARGE_BYTES:
        log.warning(
            f"With shuffle.lanes={lanes}, the {trainer_nodes} trainer nodes draw on the same row groups, of "
            f"{human_bytes(size)} in all. In a new run, shuffle.lanes={trainer_nodes} would give each its own."
        )
