"""Keeps the MP3 decoder from printing. libsndfile has no switch for that, and even a good file's parts set it off."""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

_lock = threading.Lock()
_users = 0  # the threads that are within `without_c_stderr`


@cache
def _streams() -> tuple[ctypes.c_void_p, int | None, int | None] | None:
    """C's variable `stderr`, its usual value, and a stream that discards. Only glibc lets a program set it."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "gnu_get_libc_version"):
        return None
    libc.fopen.restype = ctypes.c_void_p
    variable = ctypes.c_void_p.in_dll(libc, "stderr")
    return variable, variable.value, libc.fopen(os.devnull.encode(), b"we") or variable.value


def _count_users(change: int) -> None:
    global _users
    with _lock:
        _users += change
        if streams := _streams():
            variable, usual, discarding = streams
            variable.value = discarding if _users else usual


@contextmanager
def without_c_stderr() -> Iterator[None]:
    """Discards what compiled code prints to `stderr` meanwhile. Python's, and the descriptor, are left alone."""
    _count_users(1)
    try:
        yield
    finally:
        _count_users(-1)


def _renew() -> None:
    """A forked child has none of the other threads."""
    global _lock
    _lock = threading.Lock()
    if _users:
        _count_users(-_users)


os.register_at_fork(after_in_child=_renew)
