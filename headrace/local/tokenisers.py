"""The processes in which the local engine prepares and tokenises the row groups that the disk cache lacks."""

from collections.abc import Sequence

import pyarrow as pa

from headrace import forks
from headrace.batching.split import Split
from headrace.lake.source import Source
from headrace.lake.storage import Storage
from headrace.lake.streams import from_bytes, to_bytes
from headrace.local.workers import ProcessWorkers
from headrace.order.access_order import GroupKey


class Tokenisers:
    """They are forked when a stream opens, and not when the row store needs them.

    The store shares its process with the training loop. A child that is forked in the middle of a step would inherit
    the locks that the step holds, such as that of Torch's generator.
    """

    def __init__(self, splits: Sequence[Split], storage: Storage, count: int) -> None:
        sources = [Source(split.index, storage) for split in splits]

        def read(key: GroupKey, isolate_crashes: bool) -> bytes:
            return to_bytes(sources[key[0]].read_tokens(key[1]))

        self._pool = ProcessWorkers(lambda: read, count)

    def read(self, key: GroupKey) -> pa.Table:
        with forks.waiting():
            return from_bytes(self._pool.submit(key, f"Row group {key[1]} of the table").result())

    def close(self) -> None:
        self._pool.close()
