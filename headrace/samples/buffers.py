"""Allocates a ticket's large arrays."""

import ctypes
import math
from collections.abc import Callable

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # of glibc's malloc.h
_KEPT_BYTES = 2**28
_LARGEST_KEPT_BYTES = 2**25  # the most that glibc allows


def _from_arrows_pool(size: int) -> np.ndarray:
    """That pool reuses large buffers, whereas malloc has the kernel clear new pages for each."""
    return np.frombuffer(pa.allocate_buffer(size), np.uint8)


_allocate: Callable[[int], np.ndarray] = _from_arrows_pool


def allocate_with(allocate: Callable[[int], np.ndarray]) -> None:
    """Has this process take its arrays from a function that returns so many bytes, as a flat uint8 array."""
    global _allocate
    _allocate = allocate


def keep_freed_memory() -> None:
    """Has a worker's malloc keep what one ticket's samples free. The kernel would clear new pages for each ticket."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Like `np.empty`, but in memory that is cheap to get and to hand over."""
    return _allocate(math.prod(shape) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)
