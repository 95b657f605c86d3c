"""Measures the CPU that reading photos from S3 takes: in all, and in the busiest thread."""

import os
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

from benchmarks.commands import answer, ask, parser_with_inputs
from benchmarks.s3 import credentials, serve, upload
from benchmarks.tables import prepare
from benchmarks.workloads import WORKLOADS, default_case

_RANGE_BYTES = 11 * 2**20


def family():
    return [me := psutil.Process(), *me.children(recursive=True)]


def family_seconds():
    return sum(sum(member.cpu_times()[:4]) for member in family())


def thread_seconds(processes):
    seconds = Counter()
    for path in (path for member in processes for path in Path(f"/proc/{member.pid}/task").glob("*/schedstat")):
        with suppress(OSError):
            seconds[path] = int(path.read_text().split()[0]) / 1e9
    return seconds


def pipeline(table, *overrides):
    import headrace

    return headrace.load(*default_case("photos", table).headrace_settings(), *overrides)


def first_epoch(table, *overrides):
    """The CPU of the loader's first epoch, in all its processes, for each photo."""
    loader = pipeline(table, *overrides).loader(normalize=False)
    before = family_seconds()
    photos = sum(len(batch["image"]) for batch in loader)
    return (family_seconds() - before) / photos


def busiest_thread(table):
    """Its CPU for a GiB, while a row store's threads read every row group and offer it to the disk cache."""
    from headrace.lake.source import Source

    pipe = pipeline(table)
    source, before = Source(index := pipe.splits[0].index, pipe.storage), thread_seconds(family())
    with ThreadPoolExecutor(pipe.storage.threads) as threads:
        size = sum(threads.map(lambda group: source.read_compact(group).nbytes, range(len(index.groups))))
        return max((thread_seconds(family()) - before).values()) / size * 2**30


def arrows_client(table):
    """The CPU with which Arrow's S3 client fetches a GiB of the table's files."""
    from pyarrow import fs

    s3 = fs.S3FileSystem(endpoint_override=os.environ["AWS_ENDPOINT_URL"])
    files = [
        info for info in s3.get_file_info(fs.FileSelector(table.removeprefix("s3://"), recursive=True)) if info.size
    ]
    before = time.process_time()
    for info in files:
        with s3.open_input_file(info.path) as file:
            while file.read_buffer(_RANGE_BYTES).size:
                pass
    return (time.process_time() - before) / sum(info.size for info in files) * 2**30


def main():
    parser = parser_with_inputs(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    table = prepare(WORKLOADS["photos"], args.photos, args.scratch)
    with serve() as server:
        url = upload(server, table)
        measures = {
            "first epoch from disk, ms a photo": (1000, "first_epoch", table),
            "from S3": (1000, "first_epoch", url),
            "from S3, with no disk cache": (1000, "first_epoch", url, "cache.disk_bytes=0"),
            "Arrow's S3 client, s a GiB": (1, "arrows_client", url),
            "the row store's busiest thread": (1, "busiest_thread", url),
        }
        figures = {name: [] for name in measures}
        for _ in range(args.rounds):
            for name, (unit, *arguments) in measures.items():
                with tempfile.TemporaryDirectory(dir=args.scratch) as cache:
                    env = credentials(server.direct_url) | {"XDG_CACHE_HOME": cache}
                    figures[name].append(unit * ask("benchmarks.reading", "time", *arguments, env=env)["seconds"])
    base = None  # the figure to which the next ones are compared
    print("| CPU | median | range | ratio |\n|---|---|---|---|")
    for name, own in figures.items():
        base = median(own) if name.endswith(("a photo", "a GiB")) else base
        print(f"| {name} | {median(own):.3f} | {min(own):.3f}–{max(own):.3f} | {median(own) / base:.2f} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["time"]:
        answer({"seconds": globals()[sys.argv[2]](*sys.argv[3:])})
    else:
        main()
