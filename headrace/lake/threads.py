"""Maps a function over a table's files or row groups on threads."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_QUICK_SECONDS = 0.001


def in_parallel(
    threads: int | Callable[[], int], function: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    """Map a function over items on threads, and return the results in order.

    It stays on the calling thread while items are as quick as cached ones, where threads would only contend for the
    GIL. If `threads` is a function, it is asked for their number after that.
    """
    rest, results, began = iter(items), [], time.perf_counter()
    for item in rest:
        results.append(function(item))
        if time.perf_counter() > began + _QUICK_SECONDS * (20 + len(results)):
            break
    pool = ThreadPoolExecutor(threads() if callable(threads) else threads)
    try:
        return results + list(pool.map(function, rest))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
