"""Tries the user's code in a forked child, so that it leaves nothing open in the process that forks the workers."""

import os
import pickle
import signal
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from headrace import forks
from headrace.samples.threads import limit_library_threads

Result = TypeVar("Result")

_SECONDS = 60


class ChildDied(Exception):
    """The child crashed, or ran out of time, before it had a result."""


def exit_code_in_child(function: Callable[[], object], seconds: int = _SECONDS) -> int:
    """Calls a function in a forked child, which ends with 0 even if it raises, and by SIGALRM if it takes too long."""
    with forks.paused():
        child = os.fork()
    if not child:
        for signal_number in (signal.SIGALRM, signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS):
            signal.signal(signal_number, signal.SIG_DFL)
        signal.alarm(seconds)
        with suppress(BaseException):
            function()
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def result_in_child(function: Callable[[], Result], seconds: int = _SECONDS) -> Result:
    """Calls a function in a forked child, and returns its result or raises its error, either of which must pickle."""
    with tempfile.TemporaryFile(buffering=0) as file:

        def call() -> None:
            limit_library_threads(1)  # as in a worker; the parent's pools have no threads here
            try:
                outcome: object = function()
            except Exception as error:
                outcome = error
            file.write(pickle.dumps(outcome))

        code = 0
        with suppress(ChildProcessError):  # the user's script may reap every child itself
            code = exit_code_in_child(call, seconds)
        file.seek(0)
        if code or not (content := file.read()):
            raise ChildDied(f"it takes over {seconds} s" if code == -signal.SIGALRM else "it crashes its process")
    if isinstance(outcome := pickle.loads(content), Exception):
        raise outcome
    return outcome
