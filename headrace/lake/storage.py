"""Reads and writes files at any fsspec URL, with retries that are limited and logged."""

import errno
import glob
import logging
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import reduce
from operator import and_
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import fsspec
import tenacity
from fsspec.implementations.arrow import ArrowFSWrapper

from headrace.config import pipeline_settings
from headrace.errors import HeadraceError, cure_for
from headrace.imports import application
from headrace.lake.disk_cache import DiskCache
from headrace.urls import redact_url, scheme

log = logging.getLogger("headrace")
Result = TypeVar("Result")

_VERSION_FIELDS = ("ETag", "etag", "generation", "mtime", "LastModified", "modificationTime", "modify", "created")
OBJECT_STORES = ("s3", "gs", "gcs", "abfs", "abfss", "az", "memory")  # these list a whole tree in one call
_NO_SUCH_PATH = (errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)
_CREDENTIAL_OPTIONS = {"key", "secret", "token", "username", "password", "anon", "profile", "session"}

# A forked child must never finalise its parent's clients. The two share the event loop's epoll set, so closing a
# connection in the child would make the parent deaf to it until its timeout.
_clients: WeakValueDictionary[int, fsspec.AbstractFileSystem] = WeakValueDictionary()
_parents_clients: list[list[fsspec.AbstractFileSystem]] = []
os.register_at_fork(before=lambda: _parents_clients.append([*_clients.values()]), after_in_parent=_parents_clients.pop)


class Stat(NamedTuple):
    size: int
    version: str  # changes when the file is rewritten


BROKEN_LINK = Stat(0, "a broken link")


class AccessDenied(HeadraceError):
    """The storage has refused a request."""


def _stat_from_info(info: dict[str, Any]) -> Stat:
    version = next((info[field] for field in _VERSION_FIELDS if info.get(field)), "")
    if isinstance(version, datetime):  # a listing and a single look-up may give a time in different forms
        version = version.timestamp()
    return Stat(int(info["size"] or 0), str(version).strip('"'))


def _s3_options(config: pipeline_settings.Storage) -> dict[str, Any]:
    """Build s3fs's options, with this process's AWS variables in them so that they reach nodes that lack them.

    Profiles and instance roles are left to each node, which can then refresh them.
    """
    options, env = dict(config.options), os.environ
    client = options["client_kwargs"] = dict(options.get("client_kwargs", {}))
    endpoint = env.get("AWS_ENDPOINT_URL_S3") or env.get("AWS_ENDPOINT_URL")
    if endpoint and "endpoint_url" not in client:
        options.setdefault("endpoint_url", endpoint)
    if region := env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION"):
        client.setdefault("region_name", region)
    has_credentials = _CREDENTIAL_OPTIONS & set(options) or "aws_access_key_id" in client
    if env.get("AWS_ACCESS_KEY_ID") and not has_credentials:
        options["key"], options["secret"] = env["AWS_ACCESS_KEY_ID"], env.get("AWS_SECRET_ACCESS_KEY")
        options["token"] = env.get("AWS_SESSION_TOKEN")
    options["config_kwargs"] = {
        "retries": {"total_max_attempts": 1},  # `Storage.call` retries, and logs each retry
        "connect_timeout": min(5.0, config.timeout_seconds),
        "read_timeout": config.timeout_seconds,
        "max_pool_connections": 2 * config.threads,
        **options.get("config_kwargs", {}),
    }
    return options


def _is_mistake(error: BaseException) -> bool:
    """Return whether the request itself was wrong, so that no retry can mend it."""
    by_botocore = type(error).__name__ in ("ProfileNotFound", "ParamValidationError")
    return by_botocore or isinstance(error, TypeError | ValueError) or "range is not satisfiable" in str(error)


def _is_denial(error: BaseException) -> bool:
    """Return whether access was refused. That includes missing credentials, and expired tokens.

    S3 answers an expired token with a bare 400 on HEAD. gcsfs raises a plain OSError for 403, and its own for 401.
    """
    if str(error).startswith("Forbidden") or getattr(error, "code", None) in (401, 403):
        return True
    bad_request = isinstance(error, OSError) and error.errno == errno.EINVAL
    return bad_request or isinstance(error, PermissionError) or "Credentials" in type(error).__name__


class Storage:
    """Reads and writes by URL. Cheap to pickle; each process builds its own clients."""

    def __init__(self, config: pipeline_settings.Storage, cache: pipeline_settings.Cache) -> None:
        self.threads = config.threads
        self.cache = DiskCache(Path(cache.dir), cache.disk_bytes)
        self._config = config
        self._s3_options = _s3_options(config)
        self._bundled_sample = f"{application.bundled('sample')}/"
        self._modes: dict[Path, int] = {}

    def limit_modes(self, path: str, mode: int) -> None:
        """Create files and folders at or under a local path with no rights beyond `mode`."""
        self._modes[Path(path)] = self._mode_at(Path(path)) & mode

    def _mode_at(self, path: Path) -> int:
        return reduce(and_, (mode for top, mode in self._modes.items() if path.is_relative_to(top)), 0o777)

    def is_anonymous(self, url: str) -> bool:
        """Return whether a remote URL is read without credentials, so that anyone else could read it too."""
        options, protocol = self._config.options, scheme(url)
        if protocol in ("http", "https"):
            return not options and url == redact_url(url)
        if protocol == "hf":
            from huggingface_hub import get_token

            return options.get("token") is False or not (options.get("token") or get_token())
        return options.get("anon") is True or options.get("token") == "anon"

    def filesystem(self, url: str) -> tuple[fsspec.AbstractFileSystem, str]:
        """Return the file system of a URL, and the path within it."""
        protocol = scheme(url)
        if protocol == "file":
            return fsspec.filesystem("file"), url
        options = self._s3_options if protocol == "s3" else self._config.options
        try:
            fs, path = fsspec.core.url_to_fs(url, **{"use_listings_cache": False, **options})
        except (ImportError, ValueError, TypeError) as error:
            raise HeadraceError(redact_url(f"Cannot open {url}: {error}. Check the URL and storage.options.")) from None
        if protocol == "s3":
            fs.retries = 1
        _clients[id(fs)] = fs
        return fs, path

    def call(
        self, url: str, action: Callable[[fsspec.AbstractFileSystem, str], Result], *, may_be_denied: bool = False
    ) -> Result:
        """Run `action(fs, path)`, retrying remote failures that may pass, and a denial unless it is expected.

        A missing file raises FileNotFoundError, and any other failure HeadraceError.
        """

        def worth_retrying(state: tenacity.RetryCallState) -> bool:
            error = state.outcome.exception() if state.outcome else None
            if not isinstance(error, Exception) or _is_mistake(error):
                return False
            if _is_denial(error) and may_be_denied:
                return False
            if _is_denial(error):  # once, with a new client, in case the credentials have been renewed
                fsspec.get_filesystem_class(scheme(url)).clear_instance_cache()
                return state.attempt_number == 1
            return not isinstance(error, FileNotFoundError | HeadraceError | MemoryError)

        def announce(state: tenacity.RetryCallState) -> None:
            error = state.outcome.exception() if state.outcome else None
            log.warning(redact_url(f"Retry {state.attempt_number} of {self._config.retries} for {url}: {error}"))

        try:
            if scheme(url) == "file":
                return action(*self.filesystem(url))
            retrying = tenacity.Retrying(
                retry=worth_retrying,
                stop=tenacity.stop_after_attempt(self._config.retries + 1),
                wait=tenacity.wait_exponential(0.25, max=8) + tenacity.wait_random(0, 0.25),
                before_sleep=announce,
                reraise=True,
            )
            return retrying(lambda: action(*self.filesystem(url)))
        except (FileNotFoundError, HeadraceError, MemoryError):
            raise
        except Exception as error:
            if scheme(url) == "file" or cure_for(error):
                message = f"Cannot use {url}: {error}."
            elif _is_mistake(error):
                message = f"Cannot use {url}: {error}. Check the URL and storage.options."
            elif _is_denial(error):
                message = f"Access to {url} was denied: {error}. Check the credentials and storage.options."
            else:
                message = f"Cannot reach {url}: {error}. Check storage.options, or raise storage.retries."
            raise (AccessDenied if _is_denial(error) else HeadraceError)(message + cure_for(error)) from None

    def stat(self, url: str, *, may_be_denied: bool = False) -> Stat | None:
        """Return a file's size and version, or None for a folder. Raises FileNotFoundError if there is neither."""
        info = self.call(url, _info, may_be_denied=may_be_denied)
        return None if info["type"] == "directory" else self._with_stable_version(url, _stat_from_info(info))

    def _with_stable_version(self, url: str, stat: Stat) -> Stat:
        """Give the bundled sample's files a fixed version, since each node's copy dates from its own installation."""
        return stat._replace(version="bundled") if url.startswith(self._bundled_sample) else stat

    def exists(self, url: str, *, may_be_denied: bool = False) -> bool:
        """Return whether a file or folder exists. Unlike fsspec's, this raises on a failure instead of saying no."""
        try:
            self.stat(url, may_be_denied=may_be_denied)
        except FileNotFoundError:
            return False
        return True

    def walk(self, url: str) -> dict[str, Stat]:
        """List every file below a folder, by relative path. Raises if any part of it cannot be listed."""

        def find(fs: fsspec.AbstractFileSystem, path: str) -> dict[str, Stat]:
            files = fs.find(path, detail=True) if scheme(url) in OBJECT_STORES else _find_by_folder(fs, path)
            prefix = path.rstrip("/") + "/"
            return {
                name.removeprefix(prefix): _stat_from_info(info)
                for name, info in files.items()
                if name.startswith(prefix)
            }

        files = self.call(url, (lambda _, path: _walk_disk(path)) if scheme(url) == "file" else find)
        return {name: self._with_stable_version(f"{url}/{name}", stat) for name, stat in files.items()}

    def read(self, url: str, start: int | None = None, end: int | None = None) -> bytes:
        def cat(fs: fsspec.AbstractFileSystem, path: str) -> bytes:
            # Given a start of 0, fsspec 2026.9 opens HDFS as a stream, and then seeks in it.
            options = {"seekable": True} if isinstance(fs, ArrowFSWrapper) else {}
            return fs.cat_file(path, start=start, end=end, **options)

        return self.call(url, cat)

    def write(self, url: str, content: bytes | memoryview) -> None:
        """Write a file atomically: readers see the old content or all of the new."""

        def put(fs: fsspec.AbstractFileSystem, path: str) -> None:
            if scheme(url) in ("s3", "gs"):  # an object appears whole
                fs.pipe_file(path, bytes(content))
                return
            folder, _, name = path.rpartition("/")
            with _removed_on_error(fs, f"{folder}/.{name}.{uuid.uuid4().hex}.tmp") as draft:
                if scheme(url) == "file":
                    self._write_to_disk(Path(draft), content, self._mode_at(Path(path)))
                else:
                    fs.makedirs(folder, exist_ok=True)
                    with fs.open(draft, "wb") as file:
                        file.write(content)
                fs.mv(draft, path)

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


def _info(fs: fsspec.AbstractFileSystem, path: str) -> dict[str, Any]:
    try:
        return fs.info(path)
    except OSError as error:
        if error.errno in _NO_SUCH_PATH:
            raise FileNotFoundError(path) from None
        raise


def _find_by_folder(fs: fsspec.AbstractFileSystem, top: str) -> dict[str, dict[str, Any]]:
    """As fsspec's `find`, which would leave out any folder that it fails to list. A missing `top` is empty."""
    files: dict[str, dict[str, Any]] = {}
    folders = [top.rstrip("/")]
    for folder in folders:
        try:
            entries = fs.ls(folder, detail=True)
        except FileNotFoundError:
            if len(folders) > 1:
                raise OSError(f"{folder} vanished while it was being listed") from None
            return {}
        below = [entry for entry in entries if entry["name"].rstrip("/").startswith(f"{folder}/")]
        folders += [entry["name"].rstrip("/") for entry in below if entry["type"] == "directory"]
        files |= {entry["name"]: entry for entry in below if entry["type"] != "directory"}
    return files


@contextmanager
def _removed_on_error(fs: fsspec.AbstractFileSystem, path: str) -> Iterator[str]:
    try:
        yield path
    except BaseException:
        if fs.exists(path):
            fs.rm_file(path)
        raise


def _walk_disk(folder: str, ancestors: frozenset[Path] = frozenset()) -> dict[str, Stat]:
    """List every file below a local folder, by relative path.

    Unlike fsspec's walk, this follows links to folders, lists broken links and fails on a folder that it may not read.
    `ancestors` holds the real paths of the folders above, to break cycles of links.
    """
    real = Path(folder).resolve()
    if real in ancestors or not real.is_dir():
        return {}
    files = {}
    for entry in os.scandir(folder):
        if entry.is_dir():
            inside = _walk_disk(entry.path, ancestors | {real})
            files.update({f"{entry.name}/{name}": stat for name, stat in inside.items()})
        elif entry.is_file():
            files[entry.name] = _stat_from_info({"size": entry.stat().st_size, "mtime": entry.stat().st_mtime})
        elif entry.is_symlink():
            files[entry.name] = BROKEN_LINK
    return files
