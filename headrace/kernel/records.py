"""Stores many columns of numbers as one record for each row. Use it only if `library.find()` finds the kernel.

A shuffled row of 39 columns lies in 39 cache lines, and its record in two. A record also leaves out the bits that all
numbers of a column share in that row group, so ids and counts take a third of the memory, or less.
"""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from headrace.kernel import library
from headrace.kernel.columns import Wanted

RECORDS = "\0records"  # the column's name
_FIELDS = b"fields"  # the key of its metadata that holds a `Field` of src/records.c for each column, and for its nulls
_WORD_BYTES = 8


def pack(table: pa.Table, names: Sequence[str]) -> pa.Table:
    """Replaces these columns, which hold integers or floats in one chunk, by a column of records."""
    chunks = [table[name].chunk(0) for name in names]
    arrays = [*map(_bits, chunks), *map(_validity, chunks)]
    fields, record_bytes = _lay_out(arrays)
    columns = [(array.ctypes.data, array.itemsize, n) for n, array in enumerate(arrays) if fields[n, 2]]
    records = np.frombuffer(pa.allocate_buffer(table.num_rows * record_bytes), np.uint8)
    library.call("pack_records", len(columns), np.array(columns, np.uint64), fields, len(table), record_bytes, records)
    field = pa.field(RECORDS, pa.binary(record_bytes), metadata={_FIELDS: fields.tobytes()})
    column = pa.Array.from_buffers(field.type, table.num_rows, [None, pa.py_buffer(records)])
    packed = set(names)
    others = [n for n, name in enumerate(table.column_names) if name not in packed]
    return table.select(others).append_column(field, column)


def _bits(chunk: pa.Array) -> np.ndarray:
    size = chunk.type.byte_width
    return np.frombuffer(chunk.buffers()[1], f"u{size}", len(chunk), chunk.offset * size)


def _validity(chunk: pa.Array) -> np.ndarray:
    return chunk.is_valid().to_numpy(zero_copy_only=False).view(np.uint8) if chunk.null_count else np.ones(1, np.uint8)


def _lay_out(arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, int]:
    """Gives each array room for its bits from the lowest that varies to the highest. Returns the record's size too."""
    spans, end = [], 0
    for array in arrays:
        constant = int(np.bitwise_and.reduce(array))
        varying = int(np.bitwise_or.reduce(array)) ^ constant
        lowest = max(0, (varying & -varying).bit_length() - 1)
        width = varying.bit_length() - lowest
        start = end if end % 8 + width <= 8 * _WORD_BYTES else end + -end % 8
        spans.append((start, lowest, varying, constant))
        end = start + width
    record_bytes, fields = max(_WORD_BYTES, -(-end // 8)), []
    for start, lowest, varying, constant in spans:
        byte = min(start // 8, record_bytes - _WORD_BYTES)
        fields.append((byte, (lowest - (start - 8 * byte)) % 64, varying, constant))
    return np.array(fields, np.uint64), record_bytes


def unpack(
    tables: Sequence[pa.Table], wanted: Wanted, dtypes: Sequence[np.dtype], allocate: Callable[[int], np.ndarray]
) -> list[tuple[np.ndarray, np.ndarray | None]]:
    """Returns each packed column's wanted numbers, and a mask of those that are not null, if any may be.

    `dtypes` are the types of the columns that were packed. `allocate` returns so many bytes. Each result has memory of
    its own, so that a column that the user keeps does not keep the others.
    """
    count = len(wanted.rows)
    layouts = b"".join(table.field(RECORDS).metadata[_FIELDS] for table in tables)
    fields = np.frombuffer(layouts, np.uint64).reshape(len(tables), 2 * len(dtypes), 4)
    groups = []
    for table, end, own_fields in zip(tables, wanted.ends, fields, strict=True):
        records = table[RECORDS].chunk(0)
        size = records.type.byte_width
        groups.append((end, records.buffers()[1].address + records.offset * size, size, own_fields.ctypes.data))
    with_nulls = np.flatnonzero(~fields[:, len(dtypes) :, 3].all(axis=0)) + len(dtypes)
    types = dict(enumerate(dtypes)) | dict.fromkeys(with_nulls.tolist(), np.dtype(bool))

    arrays = {field: allocate(count * dtype.itemsize).view(dtype) for field, dtype in types.items()}
    columns = [(array.ctypes.data, array.itemsize, field) for field, array in arrays.items()]
    rows = (len(groups), np.array(groups, np.uint64), wanted.rows, wanted.places, np.empty((count, 2), np.uintp))
    library.call("unpack_records", *rows, len(columns), np.array(columns, np.uint64))
    return [(arrays[field], arrays.get(len(dtypes) + field)) for field in range(len(dtypes))]
