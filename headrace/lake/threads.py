"""Runs work on a table's files or row groups on threads, but only where that is faster."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_QUICK_SECONDS = 0.001  # for a piece of work, such as a file or a row group, that is small and in the page cache
_SPARE_PIECES = 20  # so many pieces' time is allowed for a hiccup
_TOGETHER_SECONDS = 0.25, 30.0  # at first, and at most
_QUEUED_ITEMS, _JOINED_ITEMS = 1024, 8192


class Turns:
    """Lets threads do quick pieces of work one at a time, and slow ones together.

    A quick piece gives up the GIL in dozens of short calls to Arrow. Threads that hand it back and forth at each take
    twice as long as one would alone. Once pieces are slow, as on a cold or distant disk, the threads run together for
    a while, which is longer each time, and then try turns again.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._spare_seconds = self._most_spare_seconds = _SPARE_PIECES * _QUICK_SECONDS
        self._deadline = float("inf")  # of the turn that is being taken
        self._together_until, self._together_seconds = 0.0, _TOGETHER_SECONDS[0]

    def run(self, work: Callable[[], Result], pieces: int = 1) -> Result:
        while time.perf_counter() >= self._together_until:
            if not self._lock.acquire(timeout=self._most_spare_seconds):
                if time.perf_counter() > self._deadline:
                    self._run_together()
                continue
            try:
                if (now := time.perf_counter()) < self._together_until:
                    break
                self._deadline = now + self._spare_seconds + pieces * _QUICK_SECONDS
                return work()
            finally:
                self._end_turn()
        return work()

    def _end_turn(self) -> None:
        spare_seconds, self._deadline = self._deadline - time.perf_counter(), float("inf")
        self._spare_seconds = self._most_spare_seconds
        if spare_seconds < 0:
            self._run_together()
        elif spare_seconds < self._most_spare_seconds:
            self._spare_seconds = spare_seconds
        elif spare_seconds < float("inf"):  # the pieces are quick again
            self._together_seconds = _TOGETHER_SECONDS[0]
        self._lock.release()

    def _run_together(self) -> None:
        if (now := time.perf_counter()) >= self._together_until:
            self._together_until = now + self._together_seconds
            self._together_seconds = min(2 * self._together_seconds, _TOGETHER_SECONDS[1])


def in_parallel(
    threads: int | Callable[[], int],
    function: Callable[[Item], Result],
    items: Iterable[Item],
    pieces: Callable[[Item], int] = lambda item: 1,
) -> list[Result]:
    """Map a function over items on threads, and return the results in order.

    It stays on the calling thread while items are quick; see `Turns`. If `threads` is a function, it is asked for their
    number after that. `pieces` tells how many pieces of work an item is.
    """
    rest, results, deadline = iter(items), [], time.perf_counter() + _SPARE_PIECES * _QUICK_SECONDS
    for item in rest:
        results.append(function(item))
        deadline += pieces(item) * _QUICK_SECONDS
        if time.perf_counter() > deadline:
            break
    else:
        return results
    pool, turns = ThreadPoolExecutor(threads() if callable(threads) else threads), Turns()
    queued: deque[Future[Result]] = deque()  # a future takes 2 kB, and there may be millions of items
    try:
        for item in rest:
            queued.append(pool.submit(turns.run, partial(function, item), pieces(item)))
            if len(queued) > _QUEUED_ITEMS:
                results.append(queued.popleft().result())
        return results + [future.result() for future in queued]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def joined_in_parallel(
    threads: int, function: Callable[[int], Result], count: int, join: Callable[[list[Result]], Result]
) -> Result:
    """Map a function over `range(count)`, and join the results. It joins as it goes, so that few are held at once."""
    parts = (range(first, min(first + _JOINED_ITEMS, count)) for first in range(0, count, _JOINED_ITEMS))
    return join([join(in_parallel(threads, function, part)) for part in parts])
