"""Bounds Ray Data's retries: it restarts an actor that dies, and gives it the same work again, for ever."""

import logging
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import ray

from headrace.errors import HeadraceError

log = logging.getLogger("headrace")

_MAX_ATTEMPTS = 3


class Retries:
    """Counts a pool actor's attempts at work that may have killed it. Each actor makes one as it starts.

    Only the first `in_flight` pieces of work after a restart are suspects, since Ray had sent no more than that to the
    actor that died. The monitor keeps the counts, so they outlast the actor.
    """

    def __init__(self, monitor: Any, *, in_flight: int) -> None:
        self._monitor = monitor
        self._suspects_left = in_flight if ray.get_runtime_context().was_current_actor_reconstructed else 0
        if self._suspects_left:
            log.warning("An actor of the pool died, and has been restarted.")

    @contextmanager
    def attempt(self, work: Hashable, name: str) -> Iterator[bool]:
        """Wraps one piece of work, and yields whether to isolate crashes by first trying its rows in a child process.

        Raises, calling the work `name`, once it has killed its actor repeatedly in spite of that.
        """
        if not self._suspects_left:
            yield False
            return
        self._suspects_left -= 1
        if ray.get(self._monitor.attempt.remote(work)) > _MAX_ATTEMPTS:
            raise HeadraceError(
                f"{name} kills its actor again and again, though no single row of it does. "
                "Check your own collation, and whether the nodes run out of memory."
            )
        yield True
        self._monitor.attempted.remote(work)
