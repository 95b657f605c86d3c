"""Ends a private cluster's processes when its driver has gone, however that went.

Ray's workers outlive a killed raylet by about a minute, and some outlive `ray.shutdown`. They are found by a variable
that they inherit. Run as a script, this module is the process that waits, so it imports neither Ray nor Headrace.
"""

import atexit
import os
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from functools import cache

import psutil

_MARK = "HEADRACE_PRIVATE_CLUSTER"
_LOOK_SECONDS = 0.5


@cache
def start() -> dict[str, str]:
    """Starts the watch on this process. Returns the variables that the cluster's processes must be started with."""
    mark, driver = uuid.uuid4().hex, os.getpid()
    nowhere = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    watcher = subprocess.Popen([sys.executable, "-P", __file__, str(driver), mark], start_new_session=True, **nowhere)  # type: ignore[call-overload]

    @atexit.register
    def leave_nothing() -> None:
        if os.getpid() == driver:  # and no forked child of it
            if ray := sys.modules.get("ray"):
                ray.shutdown()
            _kill_marked(mark)
            watcher.kill()
            watcher.wait()

    return {_MARK: mark, "SPT_NOENV": "1"}  # or a process that sets its title writes over its variables


def _kill_marked(mark: str) -> None:
    killed = []
    for _ in range(2):  # the first may have started another meanwhile
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.pid != os.getpid() and process.environ().get(_MARK) == mark:
                    process.kill()
                    killed.append(process)
    psutil.wait_procs(killed, timeout=1)


if __name__ == "__main__":
    while os.getppid() == int(sys.argv[1]):
        time.sleep(_LOOK_SECONDS)
    _kill_marked(sys.argv[2])
