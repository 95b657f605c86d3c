"""Measures the CPU for a photo of each part that more cores would not speed up, while the lake is read from S3.

The loop takes photos at a pace that leaves the cores some idle time, so that no thread is held up while it has the GIL.
py-spy, which needs the right to trace processes, samples how long a process's GIL is held.
"""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import psutil

from benchmarks.commands import answer, ask, parser_with_inputs
from benchmarks.reading import family, thread_seconds
from benchmarks.s3 import credentials, serve, upload
from benchmarks.tables import prepare
from benchmarks.workloads import WORKLOADS, default_case

_PHOTOS_A_SECOND, _SECONDS, _SAMPLES_A_SECOND = 800, 20, 200
_ON_RAY = {"row store": "ray::RowStore", "stream actor": "ray::Stream", "raylet": "raylet", "GCS": "gcs_server"}


def batches_and_parts(engine, case):
    import headrace

    pipe = headrace.load(*case.headrace_settings(), f"engine={engine}")
    with patch("headrace.local.stream._suits_threads", return_value=False):  # as on a machine with many cores
        batches = iter(pipe.feed().batches())
        for _ in islice(batches, 50):
            pass
    if engine == "local":
        return batches, {"the rank that hosts the row store": psutil.Process()}
    titles = {Path(member.cmdline()[0]).name.partition(".")[0]: member for member in family() if member.cmdline()}
    return batches, {"rank": psutil.Process()} | {name: titles[title] for name, title in _ON_RAY.items()}


def sample_gil(process, path):
    """Starts to write a line with a count for each stack that holds the GIL."""
    options = ["--gil", "--nonblocking", "--format=raw", f"--rate={_SAMPLES_A_SECOND}", f"--duration={_SECONDS}"]
    command = [Path(sys.executable).with_name("py-spy"), "record", *options, f"--pid={process.pid}", f"--output={path}"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


def measure(engine, table):
    """By part: the microseconds for a photo of its whole process, of its busiest thread, and of its GIL."""
    case, folder = default_case("lake", table), Path(os.environ["XDG_CACHE_HOME"])
    batches, parts = batches_and_parts(engine, case)
    spies = {name: sample_gil(parts[name], folder / name) for name in parts if name not in ("raylet", "GCS")}
    before = {name: (sum(part.cpu_times()[:2]), thread_seconds([part])) for name, part in parts.items()}
    began, photos = time.monotonic(), 0
    while time.monotonic() < began + _SECONDS:
        photos += len(next(batches)["image"])
        time.sleep(max(0, began + photos / _PHOTOS_A_SECOND - time.monotonic()))
    seconds = {
        name: [sum(part.cpu_times()[:2]) - before[name][0], max((thread_seconds([part]) - before[name][1]).values())]
        for name, part in parts.items()
    }
    for name, spy in spies.items():
        spy.wait()
        stacks = (folder / name).read_text().splitlines()
        seconds[name].append(sum(int(stack.rpartition(" ")[2]) for stack in stacks) / _SAMPLES_A_SECOND)
    return {name: [1e6 * figure / photos for figure in figures] for name, figures in seconds.items()}


def main():
    parser, lake = parser_with_inputs(__doc__), WORKLOADS["lake"]
    parser.add_argument("--group-rows", type=int, default=lake.group_rows, help="the photos in a row group")
    args = parser.parse_args()
    if args.group_rows != lake.group_rows:
        lake = replace(lake, name=f"lake-{args.group_rows}", group_rows=args.group_rows)
    table = prepare(lake, args.photos, args.scratch)
    print("| engine | part | whole process, µs a photo | busiest thread | GIL |\n|---|---|---|---|---|")
    with serve() as server:
        for engine in ("local", "ray"):
            with tempfile.TemporaryDirectory(dir=args.scratch) as cache:
                env = credentials(server.far_url) | {"XDG_CACHE_HOME": cache}
                parts = ask("benchmarks.serial_parts", "time", engine, upload(server, table), env=env)["parts"]
            for name, figures in parts.items():
                print(f"| {engine} | {name} | {' | '.join(f'{figure:.1f}' for figure in figures)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["time"]:
        answer({"parts": measure(*sys.argv[2:])})
    else:
        main()
