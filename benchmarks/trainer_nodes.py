"""Measures the CPU that each kind of process spends on a ticket, with 1, 2, 4 and 8 trainer nodes on this machine.

Each trainer node has one rank, a CPU node and a lane, and gets tickets of one row at a fixed rate. So routing is all
the work there is, and a process that handled every ticket would show a load that doubles with the nodes.
"""

import argparse
import os
import re
import secrets
import tempfile
import time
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


def paced(batch, folder):
    """A batch step that holds the pool to the rate. Left alone, it would build every ticket before the clock starts."""
    time.sleep(1 / RATE)
    while Path(folder, "rest").exists():
        time.sleep(0.2)
    return batch


def rank(feed, number, folder):
    """Returns the time at which it took each ticket."""
    times = []
    for _ in feed.batches(number):
        times.append(time.monotonic())
        if len(times) == WARM_UP_TICKETS:
            (folder / f"ready-{number}").touch()
        if (folder / "over").exists():
            break
    return times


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
    typed += [f"loader.actors={count}", f"batch_steps=[{{_target_: {__spec__.name}.paced, folder: {folder}}}]"]
    feed = headrace.load(*typed).feed(world_size=count, stop_step=2000)
    assert feed.spec.streams == count
    ranks = [
        nodes.pinned(rank, node).remote(feed, number, folder) for number, node in enumerate(feed.placement.trainers)
    ]
    wait_until(lambda: len(list(folder.glob("ready-*"))) == count, seconds=600)
    (folder / "rest").touch()
    time.sleep(2)
    idle = loads(seconds / 2)
    (folder / "rest").unlink()
    began, busy, ended = time.monotonic(), loads(seconds), time.monotonic()
    (folder / "over").touch()
    rate = sum(began < at < ended for times in ray.get(ranks) for at in times) / (ended - began) / count
    busiest = {}
    ray.shutdown()
    for key, load in busy.items():
        busiest[key[0]] = max(busiest.get(key[0], (0, 0)), (load, 1000 * (load - idle.get(key, 0)) / rate))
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
