"""The cache of row groups behind the local engine's row stores, and the store of a rank that shares it with nobody."""

import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from headrace.batching.split import Split
from headrace.lake import cache_size
from headrace.lake.group_cache import GroupCache
from headrace.lake.source import Source, count_threads
from headrace.lake.storage import Storage
from headrace.local import machine
from headrace.local.launcher import World
from headrace.order.access_order import AccessOrder, GroupKey
from headrace.samples.rows import WHOLE, Fetch, Needed, Part, with_hints

Kept = TypeVar("Kept")
_AUTO_SHARE_OF_MEMORY = 0.2


class StoreOptions(NamedTuple):
    """How a machine's row store reads, and how much it keeps."""

    storage: Storage
    memory_bytes: int | Literal["auto"]
    read_ahead: int | Literal["auto"]
    key: str  # stands for the rows and their order; only ranks with the same key share a store
    read: Callable[[GroupKey], pa.Table] | None = None  # reads a row group in another process, if that is needed


class RowCache:
    """What both kinds of row store have in common. `clients` is how many workers use the store, in all ranks.

    It reads ahead only the row groups of the ranks that `serve` has named, which at first is just this one.
    """

    def __init__(self, options: StoreOptions, splits: Sequence[Split], world: World, *, clients: int) -> None:
        self._options, self._splits, self._clients = options, splits, clients
        self.access_order = AccessOrder([split.batcher for split in splits])
        share = int(_AUTO_SHARE_OF_MEMORY * machine.memory_bytes())
        nodes = min(len(splits[0].order.lanes), world.nodes())  # that divide the table among them
        two_windows = cache_size.bytes_for_two_windows(self.access_order.orders) // nodes
        self.limit_bytes = max(share, two_windows) if options.memory_bytes == "auto" else options.memory_bytes
        self.room_bytes = self.limit_bytes * nodes
        self._world, self._served = world, set[int]()
        self._is_needed = [np.zeros(len(split.order.table.rows), bool) for split in splits]
        self.serve(world.rank)

    def serve(self, rank: int) -> None:
        if rank not in self._served:
            self._served.add(rank)
            for is_needed, split in zip(self._is_needed, self._splits, strict=True):
                is_needed |= split.order.groups_of(range(rank, rank + 1), self._world.size)

    def _new_cache(
        self, keep: Callable[[GroupKey, pa.Table, int], Kept], most_groups: int = sys.maxsize
    ) -> GroupCache[Kept]:
        """`keep` turns a row group, and the number of bytes for its rows' hints, into what the cache holds."""
        indexes, storage = [split.index for split in self._splits], self._options.storage
        readers, read = [Source(index, storage) for index in indexes], self._options.read

        def load(key: GroupKey) -> tuple[Kept, int]:
            split, table = self._splits[key[0]], read(key) if read else readers[key[0]].read_compact(key[1])
            if split.samples.declares_inputs:  # and so leaves the columns of `data.keep` alone
                table = split.kept.packed(table)
            hint_bytes = split.samples.hint_bytes * table.num_rows
            return keep(key, table, hint_bytes), table.nbytes + hint_bytes

        cache = GroupCache(
            self.access_order,
            load,
            limit_bytes=self.limit_bytes,
            most_groups=most_groups,
            threads=count_threads(indexes, storage, cores=machine.cores()),
            read_ahead=self._options.read_ahead,
        )
        cache.assign(lambda key: self._is_needed[key[0]][key[1]], clients=self._clients, throttled=True)
        return cache


class PrivateStore(RowCache):
    """The row store of a lone rank whose workers are threads. They use the row groups as Arrow read them."""

    def __init__(self, options: StoreOptions, splits: Sequence[Split], world: World, *, clients: int) -> None:
        super().__init__(options, splits, world, clients=clients)
        self._cache = self._new_cache(lambda _, table, size: with_hints(table, pa.py_buffer(np.zeros(size, np.uint8))))

    def client(self) -> Fetch:
        return self._fetch

    def _fetch(self, wanted: Mapping[GroupKey, np.ndarray], visit: int, only: Needed = WHOLE) -> list[Part]:
        tables = self._cache.get(list(wanted), visit=visit, client=threading.get_ident())
        self._cache.lift_throttle()  # reading further ahead would have delayed the first batch
        return list(zip(tables, wanted.values(), strict=True))

    def ensure_hosted(self) -> None:
        """Does nothing, since this store has no host that could be lost."""

    def counts(self) -> dict[str, int]:
        return self._cache.counts()

    def close(self) -> None:
        self._cache.close()
