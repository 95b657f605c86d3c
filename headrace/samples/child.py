"""Tries the user's code in a forked child, so that it leaves nothing open in the process that forks the workers."""

import fcntl
import logging
import os
import pickle
import signal
import stat
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from headrace import forks
from headrace.samples.threads import limit_library_threads

log = logging.getLogger("headrace")
Result = TypeVar("Result")

_SECONDS, _NOTICE_SECONDS = 60, 90
_NOTICE = f"A trial of your function or transform on a few rows has run for {_NOTICE_SECONDS} s. It is slow or stuck."
_OPEN_FILES = Path("/proc/self/fd")


class ChildDied(Exception):
    """The child crashed, or ran out of time, before it had a result."""


class ChildTimedOut(ChildDied):
    """It ran out of time."""


def unshare_file_offsets() -> None:
    """Opens anew, on Linux, the files that a forked child has inherited for reading. Call it right after the fork.

    All processes would otherwise share one offset in each, so that one's `seek` would move another's `read`.
    """
    for path in list(_OPEN_FILES.iterdir()) if _OPEN_FILES.is_dir() else ():
        with suppress(OSError):  # such as for the listing's own descriptor, which is closed by now
            flags = fcntl.fcntl(number := int(path.name), fcntl.F_GETFL)
            if flags & os.O_ACCMODE == os.O_RDONLY and stat.S_ISREG(os.fstat(number).st_mode):
                offset = os.lseek(number, 0, os.SEEK_CUR)
                with path.open("rb", buffering=0) as own:
                    own.seek(offset)
                    os.dup2(own.fileno(), number, os.get_inheritable(number))


def exit_code_in_child(function: Callable[[], object], seconds: int = _SECONDS) -> int:
    """Calls a function in a forked child, which ends with 0 even if it raises, and by SIGALRM if it takes too long."""
    with forks.paused():
        child = forks.fork()
    if not child:
        for signal_number in (signal.SIGALRM, signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS):
            signal.signal(signal_number, signal.SIG_DFL)
        signal.alarm(seconds)
        with suppress(BaseException):
            unshare_file_offsets()
            function()
        os._exit(0)
    notice = threading.Timer(_NOTICE_SECONDS, log.warning, [_NOTICE])
    notice.daemon = True
    notice.start()
    try:
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    finally:
        notice.cancel()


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
        if code == -signal.SIGALRM:
            raise ChildTimedOut(f"it takes over {seconds} s")
        if code or not (content := file.read()):
            raise ChildDied("it crashes its process")
    if isinstance(outcome := pickle.loads(content), Exception):
        raise outcome
    return outcome
