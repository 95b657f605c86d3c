"""Measures the CPU that each kind of process spends on a ticket, with 1, 2, 4 and 8 trainer nodes on this machine.

Each trainer node has one rank, a CPU node and a lane, and takes tickets of one row at a fixed rate. So routing is all
the work there is, and a process that handled every ticket would show a load that doubles with the nodes.
"""

import argparse
import os
import re
import secrets
import tempfile
import time
from collections import defaultdict
from contextlib import closing, suppress
from pathlib import Path

import psutil
import ray

import headrace
from pipelines.cluster import nodes
from tests.support.clusters import Nodes
from tests.support.processes import wait_until
from tests.support.tables import write

RATE, WARM_UP_TICKETS = 10, 30  # tickets a second, for each trainer node
KINDS = ["Stream", "MapWorker", "RowStore", "rank", "Dispatcher", "raylet", "gcs_server"]


def rank(feed, number, folder):
    """Takes a few tickets, rests until `go` appears, and then takes them at the fixed rate."""
    batches = feed.batches(number)
    for _ in range(WARM_UP_TICKETS):
        next(batches)
    (folder / f"ready-{number}").touch()
    while not (folder / "go").exists():
        time.sleep(0.2)
    began = time.monotonic()
    for taken, _ in enumerate(batches, 1):
        time.sleep(max(0, began + taken / RATE - time.monotonic()))
    return taken / (time.monotonic() - began)


def cpu_seconds():
    found = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            title = re.match(r"ray::(\w+)", " ".join(process.cmdline()))
            found[title[1] if title else process.name(), process.pid] = sum(process.cpu_times()[:2])
    return found


def loads(seconds):
    """The share of a core that each process takes, by kind and id."""
    before, began = cpu_seconds(), time.monotonic()
    time.sleep(seconds)
    after, elapsed = cpu_seconds(), time.monotonic() - began
    return {key: (after[key] - before[key]) / elapsed for key in before.keys() & after.keys()}


def measure(cluster, count, folder, seconds):
    cluster.resize(cpu=count, trainers=count)
    table = write(folder / "rows.parquet", {"id": range(2000 * count)}, 100)
    typed = [f"data.path={table}", f"ray.address={cluster.address}", "task=raw", "data.keep=[id]"]
    typed += [f"loader.batch_size={count}", f"shuffle.lanes={count}", "loader.ticket_steps=1"]
    feed = headrace.load(*typed).feed(world_size=count, stop_step=WARM_UP_TICKETS + RATE * (seconds + 4))
    assert feed.spec.streams == count
    ranks = [
        nodes.pinned(rank, node).remote(feed, number, folder) for number, node in enumerate(feed.placement.trainers)
    ]
    wait_until(lambda: len(list(folder.glob("ready-*"))) == count, seconds=600)
    time.sleep(3)
    idle = loads(seconds / 2)
    (folder / "go").touch()
    busy, busiest = loads(seconds), defaultdict(lambda: (0, 0))
    rate = min(ray.get(ranks))
    ray.shutdown()
    for key, load in busy.items():
        busiest[key[0]] = max(busiest[key[0]], (load, 1000 * (load - idle.get(key, 0)) / rate))
    other = max(busiest.keys() - set(KINDS), key=busiest.get)
    cells = [f"{busiest[kind][0]:.1%}, {busiest[kind][1]:.1f} ms" for kind in [*KINDS, other]]
    print(f"| {count} | {rate * count:.0f} | {' | '.join(cells)} ({other}) |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--seconds", type=int, default=16)
    args = parser.parse_args()
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    print("For the busiest process of each kind: its share of a core, and its CPU above idle for one node's ticket.")
    print(f"| trainer nodes | tickets/s | {' | '.join(KINDS)} | any other |")
    with closing(Nodes(object_store_bytes=100 * 2**20)) as running:
        for trainer_nodes in args.nodes:
            with tempfile.TemporaryDirectory() as scratch:
                measure(running, trainer_nodes, Path(scratch), args.seconds)
