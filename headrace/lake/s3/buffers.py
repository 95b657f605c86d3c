"""Shared memory that a fetcher fills, and that is used again once its content has been read."""

import resource
import threading
import weakref
from io import FileIO
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from headrace.handles import memory_file, not_inherited

_SHARE_OF_OPEN_FILES = 1 / 8
_MOST_BUFFERS = 512


class Buffer(NamedTuple):
    file: FileIO
    memory: pa.Buffer


class Buffers:
    """Each buffer is an open file, so only so many are lent, and only so many kept free. Any thread may use it."""

    def __init__(self) -> None:
        self._most = min(_MOST_BUFFERS, int(_SHARE_OF_OPEN_FILES * resource.getrlimit(resource.RLIMIT_NOFILE)[0]))
        self._free: list[Buffer] = []  # finalisers add to it, on any thread and with no lock
        self._lent: set[int] = set()
        self._lock = threading.Lock()

    def take(self, size: int) -> Buffer:
        capacity = 1 << (size - 1).bit_length()  # a page that is never touched takes no memory
        with self._lock:
            for place in reversed(range(len(self._free))):
                if self._free[place].memory.size == capacity:
                    return self._free.pop(place)
            if len(self._free) >= self._most:
                del self._free[0]
        file = not_inherited(memory_file("range"))
        file.truncate(capacity)
        with pa.memory_map(f"/proc/self/fd/{file.fileno()}") as mapped:
            return Buffer(file, mapped.read_buffer())

    def content(self, buffer: Buffer, size: int) -> memoryview:
        """The first bytes of a buffer that was taken. It is free again once nothing refers to them."""
        content = np.frombuffer(buffer.memory, np.uint8, size)
        self._lent.add(id(buffer))
        weakref.finalize(content, self._give_back, buffer)
        return (content.copy() if len(self._lent) > self._most else content).data

    def _give_back(self, buffer: Buffer) -> None:
        self._lent.discard(id(buffer))
        self._free.append(buffer)

    def let_go(self) -> None:
        """Unmap the free buffers. It takes no lock, so a forked child may call it."""
        self._free.clear()
