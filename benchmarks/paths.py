"""Compares photos that a table names by path with the same photos inside a table, both on S3 with a delay.

Each run has a process of its own and an empty disk cache, and takes two epochs. Set HEADRACE_TEST_MINIO to use MinIO.
"""

import statistics
import sys
import tempfile
import time
from contextlib import suppress
from itertools import islice

import psutil

from benchmarks.commands import answer, ask, parser_with_inputs
from benchmarks.s3 import credentials, serve, upload
from benchmarks.tables import photos_in, write_table
from benchmarks.workloads import WORKLOADS

PHOTOS = WORKLOADS["photos"]
EPOCHS = ("first epoch", "second epoch")
_AT_ONCE = 16  # uploads


def cpu_seconds(server_parent):
    """Those so far of this process with its workers, and of the server with its relay."""

    def of(processes):
        total = 0
        for process in processes:
            with suppress(psutil.Error):
                total += sum(process.cpu_times()[:2])
        return total

    own, parent = psutil.Process(), psutil.Process(server_parent)
    servers = [child for child in parent.children() if child != own]
    return of([own, *own.children(recursive=True)]), of([parent, *servers])


def time_epochs(url, server_parent, *settings):
    """For each epoch: photos a second, and the loader's and the server's milliseconds of CPU for a photo.

    The first counts from the start of the loader. A third epoch keeps the workers busy until the second has ended.
    """
    from headrace import load

    with tempfile.TemporaryDirectory() as folder:
        batches = [f"loader.batch_size={PHOTOS.batch_size}", "train.epochs=3", *PHOTOS.overrides]
        pipe = load(f"data.path={url}", f"cache.dir={folder}", *batches, *settings)
        loader, result = pipe.loader(normalize=False), {}
        for epoch in EPOCHS:
            before, began = cpu_seconds(int(server_parent)), time.perf_counter()
            count = sum(len(batch["image"]) for batch in loader)
            seconds, after = time.perf_counter() - began, cpu_seconds(int(server_parent))
            result[epoch] = [count / seconds, *(1000 * (b - a) / count for a, b in zip(before, after, strict=True))]
        loader.close()
    answer(result)


def write_tables(server, photos, scratch, rows):
    """Returns the URL of each. Every row has an object of its own."""
    files = [path.read_bytes() for path in photos_in(photos)]
    names = [f"photos/{row // 1000}/{row}.jpg" for row in range(rows)]
    inside = upload(server, write_table(scratch / f"inside-{rows}", PHOTOS, {"image": files}, rows))
    by_path = upload(server, write_table(scratch / f"by-path-{rows}", PHOTOS, {"image": names}, rows))
    numbered = enumerate(names)
    while some := list(islice(numbered, _AT_ONCE)):
        server.fs.pipe({f"lake/files/{name}": files[row % len(files)] for row, name in some})
    return {"inside": [inside], "by path": [by_path, "data.image_root=s3://lake/files"]}


def main():
    parser = parser_with_inputs(__doc__)
    parser.add_argument("--rows", type=int, default=6_400)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("settings", nargs="*", help="further ones, such as cache.disk_bytes=0")
    args = parser.parse_args()
    with serve() as server:
        tables = write_tables(server, args.photos, args.scratch, args.rows)
        runs, env = {name: [] for name in tables}, credentials(server.far_url)
        for _ in range(args.rounds):
            for name, (url, *own) in tables.items():
                command = ["benchmarks.paths", "time", url, psutil.Process().pid, *own, *args.settings]
                runs[name].append(ask(*command, env=env))
    for epoch in EPOCHS:
        for name, own in runs.items():
            rate, loader, served = map(statistics.median, zip(*(run[epoch] for run in own), strict=True))
            print(f"{epoch}, {name}: {rate:,.0f} photos/s; CPU a photo: {loader:.2f} ms, and {served:.2f} ms to serve")
        ratios = [b[epoch][0] / a[epoch][0] for a, b in zip(*runs.values(), strict=True)]
        print(f"{epoch}, by path: {statistics.median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f})", flush=True)


if __name__ == "__main__":
    time_epochs(*sys.argv[2:]) if sys.argv[1:2] == ["time"] else main()
