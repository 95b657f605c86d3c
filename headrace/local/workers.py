"""Pools that run a function on pieces of work: on threads, or in forked processes that are replaced if they die.

Workers are forked, as those of Torch's DataLoader are. So they start at once, share the parent's imports, and can run
a function from a notebook or from a script with no `__main__` guard.
"""

import itertools
import logging
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from io import FileIO
from typing import Any, NoReturn

from headrace import forks
from headrace.background import Pool, in_background
from headrace.batching.crash_isolation import check_retries
from headrace.batching.engine import Work
from headrace.errors import HeadraceError
from headrace.handles import not_inherited
from headrace.local.channel import Channel
from headrace.local.row_store import HostGone
from headrace.local.shared_arrays import Borrower, Lender, Packed
from headrace.samples import buffers, stage_clock
from headrace.samples.child import unshare_file_offsets
from headrace.samples.threads import limit_library_threads

log = logging.getLogger("headrace")

_ORPHAN_CHECK_SECONDS = 0.25


class ThreadWorkers:
    """Runs work on threads of this process. `make_work` is called once on each."""

    def __init__(self, make_work: Callable[[], Work], count: int) -> None:
        self._make_work, self._own = make_work, threading.local()
        self._threads = Pool(count, "headrace-worker")

    def submit(self, piece: Any, name: str) -> Future[Any]:
        """`name` is what an error calls the piece."""
        return self._threads.submit(self._run, piece, name)

    def _run(self, piece: Any, name: str) -> Any:
        with forks.working():
            if not hasattr(self._own, "work"):
                self._own.work = self._make_work()
            return self._own.work(piece, False)

    def close(self) -> None:
        """Drops the waiting pieces. Each thread ends after the piece in hand, or as soon as that waits for storage."""
        self._threads.close()


class ProcessWorkers(ThreadWorkers):
    """Has each thread hand its work to a forked process. `make_work` is called once in each of those."""

    def __init__(self, make_work: Callable[[], Work], count: int) -> None:
        with forks.paused():
            self._processes = [_Process(make_work) for _ in range(count)]
        self._idle = deque(self._processes)
        super().__init__(make_work, count)

    def _run(self, piece: Any, name: str) -> Any:
        process = self._idle.popleft()  # there are as many as threads
        try:
            return process.run(piece, name)
        finally:
            self._idle.append(process)

    def close(self) -> None:
        super().close()
        for process in self._processes:
            process.close()


class SeparateWorkers:
    """Gives each piece to the worker whose number is its `worker`, so that a worker can be told what it gets next."""

    def __init__(self, kind: type[ThreadWorkers], make_work: Callable[[], Work], count: int) -> None:
        self._workers = [kind(make_work, 1) for _ in range(count)]

    def submit(self, piece: Any, name: str) -> Future[Any]:
        return self._workers[piece.worker].submit(piece, name)

    def close(self) -> None:
        for worker in self._workers:
            worker.close()


class _Process:
    """One worker process, seen from its parent."""

    def __init__(self, make_work: Callable[[], Work]) -> None:
        self._make_work = make_work
        self._life = threading.RLock()
        self._pid, self._is_closed = 0, False
        self._start()

    def _start(self) -> None:
        """Call it within `forks.paused`, or another thread's child could also inherit our child's end of the socket."""
        ours, theirs = socket.socketpair()
        self._channel, parent = Channel(not_inherited(ours)), os.getpid()
        self._borrower = Borrower()
        for stream in (sys.stdout, sys.stderr):  # or the child would print what they hold a second time
            with suppress(AttributeError, ValueError):
                stream.flush()
        self._pid = forks.fork()
        if not self._pid:
            _be_worker(self._make_work, Channel(theirs), parent)
        theirs.close()

    def run(self, piece: Any, name: str) -> Any:
        for retries in itertools.count():
            check_retries(retries, name)
            channel, borrower = self._channel, self._borrower
            try:
                channel.send((piece, retries > 0, borrower.give_back()))
                packed = channel.receive()
                with forks.working():
                    result = borrower.unpack(packed, channel.receive_files(len(packed.new_blocks)))
                break
            except ConnectionError:
                self._replace()
        if isinstance(result, Exception):
            raise result
        return result

    def _replace(self) -> None:
        with self._life:
            if self._is_closed:
                raise CancelledError
            self._end()
            log.warning("A worker died, and has been replaced.")
            with forks.paused():
                self._start()

    def _end(self) -> None:
        with suppress(ProcessLookupError, ChildProcessError):  # the user's script may reap every child itself
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)

    def close(self) -> None:
        with self._life:
            if not self._is_closed:
                self._is_closed = True
                self._end()
                self._channel.hang_up()
                self._borrower = Borrower()  # which lets go of every block that no batch is in


def _be_worker(make_work: Callable[[], Work], channel: Channel, parent: int) -> NoReturn:
    """The whole life of a forked worker. It never returns into the code that forked it."""
    try:
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGINT, signal.SIGTERM):  # sent to the whole group; the parent decides when we end
            signal.signal(number, signal.SIG_IGN)
        in_background(_exit_when_orphaned, parent)
        unshare_file_offsets()
        limit_library_threads(1)
        buffers.keep_freed_memory()
        stage_clock.collect()  # discards what the parent had timed
        lender = Lender()
        buffers.allocate_with(lender.allocate)
        work = make_work()
        while True:
            piece, isolate_crashes, returned = channel.receive()
            lender.take_back(returned)
            packed, files = _attempt(work, piece, isolate_crashes, lender)
            channel.send(packed)
            channel.send_files(files)
    finally:
        os._exit(1)


def _exit_when_orphaned(parent: int) -> NoReturn:
    while os.getppid() == parent:
        time.sleep(_ORPHAN_CHECK_SECONDS)
    os._exit(1)


def _attempt(work: Work, piece: Any, isolate_crashes: bool, lender: Lender) -> tuple[Packed, list[FileIO]]:
    """Returns the result or the error, packed for the parent."""
    try:
        result = work(piece, isolate_crashes)
        with stage_clock.timing("transfer"):  # reported with the next ticket
            return lender.pack(result)
    except (HeadraceError, HostGone) as error:
        return lender.pack(error)
    except Exception:
        return lender.pack(RuntimeError(f"A worker failed on {piece}:\n{traceback.format_exc()}"))
