"""Finds the rows that kill the process which makes them, by trying them in child processes."""

import signal
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np

from headrace.errors import HeadraceError
from headrace.order.draws import Keys
from headrace.samples.base import Made, RowFailure, Samples
from headrace.samples.child import exit_code_in_child
from headrace.samples.rows import Rows

CRASHES = "it crashes the process that decodes it"
_MAX_RETRIES = 3
_MANY_ROWS = 16  # in one call; with this many, the rows are hardly the cause


class EveryRowCrashes(Exception):
    """None of the rows is sound, so there are no arrays to return."""


def check_retries(retries: int, name: str) -> None:
    """Raises if the work called `name` keeps killing its worker, although its rows were tried in child processes."""
    if retries > _MAX_RETRIES:
        raise HeadraceError(
            f"{name} kills its worker again and again, though no single row of it does. "
            "Check your own collation, and whether the machine runs out of memory."
        )


def make_isolated(make: Callable[[Rows, Keys], Made], rows: Rows, keys: Keys, *, allowed: int = 0) -> Made:
    """Calls `make`, but reports a row that would crash this process as bad, and makes a sound one instead.

    Raises `EveryRowCrashes` if so, and `RowFailure` if many do and that is more than are `allowed`.
    """
    places, most = np.arange(len(rows)), max(_MANY_ROWS, allowed)
    search = _crashing_places(lambda subset: make(rows.take(subset), keys[subset]), places)
    crashing = list(islice(search, most + 1))
    if len(crashing) > most:
        raise RowFailure(crashing[0], "Making a sample", CRASHES)
    if len(crashing) == len(rows):
        raise EveryRowCrashes
    places[crashing] = np.delete(places, crashing)[0]
    made = make(rows.take(places), keys[places])
    return Made(made.arrays, made.bad | dict.fromkeys(crashing, CRASHES))


def check_static_transforms(samples: Samples, rows: Rows) -> None:
    """Raises `RowFailure` for the first row on which `samples.static` would crash this process."""
    for place in _crashing_places(lambda subset: samples.static(rows.take(subset)), np.arange(len(rows))):
        raise RowFailure(place, "The snapshot", f"{CRASHES}. Leave it out with data.filter")


def _crashing_places(attempt: Callable[[np.ndarray], object], places: np.ndarray) -> Iterator[int]:
    """Yields the places at which `attempt` kills a forked child even when they are tried alone, by bisection.

    An exception is not a crash. Nor is a hang, since a forked child may inherit a lock that another thread held.
    """
    code = exit_code_in_child(lambda: attempt(places))
    if code in (0, -signal.SIGALRM):
        return
    if len(places) > 1:
        for half in np.array_split(places, 2):
            yield from _crashing_places(attempt, half)
    elif code == -signal.SIGKILL:  # how Linux ends a process when memory runs out, which is no fault of a row's
        raise MemoryError
    else:
        yield int(places[0])
