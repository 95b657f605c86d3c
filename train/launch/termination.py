"""Turns SIGTERM and Ctrl-C into a request, so that a run can save a checkpoint before it leaves."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from headrace.errors import HeadraceError

log = logging.getLogger("headrace")

_GRACE_SECONDS = 120  # how long rank 0 has to save a checkpoint


class Terminated(HeadraceError):
    """The run ended on SIGTERM."""


class Interrupted(KeyboardInterrupt):
    """The run ended on Ctrl-C. Its message says what was saved."""


class Termination:
    """Records when a request to stop first arrived, on the monotonic clock. `request` is the signal handler."""

    requested_at: float | None = None
    _by_keyboard = False
    _has_said = False

    def request(self, number: int = signal.SIGTERM, *_: object) -> None:
        if number == signal.SIGINT and self.requested_at:
            raise KeyboardInterrupt
        self._by_keyboard |= number == signal.SIGINT
        self.requested_at = self.requested_at or time.monotonic()

    def end(self, outcome: str) -> NoReturn:
        """Raises `Terminated` or `Interrupted`, with a message that ends in `outcome`."""
        if self._by_keyboard:
            raise Interrupted(f"Interrupted{outcome}")
        raise Terminated(f"Stopped by SIGTERM{outcome}")

    def check(self) -> None:
        """Raises if a request has arrived. Call it only while there is no unsaved training to lose."""
        if self.requested_at:
            self.end(", with nothing new to save. The same command goes on.")

    def check_grace(self, *, has_trained: bool) -> None:
        """Raises after a request: at once if there is nothing to save, or else once rank 0 is overdue."""
        if not has_trained:
            self.check()
        elif self.requested_at and time.monotonic() > self.requested_at + _GRACE_SECONDS:
            self.end(f". Rank 0 saved no new checkpoint in {_GRACE_SECONDS} s.")
        elif self._by_keyboard and not self._has_said:
            log.warning("Saving a checkpoint. Press Ctrl-C again to leave without one.")
            self._has_said = True


@contextmanager
def deferred(start_ray: Callable[[], None] = lambda: None) -> Iterator[Termination]:
    """Calls `start_ray`, then records SIGTERM and a first Ctrl-C in the yielded `Termination` instead of ending.

    Schedulers signal a whole process group, so a private Ray is started with SIGTERM blocked, and survives it. Ray
    does the same for Ctrl-C by itself. Only the main thread can handle signals: on any other, they are left alone.
    """
    termination = Termination()
    if threading.current_thread() is not threading.main_thread():
        start_ray()
        yield termination
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    previous_handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        start_ray()
        for number in previous_handlers:
            signal.signal(number, termination.request)  # in place of Ray's own
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
    try:
        yield termination
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
