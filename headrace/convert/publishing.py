"""Makes a new table appear whole or not at all."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from headrace.errors import HeadraceError
from headrace.lake import folder_lock
from headrace.lake.listing import UNFINISHED
from headrace.lake.storage import Storage
from headrace.urls import scheme


def refuse_to_overwrite(storage: Storage, out: str) -> None:
    if storage.exists(out) and (storage.stat(out) or any(not folder_lock.is_own(name) for name in storage.walk(out))):
        raise HeadraceError(f"pack.out={out} already exists, and is never overwritten. Give a new folder.")


@contextmanager
def draft_of(storage: Storage, out: str) -> Iterator[str]:
    """Yield a hidden folder. Unless the block raises, its files are then put at `out`, with a `_SUCCESS` marker."""
    with _on_disk(storage, out) if scheme(out) == "file" else _on_object_store(storage, out) as draft:
        try:
            yield draft
        except BaseException:
            storage.remove(draft)
            raise


@contextmanager
def _on_disk(storage: Storage, out: str) -> Iterator[str]:
    parent, _, name = out.rpartition("/")
    draft = f"{parent}/_{name}.{uuid.uuid4().hex[:8]}.partial"
    yield draft
    try:
        storage.write(f"{draft}/_SUCCESS", b"")
        storage.call(out, lambda _, path: Path(draft).rename(path))  # fails if files have appeared there
    finally:
        storage.remove(draft)


@contextmanager
def _on_object_store(storage: Storage, out: str) -> Iterator[str]:
    """There is no rename of folders, so files are copied. A draft without the marker has the table refused."""

    def copy(name: str) -> None:
        storage.call(out, lambda fs, path: fs.cp_file(f"{path}/{UNFINISHED}/{name}", f"{path}/{name}"))

    with folder_lock.locked(storage, out, f"pack.out={out}"):
        refuse_to_overwrite(storage, out)
        yield f"{out}/{UNFINISHED}"
        for name in storage.walk(f"{out}/{UNFINISHED}"):
            copy(name)
        storage.write(f"{out}/_SUCCESS", b"")
        storage.remove(f"{out}/{UNFINISHED}")
