"""Makes it safe to fork while Headrace's other threads are at work.

A forked child has only the thread that forked it. A lock that another thread held, in Python, in an import or in a
compiled library, stays held there for ever. Those locks cannot all be listed, so our threads mark their work with
`working`, and our forks take place within `paused`, between one piece of work and the next.
"""

import functools
import gc
import os
import signal
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

_PAUSE_SECONDS = 10.0  # work that takes longer is waiting for storage, and holds no lock that a child needs

_gate = threading.Lock()  # held by the thread that forks
_working: set[int] = set()  # the threads that are in the middle of a piece of work
_parents_handlers: list[object] = []


def working() -> AbstractContextManager[None]:
    """Marks a piece of this thread's work, which no fork may interrupt. It waits for a fork that is under way."""
    return _marked(is_working=True)


def waiting() -> AbstractContextManager[None]:
    """Marks a wait for another thread's work, which a fork may be holding back."""
    return _marked(is_working=False)


@contextmanager
def _marked(*, is_working: bool) -> Iterator[None]:
    was_working = threading.get_ident() in _working
    _mark(is_working)
    try:
        yield
    finally:
        _mark(was_working)


def _mark(is_working: bool) -> None:
    if is_working:
        with _gate:
            _working.add(threading.get_ident())
    else:
        _working.discard(threading.get_ident())


@contextmanager
def paused() -> Iterator[None]:
    """Lets the other threads finish their pieces of work, and holds back their next ones. One thread at a time."""
    with waiting(), _gate:
        deadline = time.monotonic() + _PAUSE_SECONDS
        while _working and time.monotonic() < deadline:
            time.sleep(0.001)
        yield


def fork() -> int:
    """As `os.fork`, but the child never frees its parent's garbage or signal handlers. Call it within `paused`.

    Finalisers would act on what the two share. That of a Ray handle, such as the one in Ray Train's handler of Ctrl-C,
    writes to the parent's connection, and the parent's next request is then never answered. A collection would also
    touch, and so copy, every page of the parent's objects.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        if not (child := os.fork()):
            gc.freeze()
            _parents_handlers.extend(map(signal.getsignal, signal.valid_signals()))
        return child
    finally:
        if was_enabled:
            gc.enable()


def _renew_locks() -> None:
    """Runs in the child of any fork, such as one by a user's DataLoader, which pauses nothing."""
    global _gate
    _gate = threading.Lock()
    _working.clear()
    if sys.version_info < (3, 12):
        # There, all instances of a class share one lock for each `cached_property`, held while any value is computed.
        locks: dict[object, threading.RLock] = defaultdict(threading.RLock)
        functools.cached_property.lock = property(locks.__getitem__, locks.__setitem__)  # type: ignore[attr-defined]


os.register_at_fork(after_in_child=_renew_locks)
