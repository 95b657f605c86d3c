"""Makes a new table appear whole or not at all, and clears away what a killed attempt left."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from headrace.errors import HeadraceError
from headrace.lake import folder_lock
from headrace.lake.listing import UNFINISHED
from headrace.lake.storage import Storage
from headrace.urls import scheme

_DONE = "_SUCCESS"
_DRAFTED = re.compile(rf"{UNFINISHED}/(.*/)?\.?(part-\d+\.parquet|{_DONE})(\.\w+\.tmp)?")


def draft_of(storage: Storage, out: str) -> AbstractContextManager[str]:
    """Yield a hidden folder. Unless the block raises, its files are then put at `out`, with a `_SUCCESS` marker."""
    return _on_disk(storage, out) if scheme(out) == "file" else _on_object_store(storage, out)


def _refuse_to_overwrite(storage: Storage, out: str) -> None:
    if storage.exists(out) and (storage.stat(out) or any(not folder_lock.is_own(name) for name in storage.walk(out))):
        raise HeadraceError(f"pack.out={out} already exists, and is never overwritten. Give a new folder.")


@contextmanager
def _on_disk(storage: Storage, out: str) -> Iterator[str]:
    """The draft is a locked folder beside `out`. Whoever gets the lock knows that any files in it are of a dead run."""
    parent, _, name = out.rpartition("/")
    draft = f"{parent}/_{name}.partial"

    def clear() -> None:
        for path in Path(draft).iterdir():
            if not folder_lock.is_own(path.name):
                storage.remove(str(path))

    if not (was_left := storage.exists(draft)):
        _refuse_to_overwrite(storage, out)
    with folder_lock.locked(storage, draft, f"pack.out={out}"):
        try:
            _refuse_to_overwrite(storage, out)
            clear()
            yield draft
            storage.write(f"{draft}/{_DONE}", b"")
            storage.call(out, lambda _, path: Path(draft).rename(path))  # fails if files have appeared there
        except BaseException:
            if was_left:
                storage.remove(draft)
            elif storage.exists(draft):
                clear()  # the lock removes the folders that it made
            raise
        storage.remove(f"{out}/.lock")


@contextmanager
def _on_object_store(storage: Storage, out: str) -> Iterator[str]:
    """There is no rename of folders, so files are copied. A draft without the marker has the table refused."""
    draft = f"{out}/{UNFINISHED}"

    def copy(name: str) -> None:
        storage.call(out, lambda fs, path: fs.cp_file(f"{path}/{UNFINISHED}/{name}", f"{path}/{name}"))

    if not any(folder_lock.is_own(name) or _DRAFTED.fullmatch(name) for name in storage.walk(out)):
        _refuse_to_overwrite(storage, out)
    with folder_lock.locked(storage, out, f"pack.out={out}") as check_lock:
        _clear_draft(storage, out)
        _refuse_to_overwrite(storage, out)
        try:
            yield draft
            names = list(storage.walk(draft))
            storage.write(f"{draft}/{_DONE}", b"")
            for name in [*names, _DONE]:
                check_lock()
                copy(name)
        except BaseException:
            with suppress(HeadraceError):  # the first error says more, and the next run clears up
                check_lock()
                _clear_draft(storage, out)
            raise
        storage.remove(draft)


def _clear_draft(storage: Storage, out: str) -> None:
    """Remove a draft and, unless the table was finished, its copies. Nothing is removed from among others' files."""
    names = {name for name in storage.walk(out) if not folder_lock.is_own(name)}
    drafted = set(filter(_DRAFTED.fullmatch, names))
    copies = names & {name.removeprefix(f"{UNFINISHED}/") for name in drafted}
    if _DONE in names:
        for name in drafted:
            storage.remove(f"{out}/{name}")
    elif drafted and names == drafted | copies:
        for name in [*copies, UNFINISHED]:  # in this order, since only the draft tells what is a copy
            storage.remove(f"{out}/{name}")
