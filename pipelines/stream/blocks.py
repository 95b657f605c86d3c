"""Packs a built ticket into a Ray Data block of one row, and unpacks it, without copying its largest arrays.

Each numeric entry of the batch gets a binary column, which holds its arrays for all the ticket's steps, end to end.
One more column, the header, holds a pickle of the rest: the ticket, the layout, other entries, bad rows and times.
"""

import math
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from ray import cloudpickle

from headrace.batching.builder import BuiltBatch
from headrace.batching.values import TensorsAsArrays, pickled, updated
from headrace.order.tickets import Ticket
from headrace.samples import buffers
from headrace.samples.rows import blobs

_HEADER = "\0head"
_LEAST_VIEWED_SHARE = 1 / 4  # of a block's bytes


class _Pickler(TensorsAsArrays, cloudpickle.CloudPickler):
    """A batch may hold objects of a class that the user's script defines."""


def joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Returns the arrays' values end to end, flat. If they are one array's consecutive slices, it is not copied."""
    first = arrays[0]
    addresses = first.ctypes.data + np.cumsum([0, *(array.nbytes for array in arrays)])
    are_consecutive = first.base is not None and all(
        array.base is first.base and array.dtype == first.dtype and array.flags.c_contiguous and array.ctypes.data == at
        for array, at in zip(arrays, addresses, strict=False)
    )
    if are_consecutive and first.size:
        return np.lib.stride_tricks.as_strided(first, (sum(array.size for array in arrays),), (first.itemsize,))
    return np.concatenate([array.reshape(-1) for array in arrays])


def _binary_column(content: bytes | np.ndarray) -> pa.Array:
    """Wraps the bytes, without a copy, as a column of one value."""
    data = pa.py_buffer(content)
    return pa.Array.from_buffers(pa.large_binary(), 1, [None, pa.py_buffer(np.array([0, data.size])), data])


def _column_bytes(block: pa.Table, name: str) -> memoryview:
    """Returns a view of a column's one value. Indexing the column would copy it."""
    (content,) = blobs(block[name].chunk(0), np.zeros(1, np.int64))
    return content or memoryview(b"")


def _share_numeric_dtype(arrays: Sequence[Any]) -> bool:
    return all(isinstance(a, np.ndarray) and a.dtype.kind in "buif" and a.dtype == arrays[0].dtype for a in arrays)


def pack(ticket: Ticket, steps: Sequence[BuiltBatch] | Exception, spent: dict[str, float]) -> pa.Table:
    """Packs a ticket's batches and its seconds by stage, `spent`, into a block.

    An error in place of the batches travels in the stream, to be raised when training gets there.
    """
    if isinstance(steps, Exception):
        return pa.table({_HEADER: _binary_column(pickle.dumps((ticket, steps, None, spent)))})
    columns: dict[str, pa.Array] = {}
    layout: dict[str, tuple[np.dtype, list[tuple[int, ...]]]] = {}  # of each column: its dtype, and each step's shape
    for name in steps[0].batch:
        arrays: list[Any] = [step.batch.get(name) for step in steps]
        if isinstance(name, str) and _share_numeric_dtype(arrays):
            columns[name] = _binary_column(joined(arrays).view(np.uint8))
            layout[name] = (arrays[0].dtype, [array.shape for array in arrays])
    blanks = dict.fromkeys(layout)
    rest = [(updated(batch, blanks), bad_rows) for batch, bad_rows in steps]  # plain tuples pickle fastest
    header = pickled((ticket, layout, rest, spent), _Pickler)
    return pa.table({_HEADER: _binary_column(header), **columns})


def unpack(block: pa.Table) -> tuple[Ticket, list[BuiltBatch], dict[str, float]]:
    """Returns what `pack` was given, or raises its error.

    The largest numeric entries are read-only views of the object store. The others are copies, since a view keeps the
    whole block there: a loop that collects labels would fill the store with images.
    """
    ticket, layout, rest, spent = pickle.loads(_column_bytes(block, _HEADER))  # pickled by `pack`, in this job
    if isinstance(layout, Exception):
        raise layout
    steps, least_viewed_bytes = list(map(BuiltBatch._make, rest)), _LEAST_VIEWED_SHARE * block.nbytes
    for name, (dtype, shapes) in layout.items():
        flat = np.frombuffer(_column_bytes(block, name), dtype)
        if flat.nbytes < least_viewed_bytes:
            flat = np.concatenate([flat], out=buffers.empty(flat.shape, dtype))
        for step, value in zip(steps, _split_into_shapes(flat, shapes), strict=True):
            step.batch[name] = value
    return ticket, steps, spent


def _split_into_shapes(flat: np.ndarray, shapes: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
    """Undoes `joined`, returning views."""
    if shapes[0] and len(set(shapes)) == 1:
        return list(flat.reshape(len(shapes), *shapes[0]))
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    return [piece.reshape(shape) for piece, shape in zip(np.split(flat, ends[:-1]), shapes, strict=True)]
