"""Measures what the user's code makes of a row, and how long it takes, so that tickets keep to their size."""

import time
from dataclasses import replace

from headrace.batching.builder import BatchBuilder
from headrace.batching.split import Split
from headrace.batching.values import pickled
from headrace.lake.source import Source
from headrace.lake.storage import Storage
from headrace.order.batcher import Batcher
from headrace.order.shuffled import Share, Shuffled
from headrace.order.tickets import Ticket
from headrace.samples.base import Cost
from headrace.samples.child import result_in_child

_ROWS, _SECONDS = 4, 10
_MOST_SECONDS_TO_REPEAT = 1


def cost_of_a_sample(split: Split, storage: Storage) -> Cost:
    """Builds a small batch of the table's first rows in a child process, and returns its cost for each row.

    Returns zeros if the task knows its size itself. So it does if the trial fails, since the real batch will say why.
    """
    is_known = split.samples.cost.bytes or not split.has_user_collate
    has_functions = split.sample_map or split.index.is_prepared
    if (is_known and not (split.batch_steps or has_functions)) or split.order.sequence_length:
        return Cost(0, 0)
    group = int(split.order.groups[0])
    table, rows = Source(split.index, storage).read_compact(group), min(_ROWS, int(split.order.table.rows[group]))
    share = Share.of(split.order.table, range(group, group + 1))
    first = Shuffled(share=share, seed=0, enabled=False, window_bytes=1, window_rows=None)
    trial = replace(split.of_bucket(0 if split.batcher.buckets else None), batcher=Batcher(first, rows, drop_last=True))
    builder = BatchBuilder([trial], lambda wanted, *_: [(table, own) for own in wanted.values()])

    def measure() -> Cost:
        began = time.perf_counter()
        ((batch, _),) = builder.build(Ticket(0, 0, 1, 0), 1)
        return Cost((time.perf_counter() - began) / rows, len(pickled(batch)) // rows)

    def measure_warm() -> Cost:
        """The first batch also pays for imports, and for whatever is opened on first use."""
        cold = measure()
        return measure() if has_functions and cold.seconds * rows < _MOST_SECONDS_TO_REPEAT else cold

    try:
        return result_in_child(measure_warm, _SECONDS)
    except Exception:
        return Cost(0, 0)
