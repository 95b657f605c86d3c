"""Runs blocking calls, such as waits on Ray, on threads that Ctrl-C need not wait for."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any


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


def until_done(futures: Sequence[Future[Any]], seconds: float = 0.25) -> Iterator[None]:
    """Yields every `seconds` while the futures run, and a last time once all are done or one has failed."""
    running = True
    while running:
        done, pending = wait(futures, seconds, FIRST_EXCEPTION)
        running = bool(pending) and not any(future.exception() for future in done)
        yield
