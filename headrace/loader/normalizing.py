"""Normalises a stream's images on the CPU, one batch ahead of the loop that takes them."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from headrace import forks
from headrace.batching.sample_map import are_pixels
from headrace.loader.images import Normalizer
from headrace.local.stream import RankStream
from headrace.samples.base import Batch

_LEAST_BYTES = 2**18  # of a batch's pixels. Fewer are normalised in less time than it takes to wake a thread.

Floats = dict[str, np.ndarray]


def with_floats(stream: RankStream, normalizers: Mapping[str, Normalizer]) -> Iterator[tuple[Batch, Floats]]:
    """Yields each batch with those of its images that another thread has normalised, while the caller used the last.

    That thread only looks at the stream. So waits, errors and the count of bad rows stay with the caller, at the batch
    that they belong to.
    """

    def pixels_of(batch: Batch) -> dict[str, np.ndarray]:
        return {name: batch[name] for name in normalizers if are_pixels(batch.get(name))}

    def normalize(upcoming: Callable[[], Batch | None]) -> Floats:
        batch = upcoming() or {}
        with forks.working():
            return {name: normalizers[name].on_cpu(own) for name, own in pixels_of(batch).items()}

    thread = ThreadPoolExecutor(1, "headrace-worker-normalize")  # which ends once nothing refers to it
    ahead: Future[Floats] | None = None
    for batch in stream:
        floats = ahead.result() if ahead else {}
        is_worth_a_thread = sum(own.nbytes for own in pixels_of(batch).values()) >= _LEAST_BYTES
        ahead = thread.submit(normalize, stream.upcoming()) if is_worth_a_thread else None
        yield batch, floats
