"""Says where a pipeline's time went, and the one setting that would most speed it up."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from headrace.config.pipeline_settings import PipelineSettings
from headrace.errors import human_bytes
from headrace.lake import cache_size
from headrace.order.base import Order

# Waiting for storage; getting rows from the row stores; decoding; the rest of building a batch; handing it over.
STAGES = ("storage", "store", "decode", "augment", "transfer")
STARVED_SHARE = 0.1  # the data sets the pace if a rank spends more than this share of its time waiting


@dataclass(frozen=True, kw_only=True)
class StageTimes:
    """How long the pool has spent in each stage, with the figures that `remedy` bases its advice on."""

    seconds: dict[str, float]  # the actors' time for one global batch, by stage
    hit_rate: float  # the share of the needed bytes that the row stores already held
    reread_bytes_per_node: int  # what each row store needs so as to read nothing twice; 0 if little was reread
    actors: int
    ticket_steps: int

    @classmethod
    def from_counts(
        cls,
        spent: Mapping[str, float],
        counts: Mapping[str, int],
        *,
        orders: Sequence[Order],
        world_size: int,
        nodes: int,
        actors: int,
        ticket_steps: int,
    ) -> Self:
        """`spent` has the workers' seconds by stage and their number of `steps`; `counts` are the row stores'."""
        seconds, counts = defaultdict(float, spent), Counter(counts)
        # A worker times only its wait for a row store. The stores know how much of that was a wait for storage.
        storage_seconds = min(seconds["store"], counts["waited_ms"] / 1000)
        seconds["storage"] += storage_seconds
        seconds["store"] -= storage_seconds
        steps = seconds["steps"] / world_size or 1
        table_bytes = cache_size.table_bytes(orders)
        has_reread = counts["missed_bytes"] > 1.1 * table_bytes
        return cls(
            seconds={stage: seconds[stage] / steps for stage in STAGES},
            hit_rate=max(0, 1 - counts["missed_bytes"] / (counts["needed_bytes"] or 1)),
            reread_bytes_per_node=table_bytes // nodes if has_reread else 0,
            actors=actors,
            ticket_steps=ticket_steps,
        )

    def cores_for(self, steps_per_second: float) -> int:
        """How many cores the pool needs to keep up this pace. Waiting for storage takes none."""
        return max(1, math.ceil(steps_per_second * (sum(self.seconds.values()) - self.seconds["storage"])))

    def __str__(self) -> str:
        stages = ", ".join(f"{stage} {milliseconds(self.seconds[stage])}" for stage in STAGES)
        return f"Pool time for a step, shared by {self.actors} worker(s): {stages}. Cache hit rate {self.hit_rate:.0%}."


def milliseconds(seconds: float) -> str:
    decimals = 1 if seconds < 0.01 else 0
    return f"{1000 * seconds:,.{decimals}f} ms"


def slowest_stage(stage_times: StageTimes) -> str:
    return max(STAGES, key=stage_times.seconds.__getitem__)


def remedy(stage_times: StageTimes, settings: PipelineSettings) -> str:
    """The override that would most speed up the slowest stage, to suggest when the data sets the pace."""
    stage, snapshot = slowest_stage(stage_times), settings.snapshot
    if stage == "storage" and stage_times.reread_bytes_per_node:
        return f"cache.memory_bytes={human_bytes(1.1 * stage_times.reread_bytes_per_node)}, to read the table only once"
    if stage == "storage":
        return f"storage.threads={2 * settings.storage.threads_to_feed(stage_times.actors)}"
    if stage in ("store", "transfer"):
        return f"loader.ticket_steps={2 * stage_times.ticket_steps}"
    if stage == "decode" and not snapshot.enabled:
        return "snapshot.enabled=true"
    if stage == "decode" and snapshot.format == "jpeg":
        return "snapshot.format=raw"
    return f"loader.actors={2 * stage_times.actors}, with as many CPUs"


def data_verdict(stage_times: StageTimes, settings: PipelineSettings) -> str:
    return f"The data sets the pace, mostly {slowest_stage(stage_times)}. Try {remedy(stage_times, settings)}."
