"""Times the start of a run on many small files, and on millions of row groups.

python -m benchmarks.indexing

"Index" is `headrace.load`. "First batch" is the time from there to the loader's first batch, and "first epoch" to the
last batch of a table of small files. Each is taken in a new process that has done its imports: without a disk cache,
with an empty one, and with the cache that this left. CPU seconds include the process's workers. The files are on the
local disk, and in the page cache.
"""

import os
import resource
import shutil
import sys
import time
from collections import deque
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.commands import answer, ask, parser_with_inputs


class Table(NamedTuple):
    files: int
    groups: int  # in each file
    rows: int  # in each row group
    overrides: list[str]
    caches: tuple[str, ...]
    rounds: int


_CACHES = ("none", "cold", "warm")
_LABELS = ["+fields.label._target_=headrace.fields.Label"]  # which indexing then reads and counts
_SMALL_WINDOW = ["shuffle.window_rows=128"]  # 16 of these tiny row groups, as a default window holds of real ones
_TABLES = {
    "1k-files": Table(1000, 1, 20, [], _CACHES, rounds=3),
    "50k-files": Table(50_000, 1, 20, [], _CACHES[1:], rounds=1),
    "3m-groups": Table(3000, 1000, 8, _LABELS + _SMALL_WINDOW, _CACHES[1:], rounds=1),
}
_DISTINCT_FILES = 10  # of a table of many row groups; its others are hard links to those
_FIGURES = {
    "index_cpu": "index, CPU s",
    "index_wall": "index, s",
    "batch_cpu": "first batch, CPU s",
    "batch_wall": "first batch, s",
    "epoch_cpu": "first epoch, CPU s",
    "epoch_wall": "first epoch, s",
    "grown_mib": "growth of peak memory, MiB",
}


def write_table(folder, table):
    shutil.rmtree(draft := folder.with_suffix(".draft"), ignore_errors=True)
    draft.mkdir(parents=True)
    random, rows = np.random.default_rng(0), table.groups * table.rows
    for number in range(table.files):
        if table.groups > 1 and number >= _DISTINCT_FILES:
            os.link(draft / f"{number % _DISTINCT_FILES}.parquet", draft / f"{number}.parquet")
        else:
            columns = {"x": number * rows + np.arange(rows), "label": random.integers(10, size=rows)}
            pq.write_table(pa.table(columns), draft / f"{number}.parquet", row_group_size=table.rows)
    draft.rename(folder)


def clocks():
    workers = sum(sum(child.cpu_times()[:4]) for child in psutil.Process().children())
    return np.array([time.process_time() + workers, time.perf_counter()])


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def start(folder, name, cache):
    import headrace
    import headrace.loader.loader  # imports Torch

    overrides = ["task=raw", "data.keep=[x]", "loader.batch_size=16", *_TABLES[name].overrides]
    headrace.load(*overrides, f"data.path={folder}/{name}/0.parquet", "cache.disk_bytes=0")  # for the last imports
    overrides += [f"data.path={folder}/{name}", "loader.batch_size=256"]
    overrides.append("cache.disk_bytes=0" if cache == "none" else f"cache.dir={folder}/cache")
    peak, began = peak_mib(), clocks()
    pipe = headrace.load(*overrides)
    indexed = clocks()
    with closing(pipe.loader()) as loader:
        next(batches := iter(loader))
        first_batch, epoch = clocks() - indexed, [np.nan] * 2
        if _TABLES[name].groups == 1:
            deque(batches, 0)
            epoch = clocks() - indexed
        return dict(zip(_FIGURES, [*indexed - began, *first_batch, *epoch, peak_mib() - peak], strict=True))


def main():
    parser = parser_with_inputs(__doc__, photos=False)
    parser.add_argument("--rounds", type=int, help="by default, 3 for the smallest table and 1 for the others")
    parser.add_argument("--tables", nargs="+", choices=_TABLES, default=list(_TABLES))
    args = parser.parse_args()
    folder = Path(args.scratch) / "indexing"
    print(f"| table | disk cache | {' | '.join(_FIGURES.values())} |\n" + "|---" * (2 + len(_FIGURES)) + "|")
    for name in args.tables:
        table = _TABLES[name]
        if not (folder / name).exists():
            write_table(folder / name, table)
        results = {cache: [] for cache in table.caches}
        for cache, own in list(results.items()) * (args.rounds or table.rounds):
            if cache == "cold":
                shutil.rmtree(folder / "cache", ignore_errors=True)
            own.append(ask(__spec__.name, "time", str(folder), name, cache))
        for cache, own in results.items():
            figures = (f"{median(result[figure] for result in own):.2f}".replace("nan", "–") for figure in _FIGURES)
            print(f"| {name} | {cache} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    answer(start(*sys.argv[2:])) if sys.argv[1:2] == ["time"] else main()
