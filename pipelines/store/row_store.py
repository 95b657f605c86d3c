"""The row store, which caches one node's share of the row groups, and the client through which the pool reads it."""

import os
import threading
import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import ray

from headrace.lake.group_cache import GroupCache
from headrace.lake.index import Index, from_bytes, to_bytes
from headrace.lake.reader import Reader, count_threads
from headrace.lake.storage import Storage
from headrace.order.access_order import AccessOrder, GroupKey
from headrace.samples.rows import Part
from pipelines.cluster import metrics
from pipelines.cluster.monitor import forward_logs

# Each of Ray's objects costs milliseconds, so in a table of many row groups, the tiny ones travel as bytes.
_MANY_GROUPS, _TINY_BYTES = 2000, 2**15


def _tables(groups: list[Any]) -> list[pa.Table]:
    """The row groups, given the bytes or the object reference of each."""
    mapped = iter(ray.get([group for group in groups if not isinstance(group, bytes)]))
    return [from_bytes(group) if isinstance(group, bytes) else next(mapped) for group in groups]


class RowStore:
    """A Ray actor that reads its row groups from storage and caches them in its node's object store.

    Its clients are the pool's actors. Each request names the client's visit, which steers read-ahead and eviction.
    """

    def __init__(
        self, tables: tuple[Sequence[Index], AccessOrder, Storage], monitor: Any, **cache_options: Any
    ) -> None:
        forward_logs(monitor)
        indexes, access_order, storage = tables
        self._readers = [Reader(index, storage) for index in indexes]
        threads = count_threads(indexes, storage, cores=os.cpu_count() or 1)
        self._cache: GroupCache[Any] = GroupCache(access_order, self._load, threads=threads, **cache_options)
        self._has_many_groups = sum(len(index.groups) for index in indexes) > _MANY_GROUPS
        self._sent_bytes, self._lock = 0, threading.Lock()
        metrics.export_cache(self._cache.counts)

    def _load(self, key: GroupKey) -> tuple[Any, int]:
        split, group = key
        table = self._readers[split].read_compact(group)
        is_tiny = self._has_many_groups and table.nbytes < _TINY_BYTES and table.num_columns
        return to_bytes(table) if is_tiny else ray.put(table), table.nbytes

    def assign(self, owned: Sequence[np.ndarray], clients: int, visit: int, throttled: bool) -> None:
        """Replaces this store's share of the row groups, and begins to read at this visit.

        `owned` has a boolean mask over the row groups of each split.
        """
        self._cache.assign(lambda key: owned[key[0]][key[1]], clients=clients, throttled=throttled)
        self._cache.get([], visit=visit)

    def lift_throttle(self) -> None:
        self._cache.lift_throttle()

    def references(self, keys: list[GroupKey], visit: int, client: str) -> tuple[list[Any], bool]:
        """Serves an actor on this node, which maps whole row groups without a copy.

        Returns what `_tables` takes, and whether the actor may keep the groups mapped after this visit.
        """
        return self._cache.get(keys, visit=visit, client=client), self._cache.keeps_all

    def rows(self, wanted: dict[GroupKey, np.ndarray], visit: int, client: str, only: str | None) -> list[pa.Table]:
        """Serves an actor on another node, which gets a copy of only the wanted rows of each group."""
        tables = _tables(self._cache.get(list(wanted), visit=visit, client=client))
        tables = [table.select([only]) for table in tables] if only else tables
        parts = [t.take(rows) if t.num_columns else t for t, rows in zip(tables, wanted.values(), strict=True)]
        with self._lock:
            self._sent_bytes += sum(part.nbytes for part in parts)
        return parts

    @ray.method(concurrency_group="status")
    def counts(self) -> dict[str, int]:
        """Returns the cache's counters and the bytes sent to other nodes. It answers even while all reads wait."""
        return self._cache.counts() | {"sent_bytes": self._sent_bytes}


class StoreClient:
    """The `Fetch` of one pool actor: it gets each wanted row group from the store that owns it.

    It keeps the current window's local groups mapped, or all that it has met if their store will evict none.
    """

    def __init__(self, access_order: AccessOrder, stores: Mapping[str, Any], owners: Sequence[np.ndarray]) -> None:
        self._access_order, self._stores, self._owners = access_order, list(stores.values()), owners
        self._is_local = [node == ray.get_runtime_context().get_node_id() for node in stores]
        self._name = uuid.uuid4().hex
        self._visit, self._keeps_all, self._used_stores = -1, False, set[int]()
        self._mapped: dict[GroupKey, pa.Table] = {}

    def __call__(self, wanted: Mapping[GroupKey, np.ndarray], visit: int, only: str | None = None) -> list[Part]:
        is_new_visit = visit != self._visit
        self._visit = visit
        if is_new_visit and not self._keeps_all:
            self._mapped = {key: self._mapped[key] for key in self._access_order.groups(visit) if key in self._mapped}

        missing_by_store: dict[int, dict[GroupKey, np.ndarray]] = defaultdict(dict)
        for key, rows in wanted.items():
            if key not in self._mapped:
                split, group = key
                missing_by_store[self._owners[split][group]][key] = rows

        calls, self._used_stores = {}, self._used_stores | missing_by_store.keys()
        for number in self._used_stores if is_new_visit else list(missing_by_store):
            store, missing = self._stores[number], missing_by_store[number]
            if missing and not self._is_local[number]:
                calls[number] = store.rows.remote(missing, visit, self._name, only)
            else:  # a store hears of a new visit even if nothing is wanted, since it reads ahead of its clients
                calls[number] = store.references.remote(list(missing), visit, self._name)

        copies: dict[GroupKey, pa.Table] = {}
        for number, call in calls.items():
            missing = missing_by_store[number]
            if not missing:
                continue
            if self._is_local[number]:
                references, self._keeps_all = ray.get(call)
                self._mapped.update(zip(missing, _tables(references), strict=True))
            else:
                copies.update(zip(missing, ray.get(call), strict=True))
        return [
            (copies[key], np.arange(len(rows))) if key in copies else (self._mapped[key], rows)
            for key, rows in wanted.items()
        ]
