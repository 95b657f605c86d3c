"""Passes a worker's large arrays to its parent without a copy, in blocks of shared memory that are used again.

The worker makes each block, a file in memory, and builds arrays in it. With a result it *lends* the parent the blocks
that the result lies in. Once the parent has dropped every array in a block, it gives the block back with its next
request. Neither keeps the file open, so the kernel frees a block when the last mapping of it ends.

A lent block holds one array, or slices of one, so that a column that the user keeps does not keep the others. Small
arrays travel together in one more block, out of which the parent copies them.
"""

import ctypes
import os
import pickle
import weakref
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from io import FileIO
from itertools import count
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from headrace.batching.values import pickled
from headrace.handles import memory_file

_SMALLEST_BYTES = 2**17  # of an array that gets a block of its own
_LARGEST_PICKLED_BYTES = 2**14  # smaller arrays cost less in the message itself
_MOST_BLOCKS_OF_A_RESULT = 128  # each is an open file until it has been sent
_MOST_LENT_BLOCKS = 1000  # by one worker; a process may have about 65,000 mappings
_IDLE_RESULTS = 8  # a block that this many results in a row have not used is freed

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
    mixed_block: int | None  # the one that holds copies of several arrays


@dataclass
class _Block:
    memory: pa.Buffer
    file: FileIO | None  # until the parent has been sent it
    array: Callable[[], np.ndarray | None] = lambda: None  # a weak reference, dead once the worker is done with it
    idle_results: int = 0


class Lender:
    """The worker's side. `allocate` stands in for the allocator of `headrace.samples.buffers`."""

    def __init__(self) -> None:
        self._blocks: dict[int, _Block] = {}  # those that are not lent
        self._lent: dict[int, _Block] = {}
        self._numbers, self._pid = count(), os.getpid()

    def allocate(self, size: int) -> np.ndarray:
        is_ours = os.getpid() == self._pid  # a child that tries rows must not write to our blocks
        return self._in_block(size)[1] if is_ours and self._deserves_block(size) else np.empty(size, np.uint8)

    def _deserves_block(self, size: int) -> bool:
        if size < _SMALLEST_BYTES or len(self._lent) >= _MOST_LENT_BLOCKS:
            return False
        return sum(block.array() is not None for block in self._blocks.values()) < _MOST_BLOCKS_OF_A_RESULT

    def _in_block(self, size: int) -> tuple[int, np.ndarray]:
        """Returns a block's number, and so many of its bytes."""
        free = [(block.memory.size, number) for number, block in self._blocks.items() if block.array() is None]
        _, number = min((own for own in free if size <= own[0] <= 2 * size), default=(0, None))
        if number is None:
            file, number = memory_file("batches"), next(self._numbers)
            file.truncate(size + size // 8)  # the next ticket's array may be a little larger
            self._blocks[number] = _Block(_map(file), file)
        block = self._blocks[number]
        array = np.frombuffer(block.memory, np.uint8, size)
        block.array, block.idle_results = weakref.ref(array), 0
        return number, array

    def take_back(self, returned: Iterable[tuple[int, bool]]) -> None:
        for number, is_reusable in returned:
            block = self._lent.pop(number)
            if is_reusable:
                self._blocks[number] = block

    def pack(self, result: Any) -> tuple[Packed, list[FileIO]]:
        """Returns the message for a result, and the files to send after it."""
        spans = sorted((block.memory.address, block.memory.size, number) for number, block in self._blocks.items())
        arrays: list[Any] = []
        loose: dict[int, memoryview] = {}  # arrays that are in no block, by their place in `arrays`

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            view = buffer.raw()
            if not (found := len(view) and _find(view, spans)):
                if len(view) < _LARGEST_PICKLED_BYTES:
                    return True
                loose[len(arrays)] = view
            arrays.append(found)
            return False

        content = pickled(result, buffer_callback=stays_in_pickle)
        mixed_block, new = self._copy_in(loose, arrays), {}
        for number in {number for number, _, _ in arrays}:
            block = self._lent[number] = self._blocks.pop(number)
            if block.file:
                new[number], block.file = block.file, None
        return Packed(content, arrays, list(new), self._free_idle_blocks(), mixed_block), list(new.values())

    def _copy_in(self, loose: dict[int, memoryview], arrays: list[Any]) -> int | None:
        """Copies the loose arrays into blocks, and notes where in `arrays`. Returns the block that some share."""
        small, held = {}, []  # a block is free again once its array has gone
        for place, view in loose.items():
            if self._deserves_block(len(view)):
                number, copy = self._in_block(len(view))
                copy.data[:], arrays[place] = view, (number, 0, len(view))
                held.append(copy)
            else:
                small[place] = view
        if not small:
            return None
        (number, copies), offset = self._in_block(sum(map(len, small.values()))), 0
        for place, view in small.items():
            copies.data[offset : offset + len(view)], arrays[place] = view, (number, offset, len(view))
            offset += len(view)
        return number

    def _free_idle_blocks(self) -> list[int]:
        for block in self._blocks.values():
            block.idle_results += 1
        freed = [number for number, block in self._blocks.items() if block.idle_results > _IDLE_RESULTS]
        for number in freed:
            del self._blocks[number]
        return freed


def _find(view: memoryview, spans: list[tuple[int, int, int]]) -> tuple[int, int, int] | None:
    """An array's block, offset and size, given each block's address, size and number, in ascending order."""
    address = pa.py_buffer(view).address
    if before := bisect_right(spans, address, key=itemgetter(0)):
        start, size, number = spans[before - 1]
        if address < start + size:
            return number, address - start, len(view)
    return None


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
        views: list[Any] = []
        for number, offset, size in packed.arrays:
            view = loans[number][offset : offset + size]
            # NumPy would free the GIL for each copy, and then wait for the training thread to give it back.
            views.append(bytearray(view.data) if number == packed.mixed_block else view)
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
