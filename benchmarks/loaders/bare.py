"""The most that our own code can do: a process for each core fills tickets from memory, and drops them."""

import gc
import mmap
import multiprocessing
from itertools import islice, repeat

import cv2
import pyarrow as pa

from benchmarks.loaders.headrace import pipeline
from headrace.batching import ticket_size
from headrace.batching.builder import BatchBuilder
from headrace.lake.source import Source
from headrace.samples.base import widened
from headrace.samples.rows import with_hints


def batches(case, rank):
    """The first batch, once for each that is made."""
    cv2.setNumThreads(0)
    pipe, made = pipeline(case), multiprocessing.SimpleQueue()
    groups = list(map(Source(pipe.split.index, pipe.storage).read, range(len(pipe.split.order.group_bytes))))
    if size := pipe.split.samples.hint_bytes:
        groups = [with_hints(table, pa.py_buffer(mmap.mmap(-1, size * len(table)))) for table in groups]  # shared
    builder = BatchBuilder([pipe.split], lambda wanted, *_: [(groups[key[1]], rows) for key, rows in wanted.items()])
    steps = ticket_size.steps(pipe.split, pipe.settings.loader, world_size=1, actors=case.workers, room=2**60)

    def work(number):
        gc.freeze()
        for ticket in islice(pipe.step_range().tickets(ticket_steps=steps, world_size=1), number, None, case.workers):
            for step in builder.build(ticket, 1):
                widened(step.batch, pipe.split.narrow)  # as a rank would
            made.put(ticket.steps)
        made.put(None)

    for number in range(case.workers):
        multiprocessing.get_context("fork").Process(target=work, args=[number]).start()
    first = pipe.batch(0)
    for count in iter(made.get, None):
        yield from repeat(first, count)
