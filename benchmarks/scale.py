"""Measures what grows with the table, the run and the cluster: index, plan, start-up, segments and traffic."""

import argparse
import os
import statistics
import sys
import tempfile
import time
import tracemalloc
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import ray

from benchmarks.commands import bench, run
from benchmarks.storage import peak_bytes
from headrace import load
from headrace.order.base import RowGroups
from headrace.order.batcher import Batcher
from headrace.order.shuffled import Share, Shuffled
from tests.support.clusters import Nodes
from tests.support.s3 import serve

ROWS, FILES = 20_000_000, 2_000
SHORT = ["task=text", "text.vocab_size=30000", "text.pad_id=0", "loader.batch_size=1024"]


def short_rows(folder):
    """16 token ids and a label."""
    if not (folder / "_SUCCESS").exists():
        rng, rows = np.random.default_rng(0), ROWS // FILES
        for number in range(FILES):
            text = pa.ListArray.from_arrays(np.arange(rows + 1) * 16, rng.integers(1, 30_000, rows * 16, np.int32))
            (part := folder / f"part={number // 20}").mkdir(parents=True, exist_ok=True)
            table = pa.table({"text": text, "label": rng.integers(0, 10, rows)})
            pq.write_table(table, part / f"{number}.parquet", use_dictionary=["label"])
        (folder / "_SUCCESS").touch()
    return folder


def time_index(*overrides):
    began = time.perf_counter()
    assert load(*overrides).num_rows == ROWS
    print(f"{time.perf_counter() - began:.1f} s")


def index(table):
    """Each in a new process. Cold: nothing in Headrace's cache, nor of the table in the kernel's."""
    os.sync()
    for path in table.rglob("*.parquet"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with serve() as s3:
        for name in ("disk", "S3"):
            where = [f"data.path={table}"]
            if name == "S3":
                s3.fs.put(str(table), "lake/short", recursive=True)
                where = ["data.path=s3://lake/short", *s3.overrides, f"storage.options.endpoint_url={s3.direct_url}"]
            with tempfile.TemporaryDirectory() as cache:
                typed = ["benchmarks.scale", "time_index", *SHORT, *where, f"cache.dir={cache}"]
                print(f"index from {name}: cold {run(*typed).strip()}, warm {run(*typed).strip()}", flush=True)


def memory(table):
    settings = [f"data.path={table}", *SHORT, "cache.memory_bytes=128MiB", "shuffle.window_bytes=32MiB"]
    peaks = [peak_bytes(*settings, f"train.max_steps={steps}") / 2**20 for steps in (ROWS // 5120, ROWS // 1024)]
    print(f"peak memory: {peaks[0]:,.0f} MiB after a fifth of the rows, {peaks[1]:,.0f} MiB after all", flush=True)


def plan(_):
    rng, groups = np.random.default_rng(0), 100_000
    rows = rng.multinomial(1_500_000_000, rng.dirichlet(np.full(groups, 10.0)))
    for name, row_bytes in [("short rows", 100), ("photos", 110_000)]:
        table = RowGroups(rows, rows * row_bytes, np.arange(groups) // 100)

        def find(step, table=table):
            order = Shuffled(share=Share.of(table), seed=0, window_bytes=512 * 2**20, window_rows=1_000_000)
            began = time.perf_counter()
            order.picks(*Batcher(order, 4096, drop_last=True).positions(step=int(step), steps=1, rank=3, world_size=8))
            return time.perf_counter() - began

        seconds = max(map(find, rng.integers(0, 90 * rows.sum() // 4096, 10)))
        tracemalloc.start()
        find(0)
        print(f"plan, {name}: any step in {seconds:.2f} s and {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB")
        tracemalloc.stop()


def first_batch(epochs, stop_step, *overrides):
    """Seconds from opening a feed of 8 ranks, with no Ray running, to its first batch."""
    began = time.perf_counter()
    pipe = load(*overrides, f"train.epochs={epochs}")
    assert pipe.steps_per_epoch == 5000
    next(pipe.feed(world_size=8, stop_step=int(stop_step)).batches(0))
    print(time.perf_counter() - began)


def start_up(table):
    settings, seconds = [f"data.path={table}", *SHORT, "loader.batch_size=4000", "loader.ticket_steps=5"], {}
    for _ in range(3):
        for name, length in {"short": (1, 50), "long": (90, 450_000)}.items():
            output = run("benchmarks.scale", "first_batch", *length, *settings)
            seconds.setdefault(name, []).append(round(float(output.splitlines()[-1]), 1))
    short, long = map(statistics.median, seconds.values())
    print(f"first batch, s: {seconds}: {long / short:.2f}×", flush=True)


def segments(table):
    """A real run past its first change of segment, which comes soonest and so costs the largest share."""
    pipe = load(f"data.path={table}", *SHORT, "train.epochs=1000")
    feed = pipe.feed()
    change, times = feed.spec.first_segment_tickets * feed.spec.ticket_steps, []
    for _, _ in zip(range(change + 20 * feed.spec.ticket_steps), feed.batches(), strict=False):
        times.append(time.perf_counter())
    gaps = np.diff(times)
    print(f"segments: the longest wait is {gaps.max():.1f} s, {gaps.max() / gaps.sum():.1%} of {gaps.sum():.0f} s")
    ray.shutdown()


def nodes(table):
    """Three CPU nodes, each with a cache of 1/2.5 of the table."""
    with serve() as s3, closing(Nodes(object_store_bytes=2**30)) as cluster:
        cluster.resize(cpu=3, trainers=0)
        files = sorted(table.glob("part=1?/*.parquet"))
        s3.fs.pipe({f"lake/some/{path.name}": path.read_bytes() for path in files})
        stored = sum(path.stat().st_size for path in files)
        in_memory = sum(pq.read_table(path, partitioning=None).nbytes for path in files)
        settings = ["data.path=s3://lake/some", *s3.overrides, *SHORT, f"ray.address={cluster.address}"]
        settings += ["cache.disk_bytes=0", f"cache.memory_bytes={int(in_memory / 2.5)}", "shuffle.window_bytes=16MiB"]
        store = bench(*settings, "train.epochs=2")["store"]
    read, sent = s3.bytes_read() / stored, store["sent_bytes"] / 2 / in_memory
    print(f"three nodes: two epochs read {read:.3f}× the table; {sent:.2f}× of it crossed nodes in each", flush=True)


PARTS = {part.__name__: part for part in (index, memory, plan, start_up, segments, nodes)}

if __name__ == "__main__":
    if sys.argv[1:2] in (["time_index"], ["first_batch"]):
        globals()[sys.argv[1]](*sys.argv[2:])
        sys.exit()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scratch", default=Path(tempfile.gettempdir(), "headrace-bench"), help="keeps the table")
    parser.add_argument("--only", nargs="+", default=list(PARTS), choices=list(PARTS))
    args = parser.parse_args()
    for part in args.only:
        PARTS[part](short_rows(Path(args.scratch) / "short"))
