"""Reads and writes files at any fsspec URL, with retries that are limited and logged."""

import copy
import glob
import logging
import os
import random
import time
import uuid
from collections.abc import Callable
from concurrent.futures import CancelledError
from functools import partial, reduce
from hashlib import file_digest
from operator import and_
from pathlib import Path
from typing import Self, TypeVar

import fsspec
from fsspec.implementations.arrow import ArrowFSWrapper

from headrace.background import unless_closed
from headrace.config import pipeline_settings
from headrace.errors import HeadraceError, cure_for
from headrace.imports import application
from headrace.lake import clients, file_stats, hub
from headrace.lake.clients import OBJECT_STORES, is_denial, is_mistake
from headrace.lake.disk_cache import DiskCache
from headrace.lake.file_stats import Stat, stat_from_info
from headrace.lake.s3 import ranges
from headrace.urls import redact_url, scheme

log = logging.getLogger("headrace")
Result = TypeVar("Result")

_HASHED = "sha256:"  # begins the version of a file to which its storage gives none


class AccessDenied(HeadraceError):
    """The storage has refused a request."""


class BadRequest(HeadraceError):
    """The storage or its client takes a URL or an option for malformed."""


class Storage:
    """Reads and writes by URL. Cheap to pickle; each process builds its own clients."""

    def __init__(self, config: pipeline_settings.Storage, cache: pipeline_settings.Cache) -> None:
        self.threads, self.threads_to_feed = config.threads_to_feed(), config.threads_to_feed
        self.assumes_no_log = config.assume_no_log
        self.cache = DiskCache(Path(cache.dir), cache.disk_bytes)
        self.options, self._retries = config.options, config.retries
        self.s3_options = clients.s3_options(config)
        self._bundled_sample = f"{application.bundled('sample')}/"
        self._modes: dict[Path, int] = {}

    def uncached(self) -> Self:
        """The same storage without a disk cache."""
        storage = copy.copy(self)
        storage.cache = DiskCache(self.cache.folder.parent, 0)
        return storage

    def limit_modes(self, path: str, mode: int) -> None:
        """Create files and folders at or under a local path with no rights beyond `mode`."""
        self._modes[Path(path)] = self._mode_at(Path(path)) & mode

    def _mode_at(self, path: Path) -> int:
        return reduce(and_, (mode for top, mode in self._modes.items() if path.is_relative_to(top)), 0o777)

    def filesystem(self, url: str) -> tuple[fsspec.AbstractFileSystem, str]:
        """Return the file system of a URL, and the path within it."""
        if scheme(url) == "file":
            return fsspec.filesystem("file"), url
        return clients.connect(url, self.s3_options if scheme(url) == "s3" else self.options)

    def call(
        self, url: str, action: Callable[[fsspec.AbstractFileSystem, str], Result], *, may_be_denied: bool = False
    ) -> Result:
        """Run `action(fs, path)`, retrying remote failures that may pass, and a denial unless it is expected.

        A missing file raises FileNotFoundError, and any other failure HeadraceError.
        """
        retries = 0
        while True:
            try:
                fs, path = self.filesystem(url)
                return action(fs, path) if scheme(url) == "file" else unless_closed(action, fs, path)
            except (FileNotFoundError, HeadraceError, MemoryError, CancelledError):
                raise
            except Exception as error:
                may_pass = scheme(url) != "file" and not is_mistake(error) and not (may_be_denied and is_denial(error))
                if may_pass and is_denial(error):  # once, with a new client, in case the credentials have been renewed
                    fsspec.get_filesystem_class(scheme(url)).clear_instance_cache()
                    may_pass = not retries
                if not may_pass or retries == self._retries:
                    raise _explained(url, error) from None
                log.warning(redact_url(f"Retry {retries + 1} of {self._retries} for {url}: {error}"))
            unless_closed(time.sleep, 0.25 * 2 ** min(retries, 5) + random.uniform(0, 0.25))
            retries += 1

    def stat(self, url: str, *, may_be_denied: bool = False) -> Stat | None:
        """Return a file's size and version, or None for a folder. Raises FileNotFoundError if there is neither."""
        info = self.call(url, partial(file_stats.look_up, scheme(url)), may_be_denied=may_be_denied)
        return None if info["type"] == "directory" else self._with_stable_version(url, stat_from_info(info))

    def _with_stable_version(self, url: str, stat: Stat) -> Stat:
        """Give the bundled sample's files a fixed version, since each node's copy dates from its own installation."""
        return stat._replace(version="bundled") if url.startswith(self._bundled_sample) else stat

    def hashed_version(self, url: str) -> str:
        """Read a whole file, for a version where its storage gives none."""

        def digest(fs: fsspec.AbstractFileSystem, path: str) -> str:
            with fs.open(path) as file:
                return file_digest(file, "sha256").hexdigest()

        return _HASHED + self.call(url, digest)

    def is_unchanged(self, url: str, indexed: Stat, listed: Stat | None = None) -> bool:
        """Return whether a file is still the one that was indexed. Raises FileNotFoundError if it is gone.

        `listed` is its entry in a new listing, if one is at hand. A saved index may hold another kind of version than
        `stat` gives, or none. A hash is compared only with a listing's, since it takes a read of the whole file.
        """
        is_hashed = indexed.version.startswith(_HASHED)
        if listed and (listed == indexed or is_hashed):
            return listed == indexed
        info = self.call(url, partial(file_stats.look_up, scheme(url)))
        now = self._with_stable_version(url, stat_from_info(info))
        has_version = is_hashed or indexed.version in ("", now.version, *file_stats.versions(info))
        return info["type"] != "directory" and now.size == indexed.size and has_version

    def exists(self, url: str, *, may_be_denied: bool = False) -> bool:
        """Return whether a file or folder exists. Unlike fsspec's, this raises on a failure instead of saying no."""
        try:
            self.stat(url, may_be_denied=may_be_denied)
        except FileNotFoundError:
            return False
        return True

    def walk(self, url: str) -> dict[str, Stat]:
        """List every file below a folder, by relative path. Raises if any part of it cannot be listed."""
        files = self.call(url, partial(file_stats.walk, scheme(url)))
        return {name: self._with_stable_version(f"{url}/{name}", stat) for name, stat in files.items()}

    def read(self, url: str, start: int | None = None, end: int | None = None) -> bytes:
        def cat(fs: fsspec.AbstractFileSystem, path: str) -> bytes:
            if scheme(url) == "hf":
                return hub.read(fs, path, start, end)
            # Given a start of 0, fsspec 2026.9 opens HDFS as a stream, and then seeks in it.
            options = {"seekable": True} if isinstance(fs, ArrowFSWrapper) else {}
            return fs.cat_file(path, start=start, end=end, **options)

        return self.call(url, cat)

    def read_range(self, url: str, start: int, end: int) -> tuple[memoryview, Stat | None]:
        """Return a part of a file, and the size and version that the file had, if the storage's answer tells them."""
        if scheme(url) == "s3":
            return self.call(url, partial(ranges.read, start=start, end=end))
        return memoryview(self.read(url, start, end)), None

    def write(self, url: str, content: bytes | memoryview) -> None:
        """Write a file atomically: readers see the old content or all of the new."""

        def put(fs: fsspec.AbstractFileSystem, path: str) -> None:
            if scheme(url) in OBJECT_STORES:
                fs.pipe_file(path, bytes(content))
                return
            folder, _, name = path.rpartition("/")
            draft = f"{folder}/.{name}.{uuid.uuid4().hex}.tmp"
            try:
                if scheme(url) == "file":
                    self._write_to_disk(Path(draft), content, self._mode_at(Path(path)))
                else:
                    fs.makedirs(folder, exist_ok=True)
                    with fs.open(draft, "wb") as file:
                        file.write(content)
                fs.mv(draft, path)
            except BaseException:
                if fs.exists(draft):
                    fs.rm_file(draft)
                raise

        try:
            self.call(url, put)
        except FileNotFoundError as error:
            raise HeadraceError(redact_url(f"Cannot write {url}: {error}")) from None

    def make_folder(self, path: Path) -> None:
        """Create a local folder, and those above it that are missing."""
        for folder in reversed([folder for folder in (path, *path.parents) if not folder.is_dir()]):
            folder.mkdir(self._mode_at(folder), exist_ok=True)

    def _write_to_disk(self, path: Path, content: bytes | memoryview, mode: int) -> None:
        self.make_folder(path.parent)
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags, mode & 0o666)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())

    def remove(self, url: str) -> None:
        """Remove a file or a folder, if it is there."""
        if scheme(url) == "file" or not glob.has_magic(url):
            self.call(url, lambda fs, path: fs.exists(path) and fs.rm(path, recursive=True))
        elif self.exists(url):  # fsspec would take the name for a pattern
            for file in [url] if self.stat(url) else [f"{url}/{name}" for name in self.walk(url)]:
                self.call(file, lambda fs, path: fs.rm_file(path))


def _explained(url: str, error: Exception) -> HeadraceError:
    kind = AccessDenied if is_denial(error) else BadRequest if is_mistake(error) else HeadraceError
    if scheme(url) == "file" or cure_for(error):
        return kind(f"Cannot use {url}: {error}.{cure_for(error)}")
    if is_mistake(error):
        return kind(f"Cannot use {url}: {error}. Check the URL and storage.options.")
    if is_denial(error):
        return kind(f"Access to {url} was denied: {error}. Check the credentials and storage.options.")
    return kind(f"Cannot reach {url}: {error}. Check storage.options, or raise storage.retries.")
