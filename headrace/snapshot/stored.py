"""Lists the snapshots in a folder, and removes one. Only the files that a build writes are counted or touched."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from headrace.errors import printable
from headrace.lake import folder_lock
from headrace.lake.storage import Storage
from headrace.snapshot.build import MANIFEST
from headrace.snapshot.parts import STAGING
from headrace.urls import redact_url, scheme

_FINGERPRINT = re.compile(r"[0-9a-f]{20}")
_NAME = rf"(part-\d{{5,}}\.parquet|{re.escape(MANIFEST)})"
_OWN_FILE = re.compile(rf"({STAGING}/)?({_NAME}|\.{_NAME}\.[0-9a-f]{{32}}\.tmp)")


class StoredSnapshot(NamedTuple):
    folder: str
    files: dict[str, int]  # the size of each
    built_at: float
    contents: str  # in words


def list_snapshots(storage: Storage, parent: str) -> list[StoredSnapshot]:
    """The oldest comes first."""
    try:
        paths = storage.call(parent, lambda fs, path: fs.ls(path, detail=False))
    except FileNotFoundError:
        return []
    names = filter(_FINGERPRINT.fullmatch, {path.rstrip("/").rpartition("/")[2] for path in paths})
    found = [_open(storage, f"{parent}/{name}") for name in names]
    return sorted(filter(None, found), key=lambda snapshot: snapshot.built_at)


def _open(storage: Storage, folder: str) -> StoredSnapshot | None:
    is_folder = storage.stat(folder) is None
    listed = storage.walk(folder) if is_folder else {}
    own = [name for name in listed if _OWN_FILE.fullmatch(name) and not _is_behind_link(folder, name)]
    if not (files := {name: listed[name].size for name in own}):
        return None
    last, contents = MANIFEST if MANIFEST in files else max(files), "unfinished"
    with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
        manifest: Any = json.loads(storage.read(f"{folder}/{MANIFEST}"))
        contents = printable(f"{manifest['rows']:,} rows of {manifest['source']}")
    built_at = storage.call(f"{folder}/{last}", lambda fs, path: fs.modified(path)).timestamp()
    return StoredSnapshot(folder, files, built_at, contents)


def _is_behind_link(folder: str, name: str) -> bool:
    """A build makes no links, so what one leads to is somebody else's."""
    path = Path(folder, name)
    return scheme(folder) == "file" and any(part.is_symlink() for part in (Path(folder), path.parent, path))


def remove_snapshot(storage: Storage, snapshot: StoredSnapshot) -> None:
    """Raises if it is being built. The manifest goes first, so whatever an interruption leaves counts as unfinished."""
    folder = snapshot.folder
    with folder_lock.locked(storage, folder, f"The snapshot {redact_url(folder)}"):
        for name in sorted(snapshot.files, key=lambda name: name != MANIFEST):
            storage.remove(f"{folder}/{name}")
    if scheme(folder) == "file":
        with suppress(OSError):
            Path(folder, STAGING).rmdir()
        if all(folder_lock.is_own(path.name) for path in Path(folder).iterdir()):
            storage.remove(folder)
