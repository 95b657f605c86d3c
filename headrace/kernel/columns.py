"""Calls the kernel's functions that gather rows of Arrow columns. Use them only if `library.find()` finds it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from headrace.kernel import library

_STORED_ID_TYPES = (pa.int16(), pa.uint16(), pa.int32(), pa.uint32(), pa.int64())


class Wanted(NamedTuple):
    """The wanted rows of several row groups, laid end to end. All are int64, and every row must exist."""

    ends: list[int]  # where each group's rows end
    rows: np.ndarray  # each row's number in its group
    places: np.ndarray  # where each row goes


class Spans(NamedTuple):
    """Where some cells lie in their columns' buffers, which the caller must keep alive."""

    addresses: np.ndarray  # uintp
    lengths: np.ndarray  # int64, in items; −1 for a null


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind)


def _pieces(columns: Sequence[pa.Array], wanted: Wanted, item_bytes: int = 0) -> np.ndarray:
    """A `Piece` of `src/columns.c` for each row group. `item_bytes` is given for cells of any length."""
    words = []
    for column, end in zip(columns, wanted.ends, strict=True):
        validity, values, *inner = column.buffers()
        items = inner[-1].address if inner and inner[-1] else 0
        if len(inner) > 1:  # a list
            items += item_bytes * column.values.offset
        words += [end, validity.address if column.null_count else 0, column.offset, values.address, items]
    return np.array(words, np.uint64)


def take_numbers(columns: Sequence[pa.Array], wanted: Wanted, out: np.ndarray) -> np.ndarray | None:
    """Gathers numbers into `out`, which has their type. Returns a mask of those that are not null, if any may be."""
    assert (len(out), 8 * out.itemsize) == (len(wanted.rows), columns[0].type.bit_width)
    pieces = _pieces(columns, wanted)
    has_nulls = pieces[1::5].any()
    valid = np.ones(len(out) if has_nulls else 0, bool)
    library.call("take_numbers", len(columns), pieces, wanted.rows, wanted.places, out.itemsize, out, valid)
    return valid if has_nulls else None


def has_spans(columns: Sequence[pa.Array]) -> bool:
    """Whether these are lists of numbers, in which no number is null."""
    kind = columns[0].type
    return pa.types.is_large_list(kind) and is_number(kind.value_type) and not any(c.values.null_count for c in columns)


def find_spans(columns: Sequence[pa.Array], wanted: Wanted) -> Spans:
    """Finds the cells of `large_binary` columns, or of those for which `has_spans` holds."""
    kind, count = columns[0].type, len(wanted.rows)
    item_bytes = 1 if kind == pa.large_binary() else kind.value_type.byte_width
    spans = Spans(np.empty(count, np.uintp), np.empty(count, np.int64))
    pieces = _pieces(columns, wanted, item_bytes)
    library.call("find_spans", len(columns), pieces, wanted.rows, wanted.places, item_bytes, *spans)
    return spans


def join_spans(spans: Spans, out: np.ndarray) -> None:
    """Copies the cells end to end into `out`, which has their items' type and total number."""
    library.call("join_spans", len(spans.lengths), *spans, out.itemsize, out)


def takes_tokens(columns: Sequence[pa.Array]) -> bool:
    """Whether there is a kernel, and it can pad and pack these lists of ids."""
    return bool(library.find()) and has_spans(columns) and columns[0].type.value_type in _STORED_ID_TYPES


def pad_tokens(
    spans: Spans, stored: pa.DataType, vocabulary: Sequence[int], ids: np.ndarray, attention_mask: np.ndarray
) -> np.ndarray:
    """Fills N×L ids and their int8 mask, and returns a mask of the rows that have an id outside the vocabulary.

    `vocabulary` is the largest id, the id to mask or −1, the id to pad with, the number of special ids, and then those.
    """
    count, width = ids.shape
    assert (attention_mask.shape, attention_mask.itemsize, len(spans.lengths)) == (ids.shape, 1, count)
    is_outside, words = np.empty(count, bool), np.array(vocabulary, np.int64)
    library.call(f"pad_{stored}_as_{ids.dtype}", count, *spans, words, width, ids, attention_mask, is_outside)
    return is_outside


def pack_tokens(
    spans: Spans, stored: pa.DataType, runs: np.ndarray, largest_id: int, eos_id: int, arrays: Mapping[str, np.ndarray]
) -> np.ndarray:
    """Copies a run of each span into the flat int32 arrays. Returns the runs that have an id outside the vocabulary."""
    outputs = [arrays[name] for name in ("input_ids", "labels", "position_ids")]
    _starts, counts, targets = runs
    assert all(array.dtype == np.int32 and len(array) >= (counts + targets).max() for array in outputs)
    assert runs.min() >= 0 and len(counts) == len(spans.lengths)
    is_outside = np.empty(len(counts), bool)
    library.call(f"pack_{stored}", len(counts), *spans, *runs, largest_id, eos_id, *outputs, is_outside)
    return np.flatnonzero(is_outside)
