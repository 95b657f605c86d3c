"""A byte-limited cache on a node's disk, shared by its processes and by later jobs."""

import logging
import os
import re
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from io import FileIO
from itertools import accumulate, islice
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from filelock import FileLock
from zlib_ng import zlib_ng

log = logging.getLogger("headrace")

_CACHE_FILE = re.compile(r"([0-9a-f]{64})\.(entry|(\w+\.)?draft)")
_CHECKSUM_BYTES = 4
_RECOUNT_SECONDS = 60
_RECOUNT_SECONDS_AN_ENTRY = 0.004  # so that recounting a full cache of many files takes under 1% of the time
_TALLY_BYTES = 64
_LOCK_SECONDS = 30

_queue = threading.Lock()  # see `DiskCache._locked`


def _renew_queue() -> None:
    """A forked child lacks the thread that may have held it."""
    global _queue
    _queue = threading.Lock()


os.register_at_fork(after_in_child=_renew_queue)


class Entry(NamedTuple):
    key: str
    parts: Sequence[bytes | memoryview]  # of its content

    @property
    def size(self) -> int:
        """Of its file."""
        return sum(map(len, self.parts)) + _CHECKSUM_BYTES


class DiskCache:
    """Stores bytes by key. An entry is a file named by its key's hash, written atomically and ending in a checksum.

    To make room it deletes entries that have not been used since this job began, oldest first. Once it is full of the
    job's own entries it takes no more: every epoch reads all of them, so swapping one for another gains nothing. Any
    failure of the disk is a miss.
    """

    def __init__(self, parent: Path, limit_bytes: int) -> None:
        self._parent, self._limit_bytes = parent, limit_bytes
        self._job_began = time.time()
        self._warned = False

    @property
    def folder(self) -> Path:
        """The entries' folder: hidden, so that no listing takes it for data, and per user, so nobody is locked out."""
        return self._parent / f".headrace-v1-{os.getuid()}"

    def _path(self, key: str) -> Path:
        return self.folder / f"{sha256(key.encode(errors='surrogatepass')).hexdigest()}.entry"

    def has(self, key: str) -> bool:
        return bool(self._limit_bytes) and os.access(self._path(key), os.F_OK)

    def get(self, key: str, *, with_arrow: bool = True) -> memoryview | None:
        """Return an entry and mark it as used, or return None on a miss. A damaged entry is deleted.

        Unlike Python, Arrow reuses the memory of large reads, but a daemon thread must stay out of it.
        """
        if not self._limit_bytes:
            return None
        path = self._path(key)
        with suppress(OSError):
            entry = memoryview(_read_with_arrow(path) if with_arrow else _read(path)).cast("B")
            with suppress(OSError):
                os.utime(path, (time.time(),) * 2)
            content = entry[:-_CHECKSUM_BYTES]
            if len(content) and entry[-_CHECKSUM_BYTES:] == _checksum([content]):  # four zeros would pass as empty
                return content
            path.unlink()
        return None

    def put(self, key: str, content: bytes | memoryview) -> None:
        """Store an entry, unless the key has one or there is no room."""
        self.put_all([Entry(key, [content])])

    def put_all(self, entries: Sequence[Entry]) -> None:
        """As `put` for each. Only the claim of their room takes the lock, and only once."""
        by_path = {self._path(entry.key): entry for entry in entries if entry.size <= self._limit_bytes}
        drafts: dict[Path, Path] = {}
        try:
            try:
                if by_path:
                    self._claim(by_path, drafts)
                for path, draft in list(drafts.items()):
                    with draft.open("r+b") as file:
                        file.writelines([*by_path[path].parts, _checksum(by_path[path].parts)])
                    os.utime(draft, (time.time(),) * 2)  # the file system's own clock lags by a tick
                    draft.replace(path)
                    del drafts[path]
            except BaseException:
                for draft in drafts.values():
                    draft.unlink(missing_ok=True)
                raise
        except OSError as error:
            if not self._warned:
                log.warning(f"Cannot write to cache.dir={self._parent} ({error}); going on without it.")
            self._warned = True

    def replace_end(self, entry: Entry) -> None:
        """Write the last part of a stored entry anew, in place. Should that cross another write, the entry is lost."""
        end = bytes(entry.parts[-1]) + _checksum(entry.parts)
        with suppress(OSError), FileIO(self._path(entry.key), "r+") as file:
            os.pwrite(file.fileno(), end, entry.size - len(end))

    def remove(self, key: str) -> None:
        """Its bytes stay in the tally until the next recount."""
        with suppress(OSError):
            self._path(key).unlink()

    def _claim(self, entries: dict[Path, Entry], drafts: dict[Path, Path]) -> None:
        """Add to `drafts` one for each new entry that has room. It has its full size, so that a recount sees that."""
        suffix = f".{uuid.uuid4().hex}.draft"
        with self._locked():
            new = {path: entry.size for path, entry in entries.items() if not os.access(path, os.F_OK)}
            for path in islice(new, self._reserve(list(new.values())) if new else 0):
                drafts[path] = path.with_suffix(suffix)
                with FileIO(drafts[path], "w", opener=_open_private) as file:
                    file.truncate(new[path])

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold the folder's lock. A file lock can only be polled, so this process's threads queue for it asleep."""
        if not (queue := _queue).acquire(timeout=_LOCK_SECONDS):
            raise TimeoutError(f"{self.folder / 'lock'} stays locked")
        try:
            if not (folder := self.folder).is_dir():
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(folder / "lock").acquire(timeout=_LOCK_SECONDS, poll_interval=0.001):
                yield
        finally:
            queue.release()

    def entries(self) -> list[tuple[Path, os.stat_result]]:
        """Each entry and draft. Its time of change is that of its last use."""
        entries = {}
        for listed in self.folder.iterdir() if self.folder.is_dir() else ():
            if match := _CACHE_FILE.fullmatch(listed.name):
                for path in (listed, self.folder / f"{match[1]}.entry"):  # a draft may just have become an entry
                    with suppress(FileNotFoundError):
                        entries[path] = path.lstat()
                        break
        return list(entries.items())

    def prune(self, unused_since: float) -> int:
        """Delete the entries that have not been used since then, and return their bytes. A job may be running."""
        if not self.folder.is_dir():
            return 0
        with self._locked():
            old = [(path, stat) for path, stat in self.entries() if stat.st_mtime < unused_since]
            for path, _ in old:
                path.unlink(missing_ok=True)
            (self.folder / "used-bytes").unlink(missing_ok=True)  # the next writer counts again
        return sum(stat.st_size for _, stat in old)

    def _reserve(self, sizes: Sequence[int]) -> int:
        """Add to the shared tally of used bytes the first sizes that fit, and return how many. Needs the file lock.

        The tally grows before the write, so a killed writer leaves it too high until the next recount. After it
        stands a note from the last job that found no room: when that job began, and when a recount is next due. It has
        deleted all that a job which began no later could, so one process's recount serves for all of those.
        """
        size = sum(sizes)
        with open(self.folder / "used-bytes", "r+b", buffering=0, opener=_open_private) as tally:
            record = tally.read(2 * _TALLY_BYTES)
            try:
                used = int(record[:_TALLY_BYTES])
                began, due_at = map(float, record[_TALLY_BYTES:].split() or (0, 0))
                is_due = used + size > self._limit_bytes and (began < self._job_began or time.time() > due_at)
            except ValueError:
                used, began, due_at, is_due = 0, 0, 0, True
            if is_due:
                used, count = self._make_room(size)
                if used + size > self._limit_bytes:
                    began = self._job_began
                    due_at = time.time() + max(_RECOUNT_SECONDS, count * _RECOUNT_SECONDS_AN_ENTRY)
            totals = [total for total in accumulate(sizes) if used + total <= self._limit_bytes]
            fields = used + max(totals, default=0), f"{began!r} {due_at!r}"
            os.pwrite(tally.fileno(), "".join(f"{field:<{_TALLY_BYTES}}" for field in fields).encode(), 0)
        return len(totals)

    def _make_room(self, size: int) -> tuple[int, int]:
        """Recount the files and return the bytes in use, and how many files it has looked at.

        If `size` does not fit, first delete old entries until it does with a tenth of the limit to spare, or none is
        left.
        """
        entries = self.entries()
        used = sum(stat.st_size for _, stat in entries)
        if used + size <= self._limit_bytes:
            return used, len(entries)
        for path, stat in sorted(entries, key=lambda entry: entry[1].st_mtime):
            if stat.st_mtime >= self._job_began or used + size <= 0.9 * self._limit_bytes:
                break
            path.unlink(missing_ok=True)
            used -= stat.st_size
        return used, len(entries)


def _read_with_arrow(path: Path) -> pa.Buffer:
    with pa.OSFile(os.fsencode(path)) as file:
        return file.read_buffer()


def _read(path: Path) -> bytes:
    """With as few system calls as will do, since threads hand over the GIL at each."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        size = os.fstat(descriptor).st_size
        content = os.read(descriptor, size)
        while len(content) < size and (more := os.read(descriptor, size - len(content))):  # one read gives under 2 GiB
            content += more
        return content
    finally:
        os.close(descriptor)


def _open_private(path: str, _: int) -> int:
    """Open a file to read and write, and create it if it is missing. The folder may have been there, with any mode.

    It is never truncated, since ext4 would then flush it on closing, which takes milliseconds.
    """
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


def _checksum(parts: Sequence[bytes | memoryview]) -> bytes:
    checksum = 0
    for part in parts:
        checksum = zlib_ng.crc32(part, checksum)
    return checksum.to_bytes(_CHECKSUM_BYTES)
