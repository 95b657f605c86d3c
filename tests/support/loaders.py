"""Compares a loader's or feed's batches with `pipe.batch`, and looks for what a loader left behind."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from headrace.batching.bad_rows import BadRowLog
from headrace.engine import make_engine
from headrace.loader.packed import BOUNDARIES
from headrace.order.tickets import TRAINING
from tests.support.tables import assert_same, joined

RECIPE = [
    "data.keep=[id]",
    "data.val_fraction=0.1",
    "shuffle.window_rows=30",
    "loader.drop_last=false",
    "train.epochs=3",
]


def arrays(batch):
    """Those that `pipe.batch` has too. The boundaries of packed documents follow from `position_ids`."""
    own = {name: value for name, value in batch.items() if name not in BOUNDARIES}
    return {name: value.numpy() if hasattr(value, "numpy") else value for name, value in own.items()}


def assert_are_steps(batches, pipe, steps, rank=0, world_size=1):
    for batch, step in zip(batches, steps, strict=True):
        expected = pipe.batch(step, rank, world_size)
        if len(batch["valid"]) < len(valid := expected["valid"]):  # a loader leaves the padding out
            expected = {name: array[valid] for name, array in expected.items()}
        assert_same(arrays(batch), expected)


def open_feed(pipe, step_range, *, world_size):
    """A feed as a run has it, with any validation passes."""
    engine = make_engine(pipe.settings, pipe.storage)
    return engine.open_feed(pipe.splits, step_range, world_size=world_size, bad_row_log=BadRowLog(0))


def drain(feed):
    """The global batches."""
    with ThreadPoolExecutor(feed.world_size) as pool:
        by_rank = list(pool.map(list, map(feed.batches, range(feed.world_size))))
    return [joined(batches) for batches in zip(*by_rank, strict=True)]


def assert_stream_is_the_reference(batches, pipe, step_range):
    expected = [
        (pipe if split == TRAINING else pipe.validation).batch(s) for split, steps in step_range.phases() for s in steps
    ]
    for got, reference in zip(batches, expected, strict=True):
        assert_same(got, reference)


def in_use():
    """This process's children, its workers' threads, and the files in memory that it has open or mapped."""
    files = set()
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if "memfd:headrace" in str(link.readlink()):
                files.add(link.stat().st_ino)
    files |= {
        int(line.split()[4]) for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:headrace" in line
    }
    threads = {thread for thread in threading.enumerate() if thread.name.startswith("headrace-worker")}
    return {*psutil.Process().children(), *threads, *files}
