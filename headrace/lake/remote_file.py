"""A remote file as Arrow's parquet reader sees it."""

import io
from collections.abc import Iterable

import pyarrow as pa

from headrace.lake.storage import Stat, Storage


class RemoteFile(io.RawIOBase):
    """Each read is one byte range, from the disk cache or from storage. `identity` begins its key in the cache.

    After the reads, check the file's version if it `may_have_changed`, and only then call `keep_fetched`.
    """

    def __init__(self, storage: Storage, url: str, listed: Stat, identity: str) -> None:
        self._storage, self._url, self._listed, self._identity = storage, url, listed, identity
        self._position = 0
        self._ends: dict[int, int] = {}  # of the expected ranges, by their starts
        self._last = 0, memoryview(b"")  # the start and the content of the latest request
        self._fetched: dict[str, memoryview] = {}  # the ranges that came from storage, by cache key
        self.may_have_changed = False

    def expect(self, ranges: Iterable[range]) -> None:
        """Name the ranges that will be read, so that one request can fetch those that lie end to end."""
        self._ends = {each.start: each.stop for each in ranges if each}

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
            content = self._fetched[key] = self._fetch(start, end)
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

    def _fetch(self, start: int, end: int) -> memoryview:
        first, content = self._last
        if start < first or end > first + len(content):
            last = end
            while last in self._ends and not self._storage.cache.has(self._key(last, self._ends[last])):
                last = self._ends[last]
            content, stat = self._storage.read_range(self._url, start, min(last, self._listed.size))
            self._last = (first := start), content
            self.may_have_changed |= stat != self._listed
        return content[start - first : end - first]
