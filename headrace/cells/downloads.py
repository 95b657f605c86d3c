"""Fetches the files that cells name on many threads: first those that are needed, and then those that will be."""

import os
import threading
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from headrace import forks
from headrace.background import helper_daemon, is_pool_closed
from headrace.cells.paths import Fetched, LargeFile, NamedFiles
from headrace.errors import BadRow

AHEAD_BYTES = 64 * 2**20  # of the files that one worker holds, or is fetching, before they are needed
_THREADS_FOR_EACH = 2  # of `storage.threads`, which are meant for row groups; a small file's thread mostly waits
_IDLE_SECONDS, _LOOK_SECONDS = 1.0, 0.1

Key = tuple[str, str]  # `NamedFiles.rules` and a path, so that two fields which read a file alike share it

_serving: ContextVar[tuple["Downloads", Hashable] | None] = ContextVar("serving", default=None)


def _stop_serving() -> None:
    """A forked child has none of the threads."""
    _serving.set(None)


os.register_at_fork(after_in_child=_stop_serving)


def fetch(files: NamedFiles, paths: Sequence[str]) -> list[memoryview | BadRow]:
    """Each path's file, or why it has none. Any `Downloads` that is `serving` this thread may have them already."""
    if serving := _serving.get():
        return serving[0].take(serving[1], files, paths)
    downloads = Downloads(idle_seconds=0)
    found = downloads.take(None, files, paths)
    downloads.join()
    return found


@dataclass(eq=False, slots=True)
class _File:
    files: NamedFiles
    path: str
    uses: int = 0  # that are still to come; at 0 it is dropped
    is_needed: bool = False  # now
    is_running: bool = False
    large: LargeFile | None = None
    outcome: Fetched | BaseException | None = None
    held_bytes: int = 0


class Downloads:
    """One worker's files. Any thread may `expect` some, and one at a time may `take` them.

    A file is held until it has been taken as often as it was expected. So is the error that fetching it raised. If the
    worker's `Pool` is closed, no more files are begun.
    """

    def __init__(self, *, idle_seconds: float = _IDLE_SECONDS) -> None:
        self._lock, self._idle_seconds = threading.Lock(), idle_seconds
        self._has_work, self._has_arrived = threading.Condition(self._lock), threading.Condition(self._lock)
        self._files: dict[Key, _File] = {}
        self._expected: dict[Hashable, Counter[Key]] = {}  # by piece of work
        self._needed, self._ahead = deque[_File](), deque[_File]()  # either may still list a file that has been begun
        self._awaited: _File | None = None
        self._threads: list[threading.Thread] = []
        self._most_threads = self._live_threads = self._running = self._held_bytes = 0
        self._usual_bytes = 0.0  # what a file that is being fetched is taken to need

    def expect(self, work: Hashable, named: Iterable[tuple[NamedFiles, Sequence[str]]]) -> None:
        """Begins to fetch the files of a piece of work, after those that were expected before."""
        with self._lock:
            expected = self._expected.setdefault(work, Counter())
            for files, paths in named:
                expected.update((files.rules, path) for path in paths)
                self._ahead.extend(self._use(files, path) for path in paths)
            self._wake()

    @contextmanager
    def serving(self, work: Hashable) -> Iterator[None]:
        """Serves this thread's calls of `fetch`, and then drops what the work has left."""
        token = _serving.set((self, work))
        try:
            yield
        finally:
            _serving.reset(token)
            with self._lock:
                self._release(self._expected.pop(work, Counter()).elements())

    def take(self, work: Hashable, files: NamedFiles, paths: Sequence[str]) -> list[memoryview | BadRow]:
        """As `fetch`. Of the errors that these files have met, it raises the first."""
        keys = [(files.rules, path) for path in paths]
        with self._lock:
            wanted, expected = [self._use(files, path) for path in paths], self._expected.get(work, Counter())
            for key, file in zip(keys, wanted, strict=True):
                file.is_needed = True
                if expected[key]:
                    expected[key], file.uses = expected[key] - 1, file.uses - 1
            self._needed.extend(filter(_is_waiting, wanted))
            self._wake()
        try:
            with forks.waiting():
                fetched = list(map(self._outcome, wanted))
            files.keep(fetched)  # before they are dropped, so that a later row finds each here or there
            return [own.cell for own in fetched]
        finally:
            with self._lock:
                self._release(keys)

    def join(self) -> None:
        for thread in self._threads:
            thread.join()

    def _use(self, files: NamedFiles, path: str) -> _File:
        if not (file := self._files.get(key := (files.rules, path))):
            file = self._files[key] = _File(files, path)
            self._most_threads = _THREADS_FOR_EACH * files.storage.threads
        file.uses += 1
        return file

    def _release(self, keys: Iterable[Key]) -> None:
        for key in keys:
            file = self._files[key]
            file.uses -= 1
            if not file.uses:
                del self._files[key]
                self._hold(file, 0)
                file.outcome = None
        self._wake()

    def _hold(self, file: _File, size: int) -> None:
        self._held_bytes += size - file.held_bytes
        file.held_bytes = size

    def _outcome(self, file: _File) -> Fetched:
        with self._lock:
            while file.outcome is None:
                if is_pool_closed():
                    raise CancelledError
                self._awaited = file
                self._has_arrived.wait(_LOOK_SECONDS)
        if isinstance(file.outcome, BaseException):
            raise file.outcome
        return file.outcome

    def _wake(self) -> None:
        """Has a thread look for work for each file that may be begun."""
        waiting = len(self._needed) + (len(self._ahead) if self._has_room() else 0)
        self._has_work.notify(waiting)
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        while self._live_threads < min(self._most_threads, self._running + waiting):
            self._threads.append(helper_daemon(self._work, "headrace-files"))
            self._live_threads += 1

    def _has_room(self, size: float = 0) -> bool:
        return self._held_bytes + self._running * self._usual_bytes + size < AHEAD_BYTES

    def _next(self) -> _File | None:
        """Begins the file that is needed soonest, if there is room for it."""
        while not is_pool_closed() and (queue := self._needed or self._ahead):
            file = queue[0]
            if _is_waiting(file):
                if not file.is_needed and not self._has_room(file.large.size if file.large else self._usual_bytes):
                    return None
                file.is_running, self._running = True, self._running + 1
                self._hold(file, file.large.size if file.large else 0)
                return queue.popleft()
            queue.popleft()
        return None

    def _work(self) -> None:
        while True:
            with self._lock:
                if not (file := self._has_work.wait_for(self._next, self._idle_seconds)):
                    self._live_threads -= 1
                    return
            self._run(file)

    def _run(self, file: _File) -> None:
        outcome: Fetched | LargeFile | BaseException
        try:
            with forks.working():
                outcome = file.large.read() if file.large else file.files.fetch(file.path)
        except BaseException as error:
            outcome = error
        with self._lock:
            file.is_running, self._running = False, self._running - 1
            if not file.uses:
                return
            if isinstance(outcome, LargeFile):  # it takes its turn again, now that its size is known
                file.large = outcome
                (self._needed if file.is_needed else self._ahead).appendleft(file)
                return
            size = len(outcome.cell) if isinstance(outcome, Fetched) and isinstance(outcome.cell, memoryview) else 0
            file.outcome, self._usual_bytes = outcome, max(0 if file.large else size, 0.95 * self._usual_bytes)
            self._hold(file, size)
            if file is self._awaited:
                self._has_arrived.notify()


def _is_waiting(file: _File) -> bool:
    return bool(file.uses) and not file.is_running and file.outcome is None
