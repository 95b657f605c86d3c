"""Measures a feed's speed by taking its batches as fast as they come, with a thread in place of each rank."""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from headrace.background import in_background, until_done
from headrace.batching.engine import Feed
from headrace.samples.base import Batch


class Speed(NamedTuple):
    """What `measure` found, for all ranks together."""

    samples: int
    samples_per_second: float  # after each rank's first ticket; if there is no second, over the whole measurement
    seconds_since_first_batch: float
    store: dict[str, int]  # see `GroupCache.counts`


def measure(feed: Feed, show_step: Callable[[int], object]) -> Speed:
    """Takes all of the feed's batches. Twice a second, it calls `show_step` with the slowest rank's count of steps."""
    began = time.perf_counter()
    steps_by_rank = [0] * feed.world_size

    def drain(rank: int, batches: Iterator[Batch]) -> tuple[float, float, int, int]:
        """Returns when the first and last batch came, the count of samples, and the count after the first ticket."""
        first_at = last_at = 0.0
        samples = timed_samples = 0
        for batch in batches:
            last_at = time.perf_counter()
            first_at = first_at or last_at
            count = int(batch["valid"].sum())
            steps_by_rank[rank] += 1
            samples += count
            if steps_by_rank[rank] > min(feed.ticket_steps, feed.step_range.steps_per_epoch):
                timed_samples += count
        return first_at, last_at, samples, timed_samples

    draining = [in_background(drain, rank, feed.batches(rank)) for rank in range(feed.world_size)]
    for _ in until_done(draining, 0.5):
        show_step(min(steps_by_rank))
    draining.sort(key=lambda future: not future.done())  # a failure first: the other ranks may wait for ever
    first_times, last_times, samples, timed_samples = zip(*(future.result() for future in draining), strict=True)
    first_at, last_at = min(first_times), max(last_times)
    rate = sum(timed_samples) / (last_at - first_at) if sum(timed_samples) else sum(samples) / (last_at - began)
    return Speed(sum(samples), rate, time.perf_counter() - first_at, feed.store_counts())
