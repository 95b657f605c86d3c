"""Drains a feed as fast as it comes, with a thread in place of each rank."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, wait
from typing import Any, NamedTuple

import ray

from pipelines.streaming.background import in_background
from pipelines.streaming.feed import Feed
from pipelines.streaming.monitor import events
from pipelines.tasks.base import Batch


class Speed(NamedTuple):
    samples: int
    samples_per_second: float  # after each rank's first block, if it has a second
    seconds_since_first_batch: float
    store: dict[str, int]


def rank_streams(feed: Feed) -> list[Iterator[Batch]]:
    """Every rank's batches, in this process. Each must be consumed by a thread of its own."""
    barrier, shared = threading.Barrier(feed.world_size), [None]

    def share(make: Callable[[], Any]) -> Any:
        if barrier.wait() == 0:
            shared[0] = make()
        barrier.wait()
        return shared[0]

    return [feed.batches(rank, share) for rank in range(feed.world_size)]


def measure(feed: Feed, show_step: Callable[[int], object]) -> Speed:
    began = time.perf_counter()
    first_block_steps = min(feed.ticket_steps, feed.course.steps_per_epoch)
    steps = [0] * feed.world_size

    def drain(rank: int, batches: Iterator[Batch]) -> tuple[float, float, int, int]:
        first = last = 0.0
        samples = timed = 0
        for batch in batches:
            last = time.perf_counter()
            first, count = first or last, int(batch["valid"].sum())
            steps[rank] += 1
            samples, timed = samples + count, timed + count * (steps[rank] > first_block_steps)
        return first, last, samples, timed

    draining = [in_background(drain, rank, batches) for rank, batches in enumerate(rank_streams(feed))]
    running = True
    while running:
        done, running = wait(draining, 0.5, FIRST_EXCEPTION)  # type: ignore[assignment]
        events(feed.monitor)
        show_step(min(steps))
        for future in done:
            future.result()
    firsts, lasts, samples, timed = zip(*(future.result() for future in draining), strict=True)
    rate = sum(timed) / (max(lasts) - min(firsts)) if sum(timed) else sum(samples) / (max(lasts) - began)
    store = sum(map(Counter, ray.get([store.counts.remote() for store in feed.stores.values()])), Counter[str]())
    return Speed(sum(samples), rate, time.perf_counter() - min(firsts), dict(store))
