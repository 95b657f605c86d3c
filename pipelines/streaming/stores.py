"""Starts a row store on each node, within its memory limit, and holds them."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray

from pipelines import memory
from pipelines.core.errors import HeadraceError, human_bytes
from pipelines.core.tour import Tour
from pipelines.fill import Split
from pipelines.lake.storage import Storage
from pipelines.settings import PipelineSettings
from pipelines.streaming.row_store import RowStore

log = logging.getLogger("headrace")

OBJECT_STORE_SHARE = 0.7  # the most that a row store takes; the rest carries blocks


@dataclass(frozen=True, kw_only=True)
class Stores:
    """They live as long as a copy of this does, and as the process that started them."""

    by_node: dict[str, Any]
    tables: list[str]  # a fingerprint of each split's index
    monitor: Any

    @classmethod
    def start(
        cls, settings: PipelineSettings, storage: Storage, splits: Sequence[Split], monitor: Any, *, clients: int
    ) -> "Stores":
        nodes = {n["NodeID"]: n["Resources"] for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU")}
        tour = Tour([split.plan for split in splits])
        room = int(OBJECT_STORE_SHARE * min(resources["object_store_memory"] for resources in nodes.values()))
        limit = _limit(settings, tour, room=room, nodes=len(nodes))
        by_node = {}
        for number, node in enumerate(sorted(nodes)):
            placed = ray.remote(num_cpus=0, max_concurrency=clients + 2, label_selector={"ray.io/node-id": node})
            by_node[node] = placed(RowStore).remote(
                [split.index for split in splits],
                tour,
                storage,
                monitor,
                number=number,
                stores=len(nodes),
                limit_bytes=limit,
                read_ahead=settings.loader.read_ahead,
                clients=clients,
            )
        return cls(by_node=by_node, tables=[split.index.fingerprint() for split in splits], monitor=monitor)

    def hold(self, splits: Sequence[Split]) -> bool:
        """Whether they serve these splits. Under another seed or window they still do, but read ahead less well."""
        return self.tables == [split.index.fingerprint() for split in splits]

    def begin_reading(self, stop: int) -> None:
        for store in self.by_node.values():
            store.references.remote([], stop, "start")

    def counts(self) -> dict[str, int]:
        total: Counter[str] = Counter()
        for counts in ray.get([store.counts.remote() for store in self.by_node.values()]):
            total.update(counts)
        return dict(total)


def _limit(settings: PipelineSettings, tour: Tour, *, room: int, nodes: int) -> int:
    asked = settings.cache.memory_bytes
    limit = room if asked == "auto" else min(asked, room)
    if limit == room and room * nodes < (need := memory.bytes_for_two_windows(tour.plans)):
        raise HeadraceError(
            f"Two shuffle windows take {human_bytes(need)}, but Ray's object store has room for only "
            f"{human_bytes(room * nodes)}. Lower shuffle.window_bytes, or give Ray more memory."
        )
    memory.check_limit(tour.plans, limit, nodes=nodes)
    if asked != "auto" and limit < min(asked, memory.table_bytes(tour.plans) / nodes):
        log.warning(
            f"cache.memory_bytes={human_bytes(asked)} does not fit Ray's object store; using {human_bytes(limit)}."
        )
    return limit
