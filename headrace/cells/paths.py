"""Fetches the files that a table's cells name. A table may come from anyone, so a cell may name anything."""

import math
import mmap
import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from hashlib import sha256
from typing import Any, NamedTuple

from headrace.cells.confinement import Confinement
from headrace.cells.remote import HEAD_BYTES, LARGE_BYTES, RemoteFiles, start_of
from headrace.errors import BadRow
from headrace.lake.disk_cache import Entry
from headrace.lake.storage import OBJECT_STORES, Stat, Storage
from headrace.urls import redact_url, scheme

_MOST_LOCAL_BYTES, _MOST_KEY_BYTES = 4095, 1024  # of a path, on Linux and on S3
_MAPPED_BYTES = 2**20  # a smaller file is read sooner than it is mapped
_LISTED_FILES = 16  # a folder on an object store is listed, in place of a request for each file, if this many are in it


class NamedFile(bytes):
    """The content of a file that a cell names. That could be any file, so no message may quote from it."""


class FileKind(NamedTuple):
    """What a field expects of the files that its cells name."""

    noun: str  # such as "image", for messages
    may_start: Callable[[bytes], bool]  # whether such a file may start with these 16 bytes
    most_bytes: int
    limit: str  # `most_bytes` in words
    is_read_in_part: bool = False  # whether its decoder skips most of a large file, which is then mapped from disk


class FileVersions(NamedTuple):
    """The state of the files that a column's cells name."""

    digest: str  # changes when any of them does
    changed_at: float  # when the last of them did; infinite if that is not known


class Fetched(NamedTuple):
    cell: memoryview | BadRow
    entry: Entry | None = None  # what the disk cache is yet to be offered


class LargeFile(NamedTuple):
    """A file that has passed every check, but has not been read."""

    size: int
    read: Callable[[], "Fetched | LargeFile"]


class NamedFiles:
    """Reads files on the storage of `root`, which the setting `root_key` gives, or else the table's folder."""

    def __init__(self, storage: Storage, root: str, limit: Confinement | None, kind: FileKind, root_key: str) -> None:
        self.storage, self._root, self._root_key = storage, root, root_key
        self._confinement, self.kind, self._is_local = limit, kind, scheme(root) == "file"
        self._remote = None if self._is_local else RemoteFiles(storage)
        # All that decides what a path gives.
        self.rules = repr([root, root_key, limit and limit.folders, kind.noun, kind.most_bytes, kind.is_read_in_part])

    def _url(self, path: str) -> str:
        url = path.removeprefix("file://").removeprefix("file:")
        return url if "://" in url or url.startswith("/") else f"{self._root}/{posixpath.normpath(url)}"

    def fetch(self, path: str) -> Fetched | LargeFile:
        return self._or_bad_row(self._url(path), self._read)

    def keep(self, fetched: Iterable[Fetched]) -> None:
        """Offers the disk cache these files together, which costs less than each by itself."""
        if self._remote:
            self._remote.keep([own.entry for own in fetched if own.entry])

    def _or_bad_row(self, url: str, read: Callable[[str], Fetched | LargeFile]) -> Fetched | LargeFile:
        try:
            return read(url)
        except FileNotFoundError:
            problem = "does not exist (relative paths start at data.image_root)"
        except BadRow as error:
            problem = str(error)
        return Fetched(BadRow(f"its {self.kind.noun} {redact_url(url)[:300]} {problem}"))

    def versions(self, paths: Iterable[str]) -> FileVersions | None:
        """Looks up every file that these cells name, without reading it. Returns None if there are no cells."""
        if not (urls := [self._url(path) for path in paths]):
            return None
        if self._remote:
            self._remote.check_again()  # or what is made under these versions might be made of earlier ones
        by_folder = defaultdict(list)
        for url in dict.fromkeys(urls):
            with suppress(BadRow):
                self._check_place(url)
                by_folder[url.rpartition("/")[0]].append(url)
        stats: dict[str, Stat | None] = {}
        for folder, own in by_folder.items():
            if scheme(folder) in OBJECT_STORES and len(own) >= _LISTED_FILES:
                listed = self.storage.walk(folder)
                stats |= {url: listed.get(url.rpartition("/")[2]) for url in own}
        rest = [url for own in by_folder.values() for url in own if url not in stats]
        with ThreadPoolExecutor(self.storage.threads) as pool:
            stats |= zip(rest, (map if self._is_local else pool.map)(self._stat_if_there, rest), strict=True)
        found = [stats.get(url) for url in urls]
        digest = sha256("".join(repr(stat and tuple(stat)) for stat in found).encode())
        is_dated = self._is_local and all(found)
        return FileVersions(digest.hexdigest(), max(map(os.path.getmtime, stats)) if is_dated else math.inf)

    def _stat_if_there(self, url: str) -> Stat | None:
        with suppress(FileNotFoundError):
            return self.storage.stat(url)
        return None

    def _check_place(self, url: str) -> None:
        protocol = scheme(self._root)
        same_host = protocol in ("file", "s3", "gs") or url.split("/")[2:3] == self._root.split("/")[2:3]
        is_chained = not self._is_local and "::" in url  # fsspec's syntax for going through another file system
        if scheme(url) != protocol or not same_host or is_chained:
            raise BadRow(f"is not on the storage of {redact_url(self._root)} (see data.image_root)")
        within_storage = url if self._is_local else url.split("/", 3)[-1]
        if "\0" in url or len(within_storage.encode()) > (_MOST_LOCAL_BYTES if self._is_local else _MOST_KEY_BYTES):
            raise BadRow("is not a file with content, nor a valid path")
        if self._confinement and not self._confinement.holds(url):
            raise BadRow(
                f"lies outside {redact_url(' and '.join(self._confinement.folders))}, or links out of it. If you trust "
                f"the table, set data.confine_paths=false. Or set {self._root_key} to a folder that holds the "
                "files themselves, at which relative paths then start"
            )

    def _read(self, url: str) -> Fetched | LargeFile:
        self._check_place(url)
        kind = self.kind
        whole_bytes = _MAPPED_BYTES if self._is_local and kind.is_read_in_part else LARGE_BYTES
        if self._remote:
            start, entry = self._remote.start_of(url, kind.most_bytes)
        else:
            start, entry = start_of(self.storage, url, whole_bytes=whole_bytes, most_bytes=kind.most_bytes), None
        if not start or not start.stat.size:
            raise BadRow("is not a file with content")
        if start.stat.size > kind.most_bytes:
            raise BadRow(f"is larger than {kind.limit}")
        if not kind.may_start(bytes(start.content[:HEAD_BYTES])):
            raise BadRow(f"is not {'an' if kind.noun[0] in 'aeiou' else 'a'} {kind.noun}")
        if start.stat.size > whole_bytes:
            read = partial(self._read_large, stat=start.stat, entry=entry)
            return LargeFile(start.stat.size, partial(self._or_bad_row, url, read))
        content = memoryview(NamedFile(start.content))
        return Fetched(content, entry and entry._replace(parts=[content, *entry.parts[1:]]))  # so that it is held once

    def _read_large(self, url: str, *, stat: Stat, entry: Entry | None) -> Fetched:
        if self._remote:
            return Fetched(memoryview(NamedFile(self._remote.whole(url, stat))), entry)
        if self.kind.is_read_in_part:
            return Fetched(memoryview(self.storage.call(url, _mapped)))
        return Fetched(memoryview(NamedFile(self.storage.read(url, 0, stat.size))))


def _mapped(fs: Any, path: str) -> mmap.mmap:
    with fs.open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
