"""Keeps what is made from private data, such as a snapshot or a run, as private as that data."""

import os
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import pyarrow as pa

from headrace.lake import folder_lock
from headrace.lake.clients import is_anonymous
from headrace.lake.index import Index
from headrace.lake.source import Source
from headrace.lake.storage import Storage
from headrace.urls import scheme

_EVERYONE, _OWNER_AND_GROUP, _OWNER = 0o777, 0o770, 0o700  # each is a subset of the one before
_SAMPLED_GROUPS, _SAMPLED_PATHS = 100, 10_000
_MOST_ROW_BYTES = 4096  # longer rows hold their images, and are too slow to read for the sake of a path


def keep_private(storage: Storage, out: str, sources: Iterable[str | None], *, is_ours: bool = False) -> None:
    """Let nobody read what `storage` and its copies write at or under `out`, unless they may read all of `sources`.

    Files and folders are then created without the rights of others, and of the group unless the sources admit it.
    A folder that is already at `out` is changed only if it holds no files yet, or if it `is_ours` alone. An `out` on
    other storage is left to that storage's own rules.
    """
    if scheme(out) != "file":
        return
    place = Path(os.path.realpath(out))
    mode = _widest_mode(storage, place, filter(None, sources))
    if mode == _EVERYONE:
        return
    storage.limit_modes(out, mode)
    held = (name for _, _, names in os.walk(place) for name in names)
    if place.is_dir() and (is_ours or all(map(folder_lock.is_own, held))):
        with suppress(OSError):  # it is another user's, or its file system has no modes
            place.chmod(stat.S_IMODE(place.stat().st_mode) & ~(_EVERYONE - mode))


def files_behind(storage: Storage, index: Index, path_columns: Iterable[str], root: str) -> Iterator[str]:
    """Yield the URLs of a table's files, and of a sample of the files that these columns name, starting from `root`."""
    yield from map(index.url, range(len(index.files)))
    for column in set(path_columns) & set(index.schema.names):
        for path in _sampled_paths(storage, index.only([column])):
            path = path.removeprefix("file://").removeprefix("file:")
            yield os.path.join(root, path) if scheme(root) == "file" else root  # noqa: PTH118


def _sampled_paths(storage: Storage, index: Index) -> Iterator[str]:
    """Yield paths from all over an index's one column, if that holds text or Hugging Face's image structs."""
    kind, rows = index.schema[0].type, index.column("rows")
    kind = kind.value_type if (has_lists := pa.types.is_large_list(kind)) else kind
    is_struct = pa.types.is_struct(kind) and ("path", pa.large_string()) in [(f.name, f.type) for f in kind]
    if kind != pa.large_string() and (not is_struct or index.column("bytes").sum() > _MOST_ROW_BYTES * index.num_rows):
        return
    reader, groups = Source(index, storage), range(0, len(rows), len(rows) // _SAMPLED_GROUPS + 1)
    step = int(rows[list(groups)].sum()) // _SAMPLED_PATHS + 1
    for table in reader.read_some(dict.fromkeys(groups, slice(None, None, step))):
        for cell in filter(None, (pa.compute.list_flatten(table[0]) if has_lists else table[0]).to_pylist()):
            if path := (not cell.get("bytes") and cell["path"]) if is_struct else cell:
                yield path


def _widest_mode(storage: Storage, place: Path, sources: Iterable[str]) -> int:
    """The rights that files at `place` may have without admitting anyone whom a source keeps out."""
    group, guards_place_too = _group_of_new_files(place), set(place.parents)

    @cache
    def down_to(folder: Path) -> int:
        if folder in guards_place_too:
            return _EVERYONE
        return _admitted(folder, stat.S_IXOTH, group) & down_to(folder.parent)

    real_folder, mode = cache(lambda folder: Path(os.path.realpath(folder))), _EVERYONE
    for url in sources:
        if scheme(url) != "file":
            mode &= _EVERYONE if is_anonymous(url, storage.options) else _OWNER
            continue
        path = Path(url).absolute()
        with suppress(OSError, ValueError):  # what cannot be found is not copied either
            real = Path(os.path.realpath(path)) if path.is_symlink() else real_folder(path.parent) / path.name
            mode &= _admitted(real, stat.S_IROTH, group) & down_to(real.parent) & down_to(real_folder(path.parent))
        if mode == _OWNER:
            break
    return mode


def _admitted(path: Path, right: int, group: int | None) -> int:
    """Who has a right to a path, as one of the three modes. `right` is the bit that gives it to others."""
    facts = path.stat()
    if not facts.st_mode & (right << 3):
        return _OWNER
    if facts.st_mode & right:
        return _EVERYONE
    return _OWNER_AND_GROUP if facts.st_gid == group and not _has_access_list(path) else _OWNER


def _group_of_new_files(place: Path) -> int | None:
    """The group that everything at `place` will have, or None if its group's rights might admit anyone else."""
    nearest = next(path for path in (place, *place.parents) if path.is_dir())
    facts = nearest.stat()
    group = facts.st_gid if facts.st_mode & stat.S_ISGID or sys.platform != "linux" else os.getegid()
    return None if _has_access_list(nearest) or (nearest == place and facts.st_gid != group) else group


def _has_access_list(path: Path) -> bool:
    """With a POSIX ACL, a mode's group bits are no longer the rights of the group."""
    with suppress(OSError, AttributeError):  # not every system has extended attributes
        return any(name.startswith("system.posix_acl") for name in os.listxattr(path))
    return False
