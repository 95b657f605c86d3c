"""Reads the files on remote storage that cells name, and keeps them in the disk cache.

A file's entry has its start, which is all of a small file, with its version and the time at which the storage last
confirmed that. So each run asks for a file once on each machine, and gets its content only if that has changed.
"""

import os
import struct
import time
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

from headrace.lake.disk_cache import Entry
from headrace.lake.s3.objects import Objects, Start
from headrace.lake.storage import Stat, Storage
from headrace.urls import redact_url

HEAD_BYTES = 16
LARGE_BYTES = 16 * 2**20  # a larger file is read only after its first bytes have passed

_FILE = struct.Struct("<QI")  # follows the start and the version: the file's size, and the version's length
_CHECK = struct.Struct("<d8s")  # ends an entry: when the version was asked for, and a digest of the client's options


def start_of(
    storage: Storage, url: str, known: Start | None = None, *, whole_bytes: int = LARGE_BYTES, most_bytes: int
) -> Start | None:
    """A file's start on any storage, or `known` if that is of its present version. None for a folder or no content.

    Nothing is read of a file that has more than `most_bytes`.
    """
    if not (stat := storage.stat(url)) or not stat.size:
        return None
    if known and known.stat == stat:
        return known
    if stat.size > most_bytes:
        return Start(stat, b"")
    return Start(stat, storage.read(url, 0, stat.size if stat.size <= whole_bytes else HEAD_BYTES))


class RemoteFiles:
    """It trusts the versions that were confirmed after it was made, or after it came to this process in a pickle."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self._objects = storage, Objects(storage.call)
        # With other options, the same URL may be another file, or one that the user may not read.
        client = [storage.options, storage.s3_options.get("endpoint_url"), os.environ.get("AWS_PROFILE")]
        self._client = sha256(repr(client).encode()).digest()[:8]
        self.check_again()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.check_again()  # by this machine's clock

    def check_again(self) -> None:
        self._trusts_since = time.time()

    def start_of(self, url: str, most_bytes: int) -> tuple[Start | None, Entry | None]:
        """A file's start, and the entry to `keep` for it if that is new. Raises FileNotFoundError."""
        cache, key = self._storage.cache, f"named file {url}"
        known, is_trusted = self._cached(key)
        if is_trusted:
            return known, None
        check = _CHECK.pack(time.time(), self._client)
        start = self._objects.start_of(url, whole_bytes=LARGE_BYTES, head_bytes=HEAD_BYTES, known=known)
        start = start or start_of(self._storage, url, known, most_bytes=most_bytes)
        if known and start and start.stat == known.stat:
            cache.replace_end(_entry(key, known, check))
            return known, None
        if known:
            cache.remove(key)
        is_sound = start and len(start.content) == (start.stat.size if start.stat.size <= LARGE_BYTES else HEAD_BYTES)
        return start, _entry(key, start, check) if start and is_sound and start.stat.version else None

    def _cached(self, key: str) -> tuple[Start | None, bool]:
        if not (entry := self._storage.cache.get(key, with_arrow=False)):
            return None, False
        end = len(entry) - _FILE.size - _CHECK.size
        (size, length), (asked_at, client) = _FILE.unpack_from(entry, end), _CHECK.unpack(entry[-_CHECK.size :])
        start = Start(Stat(size, str(entry[end - length : end], "utf-8")), entry[: end - length])
        return start, client == self._client and self._trusts_since <= asked_at <= time.time()

    def keep(self, entries: Sequence[Entry]) -> None:
        self._storage.cache.put_all(entries)

    def whole(self, url: str, stat: Stat) -> bytes | memoryview:
        """A large file, which has an entry of its own."""
        cache, key = self._storage.cache, f"{redact_url(url)} {stat}"
        if stat.version and (cached := cache.get(key, with_arrow=False)):
            return cached
        content = self._storage.read(url, 0, stat.size)
        if stat.version and len(content) == stat.size:
            cache.put(key, content)
        return content


def _entry(key: str, start: Start, check: bytes) -> Entry:
    version = start.stat.version.encode()
    return Entry(key, [start.content, version + _FILE.pack(start.stat.size, len(version)) + check])
