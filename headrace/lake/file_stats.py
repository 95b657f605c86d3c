"""Finds the sizes and versions of files, one at a time or by folder, on any file system."""

import errno
import os
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import fsspec

from headrace.lake import hub
from headrace.lake.clients import OBJECT_STORES, is_denial

# The first that a file has is its version. GCS's etag, unlike its generation, changes with the file's metadata too.
_TAGS = ("generation", "ETag", "etag", "blob_id")
_VERSION_FIELDS = (*_TAGS, "mtime", "LastModified", "modificationTime", "modify", "created")
_NO_SUCH_PATH = (errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)


class Stat(NamedTuple):
    size: int
    version: str  # changes when the file is rewritten


BROKEN_LINK = Stat(0, "a broken link")


def versions(info: dict[str, Any]) -> list[str]:
    """Return each text that stands for a file's present content, the best first."""
    values = [info[field] for field in _VERSION_FIELDS if info.get(field)]
    # A listing and a single look-up may give a time in different forms.
    return [str(value.timestamp() if isinstance(value, datetime) else value).strip('"') for value in values]


def stat_from_info(info: dict[str, Any]) -> Stat:
    return Stat(int(info["size"] or 0), next(iter(versions(info)), ""))


def _from_os(stat: os.stat_result) -> Stat:
    return Stat(stat.st_size, str(stat.st_mtime or ""))


def stat_on_disk(path: str) -> Stat | None:
    """Return what a listing would give for a local file, at a tenth of fsspec's cost, or None after any failure."""
    try:
        return _from_os(os.stat(path))  # noqa: PTH116
    except OSError:
        return None


def look_up(protocol: str, fs: fsspec.AbstractFileSystem, path: str) -> dict[str, Any]:
    """As fsspec's `info`, which can miss a folder of an object store.

    Credentials for the keys under `table/` need not cover the key `table`. And s3fs reads only one page of a listing,
    which is empty if a versioned bucket's delete markers come first.
    """
    try:
        return hub.info(fs, path) if protocol == "hf" else fs.info(path)
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _NO_SUCH_PATH:
            raise FileNotFoundError(path) from None
        is_in_doubt = is_denial(error) or (protocol == "s3" and isinstance(error, FileNotFoundError))
        if protocol in OBJECT_STORES and is_in_doubt and walk(protocol, fs, path):
            return {"type": "directory", "size": 0}
        raise


def walk(protocol: str, fs: fsspec.AbstractFileSystem, path: str) -> dict[str, Stat]:
    """List every file below a folder, by relative path."""
    if protocol == "file":
        return _walk_disk(path)
    if protocol == "hf":
        fs.invalidate_cache()  # see `hub`
        path = fs.resolve_path(path).unresolve()  # as the listing will spell it
    files = fs.find(path, detail=True) if protocol in OBJECT_STORES else _find_by_folder(fs, path)
    prefix = path.rstrip("/") + "/"
    return {name.removeprefix(prefix): stat_from_info(files[name]) for name in files if name.startswith(prefix)}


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


def _walk_disk(folder: str, ancestors: frozenset[Path] = frozenset()) -> dict[str, Stat]:
    """Unlike fsspec's walk, this follows links to folders, lists broken links and fails on a folder it may not read.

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
            files[entry.name] = _from_os(entry.stat())
        elif entry.is_symlink():
            files[entry.name] = BROKEN_LINK
    return files
