"""Runs blocking calls, such as waits on Ray, on threads that the caller and Ctrl-C need not wait for."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any

_CLEAN_UP_SECONDS = 5.0


def in_background(function: Callable[..., Any], *args: Any) -> Future[Any]:
    """Starts `function(*args)` on a daemon thread. An executor would not do, since its threads are joined at exit."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def clean_up(function: Callable[..., Any], *args: Any) -> None:
    """Calls `function(*args)` for a finalizer or a generator's `finally`, and waits a few seconds at most for it.

    The garbage collector runs those on any thread, between any two allocations. If that thread holds a lock that the
    function needs, as it does inside any executor's `submit`, a direct call would never return.
    """
    if sys.is_finalizing():  # no other thread runs any more
        function(*args)
        return
    try:
        cleaning = in_background(function, *args)
    except RuntimeError:  # Python 3.12 refuses new threads earlier in its exit
        function(*args)
        return
    if wait([cleaning], _CLEAN_UP_SECONDS).done:
        cleaning.result()


def until_done(futures: Sequence[Future[Any]], seconds: float = 0.25) -> Iterator[None]:
    """Yields every `seconds` while the futures run, and a last time once all are done or one has failed."""
    running = True
    while running:
        done, pending = wait(futures, seconds, FIRST_EXCEPTION)
        running = bool(pending) and not any(future.exception() for future in done)
        yield
