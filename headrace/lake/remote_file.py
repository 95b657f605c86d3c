"""A remote file as Arrow's parquet reader sees it."""

import io
from collections.abc import Iterable
from itertools import pairwise

import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.lake.storage import Stat, Storage
from headrace.urls import redact_url


class RemoteFile(io.RawIOBase):
    """Each read is one byte range, from the disk cache or from storage. `identity` begins its key in the cache.

    After the reads, check the file's version if it `may_have_changed`, and only then call `keep_fetched`.
    """

    def __init__(self, storage: Storage, url: str, listed: Stat, identity: str) -> None:
        self._storage, self._url, self._listed, self._identity = storage, url, listed, identity
        self._position = 0
        self._ends: dict[int, int] = {}  # of the expected ranges, by their starts
        self._fetched: dict[str, memoryview] = {}  # the ranges that came from storage, by cache key
        self.may_have_changed = False

    def expect(self, ranges: Iterable[range]) -> None:
        """Name the ranges that will be read, so that one request can fetch those that lie end to end."""
        self._ends = {each.start: each.stop for each in ranges if each.start < each.stop <= self._listed.size}

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._listed.size)[whence]
        return self._position

    def read_buffer(self, count: int) -> pa.Buffer:
        start = self._position
        self._position = end = min(start + count, self._listed.size)
        if end <= start:
            return pa.py_buffer(b"")
        key = self._key(start, end)
        if (content := self._fetched.get(key) or self._storage.cache.get(key)) is None:
            content = self._fetch(start, end)
        return pa.py_buffer(content)

    def read(self, size: int = -1) -> bytes:
        return self.read_buffer(size).to_pybytes()

    def keep_fetched(self) -> None:
        """Offer the disk cache what came from storage, unless the file has no version to tell a rewrite by."""
        if self._listed.version:
            for key, content in self._fetched.items():
                self._storage.cache.put(key, content)

    def _key(self, start: int, end: int) -> str:
        return f"{self._identity} {start}-{end}"

    def _is_at_hand(self, start: int, end: int) -> bool:
        return (key := self._key(start, end)) in self._fetched or self._storage.cache.has(key)

    def _fetch(self, start: int, end: int) -> memoryview:
        """Return a range from storage. The same request fetches the expected ones that follow it."""
        edges = [start, end]
        while (further := self._ends.get(edges[-1])) and not self._is_at_hand(edges[-1], further):
            edges.append(further)
        content, stat = self._storage.read_range(self._url, start, edges[-1])
        if len(content) > edges[-1] - start:
            raise HeadraceError(
                f"The server of {redact_url(self._url)} sends a whole file when it is asked for a range. Parquet is "
                "read by ranges, so use another server, or copy the table to a disk."
            )
        self.may_have_changed |= stat != self._listed
        self._fetched |= {self._key(a, b): content[a - start : b - start] for a, b in pairwise(edges)}
        return content[: end - start]
