"""A byte-limited cache on a node's disk, shared by its processes and by later jobs."""

import logging
import os
import re
import time
import zlib
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from filelock import FileLock

log = logging.getLogger("headrace")

_OWN_FILE = re.compile(r"[0-9a-f]{64}\.(entry|draft)")
_CHECKSUM_BYTES = 4
_RECOUNT_SECONDS = 60


class DiskCache:
    """Entries are files named by the hash of their key, written atomically and closed with a checksum.

    To make room it deletes entries that have not been used since this job began, oldest first. Once it is
    full of the job's own entries it takes no more: every epoch reads all of them, so swapping one for
    another gains nothing. Any failure of the disk is a miss.
    """

    def __init__(self, parent: Path, limit_bytes: int) -> None:
        self._parent, self._limit_bytes = parent, limit_bytes
        self._job_began = time.time()
        self._full_at = 0.0
        self._warned = False

    @property
    def folder(self) -> Path:
        """Hidden, so that no listing takes it for data, and per user, so that nobody is locked out."""
        return self._parent / f".headrace-v1-{os.getuid()}"

    def _path(self, key: str) -> Path:
        return self.folder / f"{sha256(key.encode()).hexdigest()}.entry"

    def get(self, key: str) -> memoryview | None:
        if not self._limit_bytes:
            return None
        path = self._path(key)
        try:
            entry = memoryview(path.read_bytes())
            with suppress(OSError):
                os.utime(path, (time.time(),) * 2)
            content = entry[:-_CHECKSUM_BYTES]
            if entry[-_CHECKSUM_BYTES:] == _checksum(content):
                return content
            path.unlink()
        except OSError:
            pass
        return None

    def put(self, key: str, content: bytes | memoryview) -> None:
        size = len(content) + _CHECKSUM_BYTES
        if size > self._limit_bytes:
            return
        path, checksum = self._path(key), _checksum(content)
        draft = path.with_suffix(".draft")
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(self.folder / "lock", timeout=30):
                if path.exists() or not self._reserve(size):
                    return
                try:
                    with draft.open("wb") as file:
                        file.writelines([content, checksum])
                    os.utime(draft, (time.time(),) * 2)  # the file system's own clock lags by a tick
                    draft.replace(path)
                finally:
                    draft.unlink(missing_ok=True)
        except OSError as error:
            if not self._warned:
                log.warning(f"Cannot write to cache.dir={self._parent} ({error}); going on without it.")
            self._warned = True

    def _reserve(self, size: int) -> bool:
        """Adds to the tally before the write, so a killed writer leaves it too high, until the next recount."""
        tally = self.folder / "used-bytes"
        try:
            used = int(tally.read_text())
        except (FileNotFoundError, ValueError):
            used = self._make_room(size)
        if used + size > self._limit_bytes and time.time() > self._full_at + _RECOUNT_SECONDS:
            used = self._make_room(size)
        fits = used + size <= self._limit_bytes
        tally.write_text(str(used + size * fits))
        return fits

    def _make_room(self, size: int) -> int:
        """Recounts, frees a tenth of the limit beyond `size` if it can, and returns the bytes in use."""
        own = [(path, path.stat()) for path in self.folder.iterdir() if _OWN_FILE.fullmatch(path.name)]
        used = sum(stat.st_size for _, stat in own)
        if used + size <= self._limit_bytes:
            return used
        for path, stat in sorted(own, key=lambda entry: entry[1].st_mtime):
            if stat.st_mtime >= self._job_began or used + size <= 0.9 * self._limit_bytes:
                break
            path.unlink(missing_ok=True)
            used -= stat.st_size
        if used + size > self._limit_bytes:
            self._full_at = time.time()
        return used


def _checksum(content: bytes | memoryview) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES)
