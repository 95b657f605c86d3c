"""Keeps a row store on each node of the pool, within its memory limit."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import ray

from headrace.batching.split import Split
from headrace.errors import HeadraceError, human_bytes
from headrace.lake import cache_size
from headrace.lake.index import Index
from headrace.lake.storage import Storage
from headrace.order.access_order import AccessOrder
from pipelines.cluster.nodes import Node, pinned
from pipelines.cluster.placement import Placement
from pipelines.store.owners import NOBODY, assign_owners, owners_in_order
from pipelines.store.row_store import RowStore

log = logging.getLogger("headrace")

OBJECT_STORE_SHARE = 0.7  # the most of a node's object store that its row store takes; the rest carries blocks
_THREADS = 32
_ANSWER_SECONDS = 10


@dataclass(frozen=True, kw_only=True)
class Stores:
    """The handles of a pool's row stores, and which of them owns each row group.

    A store lives only while both a copy of this object and the process that started the store do.
    """

    access_order: AccessOrder
    tables: Any  # an object reference to the indexes, access order and storage, which a store needs in order to read
    fingerprints: list[str]  # of each split's index
    limit_bytes: int  # of each store
    read_ahead: int | Literal["auto"]
    by_node: dict[str, Any]  # the `RowStore` actors, by node id
    owners: list[np.ndarray]  # for each split and row group, its store's number in the order of `by_node`
    monitor: Any = None  # to which the stores send their logs; whoever starts them sets it

    @classmethod
    def plan(
        cls,
        splits: Sequence[Split],
        storage: Storage,
        nodes: Sequence[Node],
        memory_bytes: int | Literal["auto"],
        read_ahead: int | Literal["auto"],
    ) -> "Stores":
        """Chooses a memory limit that suits these nodes. No store runs until `on` is called."""
        indexes, access_order = [split.index for split in splits], AccessOrder([split.batcher for split in splits])
        return cls(
            access_order=access_order,
            tables=ray.put((indexes, access_order, storage)),
            fingerprints=[index.fingerprint() for index in indexes],
            limit_bytes=_limit_bytes(memory_bytes, access_order, room=min(map(_room_bytes, nodes)), nodes=len(nodes)),
            read_ahead=read_ahead,
            by_node={},
            owners=[np.full(len(order.group_bytes), NOBODY) for order in access_order.orders],
        )

    def on(self, placement: Placement, *, visit: int) -> "Stores":
        """Returns the stores of exactly the pool's nodes, which begin to read at this visit.

        A store that already runs on one of those nodes keeps what it can of its row groups.
        """
        nodes = placement.nodes
        ids = [node.id for node in nodes]
        running = self._ask_counts([node for node in self.by_node if node in ids])
        by_node = {node.id: self.by_node[node.id] if node.id in running else self._start(node) for node in nodes}
        # Maps a store's old number to its new one. NOBODY is -1, so the last entry maps it to itself.
        renumbered = np.array([ids.index(node) if node in ids else NOBODY for node in self.by_node] + [NOBODY])
        has_same_nodes = ids == list(self.by_node)  # then streams that are running keep to the same owners
        owners = (
            self.owners
            if has_same_nodes
            else [
                assign_owners(order.group_bytes, len(nodes), renumbered[before])
                if order.groups_by_lane is None
                else owners_in_order(order.group_bytes, len(nodes), order.groups_by_lane)
                for order, before in zip(self.access_order.orders, self.owners, strict=True)
            ]
        )
        for number, (node_id, store) in enumerate(by_node.items()):
            if not (has_same_nodes and node_id in running):
                store.assign.remote([split_owners == number for split_owners in owners], placement.actors, visit)
        return replace(self, by_node=by_node, owners=owners)

    def _start(self, node: Node) -> Any:
        limit = min(self.limit_bytes, _room_bytes(node))
        actor = pinned(RowStore, node, max_concurrency=_THREADS, concurrency_groups={"status": 1})
        return actor.remote(self.tables, self.monitor, limit_bytes=limit, read_ahead=self.read_ahead)

    def serve(self, indexes: Sequence[Index]) -> bool:
        """Whether the stores hold these tables. Under another seed or window they do too, but read ahead less well."""
        return self.fingerprints == [index.fingerprint() for index in indexes]

    def counts(self) -> dict[str, int]:
        """Returns the counters of `RowStore.counts`, summed over the stores that answer."""
        total: Counter[str] = Counter()
        for counts in self._ask_counts(list(self.by_node)).values():
            total.update(counts)
        return dict(total)

    def _ask_counts(self, nodes: list[str]) -> dict[str, dict[str, int]]:
        """Returns the counters of these nodes' stores, by node id. A store that is dead or late is left out."""
        calls = {self.by_node[node].counts.remote(): node for node in nodes}
        answers = {}
        finished, _ = ray.wait(list(calls), num_returns=len(calls), timeout=_ANSWER_SECONDS)
        for call in finished:
            with suppress(ray.exceptions.RayError):
                answers[calls[call]] = ray.get(call)
        return answers


def _room_bytes(node: Node) -> int:
    return int(OBJECT_STORE_SHARE * node.object_store_bytes)


def _limit_bytes(asked: int | Literal["auto"], access_order: AccessOrder, *, room: int, nodes: int) -> int:
    """Returns each store's limit: the `cache.memory_bytes` that was `asked`, capped by the smallest node's `room`.

    Raises if the stores together could not hold two shuffle windows.
    """
    limit = room if asked == "auto" else min(asked, room)
    if limit == room and room * nodes < (need := cache_size.bytes_for_two_windows(access_order.orders)):
        raise HeadraceError(
            f"Two shuffle windows take {human_bytes(need)}, but Ray's object store has room for only "
            f"{human_bytes(room * nodes)}. Lower shuffle.window_bytes, or give Ray more memory."
        )
    cache_size.check_limit(access_order.orders, limit, nodes=nodes)
    if asked != "auto" and limit < min(asked, cache_size.table_bytes(access_order.orders) / nodes):
        log.warning(
            f"cache.memory_bytes={human_bytes(asked)} does not fit Ray's object store; using {human_bytes(limit)}."
        )
    return limit
