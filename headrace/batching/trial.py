"""Measures what the user's code makes of a row, so that tickets keep to their size in bytes."""

import mmap
import pickle
from contextlib import suppress
from dataclasses import replace

import numpy as np

from headrace.batching.builder import BatchBuilder
from headrace.batching.crash_isolation import exit_code_in_child
from headrace.batching.split import Split
from headrace.batching.threads import limit_library_threads
from headrace.lake.source import Source
from headrace.lake.storage import Storage
from headrace.order.batcher import Batcher
from headrace.order.shuffled import Share, Shuffled
from headrace.order.tickets import Ticket

_ROWS, _SECONDS = 4, 10


def bytes_of_a_sample(split: Split, storage: Storage) -> int:
    """Builds a small batch of the table's first rows, and returns its size for each row.

    Returns 0 if the task knows that size itself. So it does if the trial fails, since the real batch will say why.
    """
    is_known = not split.batch_steps and (split.samples.cost.bytes or not split.has_user_collate)
    if is_known or split.order.sequence_length:
        return 0
    table, rows = Source(split.index, storage).read_compact(0), min(_ROWS, int(split.order.table.rows[0]))
    share = Share.of(split.order.table, range(1))
    first = Shuffled(share=share, seed=0, enabled=False, window_bytes=1, window_rows=None)
    trial = replace(split, batcher=Batcher(first, rows, drop_last=True))
    builder = BatchBuilder([trial], lambda wanted, *_: [(table, own) for own in wanted.values()])
    result = np.frombuffer(mmap.mmap(-1, 8), np.int64)

    def measure() -> None:
        limit_library_threads(1)
        ((batch, _),) = builder.build(Ticket(0, 0, 1, 0), 1)
        result[0] = sum(len(pickle.dumps(array)) if array.dtype == object else array.nbytes for array in batch.values())

    with suppress(ChildProcessError):  # the user's script may reap every child itself
        exit_code_in_child(measure, _SECONDS)  # which keeps a crash out of the caller's process
    return int(result[0]) // rows
