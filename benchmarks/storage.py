"""Measures traffic to a real S3 server, speed under latency, and peak memory. Set HEADRACE_TEST_MINIO to use MinIO."""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pyarrow.parquet as pq

from benchmarks.commands import bench, family_bytes, parser_with_inputs
from benchmarks.s3 import serve, upload
from benchmarks.tables import photos_in, prepare, write_table
from benchmarks.workloads import WORKLOADS, default_case

PHOTOS = WORKLOADS["photos"]
NO_DISK = "cache.disk_bytes=0"


def photo_settings(table):
    return default_case("photos", table).headrace_settings()


def needed_bytes(table):
    files = [pq.read_metadata(path) for path in table.rglob("*.parquet")]
    chunks = [f.row_group(g).column(c) for f in files for g in range(f.num_row_groups) for c in range(f.num_columns)]
    return sum(chunk.total_compressed_size for chunk in chunks if chunk.path_in_schema in ("image", "label"))


def traffic(s3, table):
    """The first epoch must read 1×, so whatever exceeds that bounds both its waste and the second epoch's misses."""
    url, size = upload(s3, table), needed_bytes(table)
    settings = [*photo_settings(url), *s3.overrides, f"shuffle.window_bytes={size // 20}", "image_size=32"]
    two_windows = f"cache.memory_bytes={size // 9}"
    caches = {
        "memory holds the table": [NO_DISK],
        "disk holds the table": [two_windows],
        "memory holds half": [NO_DISK, f"cache.memory_bytes={size // 2}"],
        "disk holds half": [two_windows, f"cache.disk_bytes={size // 2}"],
    }
    for name, cache in caches.items():
        s3.reset()
        with tempfile.TemporaryDirectory() as folder:
            bench(*settings, *cache, f"cache.dir={folder}", "train.epochs=2")
        print(f"{name}: two epochs read {s3.bytes_read() / size:.3f}× the needed columns' bytes", flush=True)


def pruning(s3, table):
    url = upload(s3, table)
    s3.reset()
    bench(*photo_settings(url), *s3.overrides, NO_DISK, "data.filter=part IN (0, 13)", "train.epochs=1")
    print("2 of 20 partitions, files opened:", sorted({request.path for request in s3.reads()}), flush=True)


def latency(s3, table, rounds):
    url, rates = upload(s3, table), {"disk": [], "S3 + 30 ms": []}
    far = f"storage.options.endpoint_url={s3.far_url}"
    for _ in range(rounds):
        for name, path in zip(rates, (table, url), strict=True):
            with tempfile.TemporaryDirectory() as folder:
                settings = [*photo_settings(path), *s3.overrides, far, f"cache.dir={folder}", "train.epochs=1"]
                rates[name].append(round(bench(*settings)["samples_per_second"]))
    local, remote = map(statistics.median, rates.values())
    print(f"first photo epoch, samples/s: {rates}: {remote / local:.2f}× local speed", flush=True)


def peak_bytes(*overrides):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "app.bench", f"run.dir={folder}", "bench.model=false", *overrides]
        driver, peak = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), 0
        while driver.poll() is None:
            peak = max(peak, family_bytes(driver))
            time.sleep(1)
    if driver.returncode:
        raise SystemExit(f"{command} failed")
    return peak


def memory(tables):
    settings = ["cache.memory_bytes=128MiB", "shuffle.window_bytes=32MiB", "train.epochs=1"]
    small, large = (peak_bytes(*photo_settings(table), *settings) for table in tables)
    print(f"peak memory: {small / 2**20:,.0f} MiB, and {large / 2**20:,.0f} MiB at 10× rows: {large / small:.2f}×")


def main():
    parser = parser_with_inputs(__doc__)
    parts = ["traffic", "pruning", "latency", "memory"]
    parser.add_argument("--only", nargs="+", default=parts, choices=parts)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    images, scratch = {"image": [path.read_bytes() for path in photos_in(args.photos)]}, Path(args.scratch)
    small = write_table(scratch / "photos-4000", PHOTOS, images, rows=4000, partitions=20)
    with serve() as s3:
        if "traffic" in args.only:
            traffic(s3, small)
        if "pruning" in args.only:
            pruning(s3, small)
        if "latency" in args.only:
            latency(s3, prepare(PHOTOS, args.photos, scratch), args.rounds)
    if "memory" in args.only:
        large = write_table(scratch / "photos-40000", PHOTOS, images, rows=40_000, partitions=20)
        memory([small, large])
        shutil.rmtree(large)


if __name__ == "__main__":
    main()
