"""Passes a worker's large arrays to its parent without a copy, in blocks of shared memory that are used again.

The worker makes each block, a file in memory, and builds arrays in it. With a result it *lends* the parent the blocks
that the result lies in. Once the parent has dropped every array in a block, it gives the block back with its next
request. Neither keeps the file open, so the kernel frees a block when the last mapping of it ends.
"""

import ctypes
import os
import pickle
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from io import FileIO
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from headrace.batching.values import pickled
from headrace.local.channel import memory_file

_SMALLEST_BYTES = 2**20  # of a block; smaller arrays are copied, so that a label that is kept pins no images
_IDLE_RESULTS = 8  # a block that this many results in a row have not used is freed
_ALIGNMENT = 64

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


def _map(file: FileIO) -> pa.Buffer:
    """Maps a file for writing. Python's `mmap` would keep it open, and Arrow marks what it maps as read-only."""
    with pa.memory_map(f"/proc/self/fd/{file.fileno()}", "r+") as mapping:
        mapped = mapping.read_buffer()
    writable: Any = (ctypes.c_uint8 * mapped.size).from_address(mapped.address)
    writable.owner = mapped
    return pa.py_buffer(writable)


class Packed(NamedTuple):
    """A result, as a worker sends it. The files of `new_blocks` follow it."""

    content: bytes  # a pickle without the arrays that are in blocks
    arrays: list[tuple[int, int, int]]  # each of those as its block, offset and size in bytes
    new_blocks: list[int]
    freed_blocks: list[int]


@dataclass
class _Block:
    memory: pa.Buffer
    file: FileIO | None  # until the parent has been sent it
    array: Callable[[], np.ndarray | None] = lambda: None  # a weak reference, dead once the worker is done with it
    is_lent: bool = False
    idle_results: int = 0


class Lender:
    """The worker's side. `allocate` stands in for the allocator of `headrace.samples.buffers`."""

    def __init__(self) -> None:
        self._blocks: dict[int, _Block] = {}
        self._numbers, self._pid = count(), os.getpid()

    def allocate(self, size: int) -> np.ndarray:
        if size < _SMALLEST_BYTES or os.getpid() != self._pid:  # a child that tries rows must not write to our blocks
            return np.empty(size, np.uint8)
        free = [b for b in self._blocks.values() if not b.is_lent and b.array() is None and b.memory.size >= size]
        block = min(free, key=lambda block: block.memory.size, default=None)
        if block is None or block.memory.size > 2 * size:
            file = memory_file("batches")
            file.truncate(size + size // 8)  # the next ticket's array may be a little larger
            block = self._blocks[next(self._numbers)] = _Block(_map(file), file)
        array = np.frombuffer(block.memory, np.uint8, size)
        block.array, block.idle_results = weakref.ref(array), 0
        return array

    def take_back(self, returned: Iterable[tuple[int, bool]]) -> None:
        for number, is_reusable in returned:
            self._blocks[number].is_lent = False
            if not is_reusable:
                del self._blocks[number]

    def _find(self, view: memoryview) -> tuple[int, int, int] | None:
        address = pa.py_buffer(view).address
        for number, block in self._blocks.items():
            if 0 <= address - block.memory.address < block.memory.size:
                return number, address - block.memory.address, len(view)
        return None

    def pack(self, result: Any) -> tuple[Packed, list[FileIO]]:
        """Returns the message for a result, and the files to send after it."""
        arrays: list[Any] = []
        loose: dict[int, memoryview] = {}  # large arrays that are in no block, by their place in `arrays`

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            view = buffer.raw()
            if not (found := len(view) and self._find(view)):
                if len(view) < _SMALLEST_BYTES // 64:
                    return True
                loose[len(arrays)] = view
            arrays.append(found)
            return False

        content = pickled(result, buffer_callback=stays_in_pickle)
        offsets = np.cumsum([0, *(-(-len(view) // _ALIGNMENT) * _ALIGNMENT for view in loose.values())]).tolist()
        copies = self.allocate(max(offsets[-1], _SMALLEST_BYTES)).data if loose else memoryview(b"")
        for (place, view), offset in zip(loose.items(), offsets, strict=False):
            copies[offset : offset + len(view)] = view
            arrays[place] = self._find(copies[offset : offset + len(view)])

        new = {}
        for number in {number for number, _, _ in arrays}:
            block = self._blocks[number]
            if block.file:
                new[number] = block.file
            block.is_lent, block.file = True, None
        return Packed(content, arrays, list(new), self._free_idle_blocks()), list(new.values())

    def _free_idle_blocks(self) -> list[int]:
        for block in self._blocks.values():
            block.idle_results += not block.is_lent
        freed = [number for number, block in self._blocks.items() if block.idle_results > _IDLE_RESULTS]
        for number in freed:
            del self._blocks[number]
        return freed


class Borrower:
    """The parent's side, for one worker process."""

    def __init__(self) -> None:
        self._blocks: dict[int, pa.Buffer] = {}
        self._dropped: deque[tuple[int, bool]] = deque()

    def unpack(self, packed: Packed, files: Iterable[FileIO]) -> Any:
        for number, file in zip(packed.new_blocks, files, strict=True):
            with file:
                self._blocks[number] = _map(file)
        for number in packed.freed_blocks:
            self._blocks.pop(number, None)
        loans = {number: np.frombuffer(self._blocks[number], np.uint8) for number in {a[0] for a in packed.arrays}}
        for number, loan in loans.items():
            weakref.finalize(loan, _note_dropped, self._dropped, number, _forks).atexit = False
        views = [loans[number][offset : offset + size] for number, offset, size in packed.arrays]
        return pickle.loads(packed.content, buffers=views)

    def give_back(self) -> list[tuple[int, bool]]:
        """The blocks whose arrays have all been dropped since the last call, and whether each may be used again."""
        returned = [self._dropped.popleft() for _ in range(len(self._dropped))]
        for number, is_reusable in returned:
            if not is_reusable:
                del self._blocks[number]
        return returned


def _note_dropped(dropped: deque[tuple[int, bool]], number: int, forks_at_loan: int) -> None:
    dropped.append((number, _forks == forks_at_loan))  # a child that was forked meanwhile may still read the block
