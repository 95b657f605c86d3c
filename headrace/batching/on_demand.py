"""The builder behind `pipe.batch`, which reads in the caller's process, and only what it is asked for."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
import pyarrow as pa

from headrace.batching.builder import BatchBuilder
from headrace.batching.split import Split
from headrace.lake.cache_size import bytes_for_two_windows
from headrace.lake.group_cache import GroupCache
from headrace.lake.source import Source
from headrace.lake.storage import Storage
from headrace.order.access_order import AccessOrder, GroupKey
from headrace.samples.rows import Part

_MIN_AUTO_CACHE_BYTES = 2**30


def builder_on_demand(split: Split, storage: Storage, cache_bytes: int | Literal["auto"]) -> BatchBuilder:
    reader = Source(split.index, storage)

    def load(key: GroupKey) -> tuple[pa.Table, int]:
        _, group = key
        table = reader.read_compact(group)
        return table, table.nbytes

    if cache_bytes == "auto":
        cache_bytes = max(_MIN_AUTO_CACHE_BYTES, bytes_for_two_windows([split.order]))
    cache = GroupCache(
        AccessOrder([split.batcher]), load, limit_bytes=cache_bytes, threads=storage.threads, read_ahead=0
    )

    def fetch(wanted: Mapping[GroupKey, np.ndarray], visit: int, only: str | None = None) -> list[Part]:
        return list(zip(cache.get(list(wanted), visit=visit), wanted.values(), strict=True))

    return BatchBuilder([split], fetch)
