"""Keeps a second job out of a folder that the first is writing.

On disk that is a file lock, which ends with its process. Other storage has only files, so there the holder rewrites a
*lease* every few seconds, and another job takes over once that has stopped. Leases are numbered, and each is created by
a write that fails if it exists, so of two jobs that take over at once only one succeeds.
"""

import errno
import json
import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import filelock
import psutil

from headrace.background import in_background
from headrace.errors import HeadraceError
from headrace.lake.storage import OBJECT_STORES, Storage
from headrace.urls import scheme

log = logging.getLogger("headrace")

Check = Callable[[], None]  # raises if the lock has been lost

_NAME = ".lock"
RENEW_SECONDS, EXPIRY_SECONDS = 5.0, 45.0


def is_own(name: str) -> bool:
    """Return whether a path under a locked folder belongs to the lock."""
    return name.partition("/")[0] == _NAME


def locked(storage: Storage, folder: str, subject: str, *, wait: bool = False) -> AbstractContextManager[Check]:
    """Hold the folder's lock. If another job has it, wait or else raise. `subject` is what messages call the folder."""

    @cache  # so that it is said once
    def when_busy() -> None:
        if not wait:
            raise HeadraceError(f"{subject} is in use by another run. Wait for it, or give another.")
        log.info(f"Waiting for another job to finish with {subject}")

    if scheme(folder) == "file":
        return _on_disk(storage, folder, subject, when_busy)
    return _Lease(storage, f"{folder}/{_NAME}", subject, when_busy)


@contextmanager
def _on_disk(storage: Storage, folder: str, subject: str, when_busy: Callable[[], None]) -> Iterator[Check]:
    """A folder that was made just for the lock, and has stayed empty, is removed again."""
    lock = filelock.FileLock(f"{folder}/{_NAME}")
    made = [path for path in (Path(folder), *Path(folder).parents) if not path.exists()]
    while not lock.is_locked:
        try:
            storage.make_folder(Path(folder))
            lock.acquire(timeout=2)
        except filelock.Timeout:
            when_busy()
        except OSError as error:
            raise HeadraceError(f"{subject} cannot be written: {error}. Give another.") from None
    try:
        yield lambda: None
    finally:
        with suppress(OSError):
            if made and os.listdir(folder) == [_NAME]:  # noqa: PTH208
                Path(lock.lock_file).unlink()
                for path in made:
                    path.rmdir()
        lock.release()


class _Lease(AbstractContextManager[Check]):
    def __init__(
        self, storage: Storage, folder: str, subject: str, when_busy: Callable[[], None] = lambda: None
    ) -> None:
        self._storage, self._folder, self._subject, self._when_busy = storage, folder, subject, when_busy
        self._id, self._is_lost, self._is_over = uuid.uuid4().hex, False, threading.Event()

    def __enter__(self) -> Check:
        try:
            self._renewing = in_background(self._renew, self._take())
        except FileNotFoundError:
            raise HeadraceError(f"{self._subject} is in a bucket that does not exist. Create it first.") from None
        return self._check

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        with suppress(HeadraceError, TimeoutError):  # it then expires
            self._renewing.result(RENEW_SECONDS)

    def _content(self) -> bytes:
        holder = {"version": 1, "id": self._id, "renewed": time.time(), "machine": _machine(), "pid": os.getpid()}
        return json.dumps(holder).encode()

    def _numbers(self) -> list[int]:
        return sorted(int(name) for name in self._storage.walk(self._folder) if name.isdecimal())

    def _read(self, number: int) -> dict[str, Any] | None:
        try:
            return dict(json.loads(self._storage.read(f"{self._folder}/{number}")))
        except FileNotFoundError:
            return None
        except (ValueError, TypeError):
            return {}

    def _is_ours(self, number: int) -> bool:
        return (self._read(number) or {}).get("id") == self._id

    def _take(self) -> int:
        """Create the next lease once the last has ended, remove the earlier ones, and return its number."""
        while True:
            earlier = self._numbers()
            number = max(earlier, default=-1) + 1
            if not earlier or self._has_ended(number - 1):
                self._create(number)
                if self._is_ours(number):  # also after a retry of a write that had succeeded
                    for each in earlier:
                        self._storage.remove(f"{self._folder}/{each}")
                    return number

    def _has_ended(self, number: int) -> bool:
        """Watch a lease, by this machine's clock. Returns False if it is renewed or given up meanwhile."""
        if (holder := self._read(number)) is None:
            return False
        if holder.get("machine") == _machine() and not _is_running(holder["pid"]):
            return True
        began, has_said = time.monotonic(), False
        while time.monotonic() < began + EXPIRY_SECONDS:
            time.sleep(RENEW_SECONDS / 5)
            if (now := self._read(number)) != holder:
                if now is not None:
                    self._when_busy()
                return False
            if not has_said and time.monotonic() > began + 2 * RENEW_SECONDS:
                log.info(f"{self._subject} is locked by a job that seems to have died. Waiting for that to expire.")
                has_said = True
        return True

    def _create(self, number: int) -> None:
        """Write a lease unless it exists."""
        self._storage.call(f"{self._folder}/{number}", self._write_if_absent)

    def _write_if_absent(self, fs: Any, path: str) -> None:
        if scheme(self._folder) not in OBJECT_STORES:
            fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        try:
            fs.pipe_file(path, self._content(), mode="create")
        except OSError as error:
            # Only AWS words the refusal so that s3fs raises FileExistsError.
            if isinstance(error, FileExistsError) or fs.exists(path):
                return
            if error.errno != errno.ENOSYS:
                raise
            fs.pipe_file(path, self._content())  # a server without conditional writes

    def _renew(self, number: int) -> None:
        url = f"{self._folder}/{number}"
        while not self._is_over.wait(RENEW_SECONDS):
            with suppress(HeadraceError, OSError):  # in an outage, no other job can take over either
                if self._numbers()[-1:] != [number] or not self._is_ours(number):
                    self._is_lost = True
                    return
                self._storage.call(url, lambda fs, path: fs.pipe_file(path, self._content()))
        if self._is_ours(number):
            self._storage.remove(url)

    def _check(self) -> None:
        if self._is_lost:
            raise HeadraceError(
                f"Another run has taken over {self._subject}, since this one stood still. It ends here."
            )


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _machine() -> str:
    """Return a name for the processes whose ids this one can see. Off Linux, no other process has the same."""
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return uuid.uuid4().hex
