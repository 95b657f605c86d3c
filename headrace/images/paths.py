"""Fetches the image files that a table's cells name. A table may come from anyone, so a cell may name anything."""

import os
import posixpath

from headrace.config.pipeline_settings import Data
from headrace.errors import BadRow
from headrace.images.codecs.decode import Cell, NamedFile, may_be_image
from headrace.lake.storage import Storage
from headrace.urls import redact_url, scheme

_MOST_LOCAL_BYTES, _MOST_KEY_BYTES = 4095, 1024  # of a path, on Linux and on S3
_HEAD_BYTES = 16
_LARGE_BYTES = 16 * 2**20  # a larger file is read only after its first bytes have passed
_MOST_PIXEL_BYTES = 8  # uncompressed 16-bit RGBA


class ImageFiles:
    """Reads files on the storage of the image root, which is `data.image_root` or else the table's folder."""

    def __init__(self, data: Data, storage: Storage, table_root: str) -> None:
        self._storage, self._root, self._is_confined = storage, data.image_root or table_root, data.confine_paths
        self._max_pixels, self._is_local = data.max_pixels, scheme(self._root) == "file"

    def fetch(self, path: str) -> Cell:
        url = path.removeprefix("file://").removeprefix("file:")
        if "://" not in url and not url.startswith("/"):
            url = f"{self._root}/{posixpath.normpath(url)}"
        try:
            self._check_place(url)
            return memoryview(NamedFile(self._read(url)))
        except FileNotFoundError:
            problem = "does not exist (relative paths start at data.image_root)"
        except BadRow as error:
            problem = str(error)
        return BadRow(f"its image {redact_url(url)[:300]} {problem}")

    def _check_place(self, url: str) -> None:
        protocol = scheme(self._root)
        same_host = protocol in ("file", "s3", "gs") or url.split("/")[2:3] == self._root.split("/")[2:3]
        is_chained = not self._is_local and "::" in url  # fsspec's syntax for going through another file system
        if scheme(url) != protocol or not same_host or is_chained:
            raise BadRow(f"is not on the storage of {redact_url(self._root)} (see data.image_root)")
        within_storage = url if self._is_local else url.split("/", 3)[-1]
        if "\0" in url or len(within_storage.encode()) > (_MOST_LOCAL_BYTES if self._is_local else _MOST_KEY_BYTES):
            raise BadRow("is not a file with content, nor a valid path")
        if self._is_confined and not self._resolved(url).startswith(self._resolved(self._root).rstrip("/") + "/"):
            raise BadRow(f"lies outside {redact_url(self._root)}, and data.confine_paths=true")

    def _resolved(self, url: str) -> str:
        """A path without `..` or, on disk, links."""
        return os.path.realpath(url) if self._is_local else posixpath.normpath("/" + url.partition("://")[2])

    def _read(self, url: str) -> bytes | memoryview:
        storage, stat = self._storage, self._storage.stat(url)
        if not stat or not stat.size:
            raise BadRow("is not a file with content")
        if stat.size > _MOST_PIXEL_BYTES * self._max_pixels + _LARGE_BYTES:
            raise BadRow(f"is larger than any image within data.max_pixels={self._max_pixels}")
        cache_key = None if self._is_local or not stat.version else f"{redact_url(url)} {stat}"
        if cache_key and (cached := storage.cache.get(cache_key)):
            return cached
        content = storage.read(url, 0, _HEAD_BYTES if stat.size > _LARGE_BYTES else stat.size)
        if not may_be_image(content[:_HEAD_BYTES]):
            raise BadRow("is not an image")
        if stat.size > _LARGE_BYTES:
            content = storage.read(url, 0, stat.size)
        if cache_key and len(content) == stat.size:
            storage.cache.put(cache_key, content)
        return content
