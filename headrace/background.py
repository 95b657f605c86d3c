"""Runs blocking calls, such as waits on Ray, on threads that the caller and Ctrl-C need not wait for."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import (
    FIRST_COMPLETED,
    FIRST_EXCEPTION,
    CancelledError,
    Future,
    InvalidStateError,
    ThreadPoolExecutor,
    wait,
)
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, TypeVar

Result = TypeVar("Result")
_CLEAN_UP_SECONDS = 5.0
_AWAITED = "headrace-awaited"  # the name of a thread

_pool_closed: ContextVar[Future[None] | None] = ContextVar("pool_closed", default=None)  # of this thread's `Pool`


def _leave_pool() -> None:
    """A child that a pool's thread has forked belongs to no pool."""
    _pool_closed.set(None)


os.register_at_fork(after_in_child=_leave_pool)


def in_background(function: Callable[..., Any], *args: Any) -> Future[Any]:
    """Starts `function(*args)` on a daemon thread. An executor would not do, since its threads are joined at exit."""
    future, thread = _on_daemon(function, *args)
    thread.start()
    return future


def awaited_at_exit(function: Callable[..., Any], *args: Any) -> Future[Any]:
    """As `in_background`, but Python's exit waits a few seconds for it. A daemon inside Torch would abort that."""
    future, thread = _on_daemon(function, *args)
    thread.name = _AWAITED
    thread.start()
    return future


@atexit.register
def _await_threads() -> None:
    deadline = time.monotonic() + _CLEAN_UP_SECONDS
    for thread in threading.enumerate():
        if thread.name == _AWAITED and thread.is_alive():
            thread.join(max(0, deadline - time.monotonic()))


def _on_daemon(function: Callable[..., Any], *args: Any) -> tuple[Future[Any], threading.Thread]:
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    return future, threading.Thread(target=run, daemon=True)


class Pool(ThreadPoolExecutor):
    """An executor whose threads stop waiting for storage once it is closed, so that Python's exit need not wait.

    They are no daemons, since Python's exit aborts the process if one of those is inside Arrow or OpenCV.
    """

    def __init__(self, threads: int, name: str) -> None:
        self._closed: Future[None] = Future()
        super().__init__(threads, name, _pool_closed.set, (self._closed,))

    def close(self) -> None:
        """Drops the work that has not begun, and ends every `unless_closed` on its threads."""
        self.shutdown(wait=False, cancel_futures=True)
        with suppress(InvalidStateError):  # it was closed before
            self._closed.set_result(None)


def helper_threads(threads: int) -> ThreadPoolExecutor:
    """An executor for a part of this thread's work. If this thread's `Pool` is closed, so are its threads' waits."""
    return ThreadPoolExecutor(threads, initializer=_pool_closed.set, initargs=(_pool_closed.get(),))


def helper_daemon(function: Callable[[], object], name: str) -> threading.Thread:
    """As `helper_threads`, for one thread that Python's exit does not wait for. So it must stay out of Arrow."""

    def run(closed: Future[None] | None) -> None:
        _pool_closed.set(closed)
        function()

    thread = threading.Thread(target=run, name=name, args=[_pool_closed.get()], daemon=True)
    thread.start()
    return thread


def is_pool_closed() -> bool:
    """Whether this thread works for a `Pool` that has been closed."""
    return (closed := _pool_closed.get()) is not None and closed.done()


def unless_closed(function: Callable[..., Result], *args: Any) -> Result:
    """Calls a function that may wait for long. On a thread of a `Pool`, closing that raises `CancelledError`.

    The function is then left to itself on a daemon thread.
    """
    if (closed := _pool_closed.get()) is None:
        return function(*args)
    if not closed.done():
        calling = in_background(function, *args)
        wait([calling, closed], return_when=FIRST_COMPLETED)
    if closed.done():
        raise CancelledError
    return calling.result()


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
