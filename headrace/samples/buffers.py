"""Allocates a ticket's large arrays."""

import math
from collections.abc import Callable

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike


def _from_arrows_pool(size: int) -> np.ndarray:
    """That pool reuses large buffers, whereas malloc has the kernel clear new pages for each."""
    return np.frombuffer(pa.allocate_buffer(size), np.uint8)


_allocate: Callable[[int], np.ndarray] = _from_arrows_pool


def allocate_with(allocate: Callable[[int], np.ndarray]) -> None:
    """Has this process take its arrays from a function that returns so many bytes, as a flat uint8 array."""
    global _allocate
    _allocate = allocate


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Like `np.empty`, but in memory that is cheap to get and to hand over."""
    return _allocate(math.prod(shape) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)
