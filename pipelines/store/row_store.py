"""The row store, which caches one node's share of the row groups, and the client through which the pool reads it."""

import os
import threading
import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import ray

from headrace.batching.split import Split
from headrace.batching.store_client import StoreClient
from headrace.lake.group_cache import GroupCache
from headrace.lake.index import Index
from headrace.lake.source import Source, count_threads
from headrace.lake.storage import Storage
from headrace.lake.streams import from_bytes, to_bytes
from headrace.order.access_order import AccessOrder, GroupKey
from headrace.samples.rows import Needed, Part
from pipelines.cluster import metrics
from pipelines.cluster.monitor import forward_logs
from pipelines.store.hints import Address, HintFile, Hints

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
        self._readers = [Source(index, storage) for index in indexes]
        threads = count_threads(indexes, storage, cores=os.cpu_count() or 1)
        self._cache: GroupCache[Any] = GroupCache(access_order, self._load, threads=threads, **cache_options)
        self._has_many_groups = sum(len(index.groups) for index in indexes) > _MANY_GROUPS
        self._sent_bytes, self._lock, self._hint_file = 0, threading.Lock(), HintFile()
        metrics.export_cache(self._cache.counts)

    def _load(self, key: GroupKey) -> tuple[Any, int]:
        split, group = key
        table = self._readers[split].read_compact(group)
        is_tiny = self._has_many_groups and table.nbytes < _TINY_BYTES and table.num_columns
        return to_bytes(table) if is_tiny else ray.put(table), table.nbytes

    def assign(self, owned: Sequence[np.ndarray], clients: int, visit: int) -> None:
        """Replaces this store's share of the row groups, and begins to read at this visit.

        `owned` has a boolean mask over the row groups of each split.
        """
        self._cache.assign(lambda key: owned[key[0]][key[1]], clients=clients)
        self._cache.get([], visit=visit)

    def references(self, keys: list[GroupKey], visit: int, client: str) -> tuple[list[Any], bool]:
        """Serves an actor on this node, which maps whole row groups without a copy.

        Returns what `_tables` takes, and whether the actor may keep the groups mapped after this visit.
        """
        return self._cache.get(keys, visit=visit, client=client), self._cache.keeps_all

    def rows(self, wanted: dict[GroupKey, np.ndarray], visit: int, client: str, only: Needed) -> list[pa.Table]:
        """Serves an actor on another node, which gets a copy of only the wanted rows of each group."""
        tables = _tables(self._cache.get(list(wanted), visit=visit, client=client))
        parts = [only.copy(key, table, rows) for table, (key, rows) in zip(tables, wanted.items(), strict=True)]
        with self._lock:
            self._sent_bytes += sum(part.nbytes for part in parts)
        return parts

    @ray.method(concurrency_group="status")
    def hint_address(self, layout: str, size: int) -> Address:
        return self._hint_file.address(layout, size)

    @ray.method(concurrency_group="status")
    def counts(self) -> dict[str, int]:
        """Returns the cache's counters and the bytes sent to other nodes. It answers even while all reads wait."""
        return self._cache.counts() | {"sent_bytes": self._sent_bytes}


class ClusterClient(StoreClient):
    """Gets each row group from the store that owns it: mapped if that is on this node, and otherwise as copied rows.

    Clients with the same `splits_name` must have the same splits, since they share their rows' hints.
    """

    def __init__(
        self,
        splits: Sequence[Split],
        stores: Mapping[str, Any],
        owners: Sequence[np.ndarray],
        *,
        splits_name: str,
        store_bytes: int,
    ) -> None:
        super().__init__(AccessOrder([split.batcher for split in splits]))
        self._stores, self._owners = list(stores.values()), owners
        self._is_local = [node == ray.get_runtime_context().get_node_id() for node in stores]
        self._name, self._used_stores = uuid.uuid4().hex, set[int]()
        self._new_hints = partial(Hints, splits, name=splits_name, store_bytes=store_bytes)

    @cached_property
    def _hints(self) -> Hints:
        """Made at the first request to this node's store, since a store that is gone must not fail an actor's start."""
        store = self._stores[own := self._is_local.index(True)]
        is_local = [split_owners == own for split_owners in self._owners]
        return self._new_hints(is_local, locate=lambda *layout: ray.get(store.hint_address.remote(*layout)))

    def _request(self, missing: dict[GroupKey, np.ndarray], only: Needed, has_moved: bool) -> dict[GroupKey, Part]:
        by_store: dict[int, dict[GroupKey, np.ndarray]] = defaultdict(dict)
        for (split, group), rows in missing.items():
            by_store[self._owners[split][group]][split, group] = rows
        if has_moved:
            for number in self._used_stores - by_store.keys():
                self._stores[number].references.remote([], self._visit, self._name)
        self._used_stores |= by_store.keys()
        calls = [
            self._stores[number].references.remote(list(wanted), self._visit, self._name)
            if self._is_local[number]
            else self._stores[number].rows.remote(wanted, self._visit, self._name, only.of(wanted))
            for number, wanted in by_store.items()
        ]
        copies: dict[GroupKey, Part] = {}
        for (number, wanted), call in zip(by_store.items(), calls, strict=True):
            if self._is_local[number]:
                references, self._keeps_all = ray.get(call)
                for key, table in zip(wanted, _tables(references), strict=True):
                    self._mapped[key] = self._hints.added(key, table)
            else:
                for (key, rows), table in zip(wanted.items(), ray.get(call), strict=True):
                    copies[key] = table, np.arange(len(rows))
        return copies
