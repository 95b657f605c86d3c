"""The memory in which a node's actors leave each other hints about its rows, since Ray's objects cannot be written.

It is one file in memory, which the node's row store holds open. Each row group has a fixed place in it, so its hints
outlast an eviction. See `Samples.hint_bytes`.
"""

import mmap
import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from hashlib import sha256
from io import FileIO
from pathlib import Path

import numpy as np
import pyarrow as pa

from headrace.batching.split import Split
from headrace.handles import memory_file
from headrace.order.access_order import GroupKey
from headrace.samples.rows import with_hints

_SHARE_OF_STORE = 1 / 16  # enough for all that a store holds, since only rows of 16 times their hints' size have any
Address = tuple[str, int]  # a path to the file, and its inode


class HintFile:
    """A row store's end. It holds the file of the latest layout that was asked for."""

    def __init__(self) -> None:
        self._layout, self._lock = "", threading.Lock()
        self._file: FileIO | None = None

    def address(self, layout: str, size: int) -> Address:
        with self._lock:
            if not self._file or layout != self._layout:
                self._layout, self._file = layout, memory_file("hints")
                self._file.truncate(size)
            return f"/proc/{os.getpid()}/fd/{self._file.fileno()}", os.fstat(self._file.fileno()).st_ino


class Hints:
    """An actor's end. The first of the node's row groups have hints, as many as there is room for.

    `is_local` has a mask over each split's row groups. `name` stands for these splits, and `locate` is the store's
    `HintFile.address`.
    """

    def __init__(
        self,
        splits: Sequence[Split],
        is_local: Sequence[np.ndarray],
        *,
        name: str,
        store_bytes: int,
        locate: Callable[[str, int], Address],
    ) -> None:
        sizes = [
            split.index.column("rows").astype(np.int64) * split.samples.hint_bytes * mask
            for split, mask in zip(splits, is_local, strict=True)
        ]
        self._first_groups = np.cumsum([0, *map(len, sizes)])
        self._edges = np.cumsum(np.concatenate([[0], *sizes]))
        size = int(self._edges[self._edges <= _SHARE_OF_STORE * store_bytes][-1])
        self._memory = pa.py_buffer(b"")
        if size and sys.platform == "linux":
            self._memory = _mapped(*locate(f"{name} {sha256(self._edges.data).hexdigest()}", size))

    def added(self, key: GroupKey, table: pa.Table) -> pa.Table:
        number = self._first_groups[key[0]] + key[1]
        start, end = self._edges[number : number + 2].tolist()
        return with_hints(table, self._memory[start:end]) if end <= self._memory.size else table


def _mapped(path: str, inode: int) -> pa.Buffer:
    """It is empty if the store has let go of that file meanwhile, or runs in another container."""
    with suppress(OSError), Path(path).open("r+b", buffering=0) as file:
        if os.fstat(file.fileno()).st_ino == inode:
            return pa.py_buffer(mmap.mmap(file.fileno(), 0))
    return pa.py_buffer(b"")
