"""Waits for a ticket, and says what a long wait is for instead of hanging in silence."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from headrace.errors import HeadraceError

log = logging.getLogger("headrace")
Result = TypeVar("Result")

POOL_START_SECONDS = 120  # what a start or restart of Ray's pool may take, however short the timeout
_NOTICE_SECONDS = 90


def wait_for(
    coming: Future[Result],
    who: str,
    what: str,
    *,
    timeout_seconds: float,
    cause: Callable[[], str],
    meanwhile: Callable[[], object],
    is_starting: Callable[[], bool] = lambda: False,
) -> Result:
    """Returns the result of `coming`, calling `meanwhile` about once a second until then.

    A long wait is logged as "`who` has waited for `what`", with its `cause`, and one that passes the timeout raises.
    While the engine `is_starting`, the wait may go on to `POOL_START_SECONDS`.
    """
    began, notice_at = time.monotonic(), _NOTICE_SECONDS
    while not wait([coming], min(1, timeout_seconds)).done and not coming.cancelled():
        meanwhile()
        waited = time.monotonic() - began
        timed_out = waited >= timeout_seconds and (waited >= POOL_START_SECONDS or not is_starting())
        if timed_out or waited >= notice_at:
            message = f"{who} has waited {waited:.0f} s for {what}: {cause()}."
            if timed_out:
                way_out = f"If that is to be expected, raise loader.timeout_seconds={timeout_seconds:g}."
                raise HeadraceError(f"{message} {way_out}")
            log.warning(message)
            notice_at += _NOTICE_SECONDS
    return coming.result()
