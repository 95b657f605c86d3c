"""Converts the columns of `data.keep` to NumPy. The result's type depends on the table, never on the batch."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.config.pipeline_settings import Data
from headrace.errors import HeadraceError
from headrace.kernel import columns, library, records
from headrace.lake import tensors
from headrace.lake.schema import is_list, tensor_shape, type_name
from headrace.samples.base import Batch, Cost
from headrace.samples.rows import Rows, list_lengths
from headrace.samples.tokenised import excerpts
from headrace.samples.written import as_written

_SPARK_VECTOR_FIELDS = {"type", "size", "indices", "values"}
_FEWEST_PACKED_COLUMNS = 4


def objects(values: list[Any]) -> np.ndarray:
    """A one-dimensional array of Python objects, even if they are lists that happen to be equally long."""
    return np.fromiter(values, object, len(values))


def _is_number(kind: pa.DataType) -> bool:
    return columns.is_number(kind) or pa.types.is_boolean(kind)


def _fixed_shape(field: pa.Field) -> tuple[int, ...] | None:
    """The shape of each cell, if the column holds arrays of numbers that all have one."""
    kind, sizes = field.type, list[int]()
    while pa.types.is_fixed_size_list(kind):  # polars nests one for each axis
        kind, sizes = kind.value_type, [*sizes, kind.list_size]
    if is_list(field.type) and _is_number(field.type.value_type) and (declared := tensor_shape(field)):
        return declared
    return tuple(sizes) if sizes and _is_number(kind) else None


def _item_type(kind: pa.DataType) -> pa.DataType:
    return _item_type(kind.value_type) if is_list(kind) else kind


def _as_flat_lists(values: pa.Array) -> pa.Array:
    """Fixed-size lists of any depth, as one list for each row."""
    if not is_list(values.type.value_type):
        return values
    inner = values.values.slice(values.offset * values.type.list_size, len(values) * values.type.list_size)
    inner = _as_flat_lists(inner)
    items = inner.values.slice(inner.offset * inner.type.list_size, len(inner) * inner.type.list_size)
    return pa.FixedSizeListArray.from_arrays(items, values.type.list_size * inner.type.list_size, mask=values.is_null())


def _cut(lists: pa.Array, length: int) -> pa.Array:
    """Each list's first `length` items, or if that is negative, its last ones. A null list stays null."""
    lengths = list_lengths(lists).astype(np.int64)
    if lengths.max(initial=0) <= abs(length):
        return lists
    counts = np.minimum(lengths, abs(length))
    starts = lengths - counts if length < 0 else np.zeros_like(counts)
    return excerpts(lists, np.arange(len(lists)), starts, counts)


def _is_typed(field: pa.Field) -> bool:
    """Whether NumPy can hold a column's values as they are: it has no nulls, or has NaN or NaT for them."""
    kind = field.type
    has_nan_or_nat = pa.types.is_floating(kind) or pa.types.is_timestamp(kind) or pa.types.is_date(kind)
    return has_nan_or_nat or (not field.nullable and (_is_number(kind) or bool(_fixed_shape(field))))


def _numbers(values: pa.Array) -> np.ndarray:
    """As `to_numpy`, but the result may be written to. Pass only a copy, never what a row store holds."""
    array = values.to_numpy(zero_copy_only=False)
    if array.flags.writeable or not len(array):
        return array
    return np.frombuffer(values.buffers()[1], array.dtype, len(array), values.offset * array.itemsize)


def to_numpy(values: pa.Array, field: pa.Field) -> np.ndarray:
    """Converts one column's values to an array with an entry for each row.

    Floats, timestamps and dates become typed arrays. So do integers, booleans and fixed-shape tensors, unless the
    column may hold nulls. Ragged tensors become an array for each row, and all else becomes Python objects.
    """
    if _is_typed(field):
        shape = _fixed_shape(field)
        return _numbers(_as_flat_lists(values).flatten()).reshape(len(values), *shape) if shape else _numbers(values)
    if _is_spark_vector(field.type):
        return objects([vector and _dense(vector) for vector in values.to_pylist()])
    try:
        return objects(tensors.arrays(*values.flatten()) if tensors.is_ragged(field) else values.to_pylist())
    except (OverflowError, ValueError) as error:
        raise HeadraceError(
            f"data.keep: column {field.name} holds a value that Python cannot ({error}). "
            "Keep its fields one by one, with dots, or leave it out."
        ) from None


def _python_values(values: pa.Array, field: pa.Field) -> Any:
    """What was written as a tensor or as a Spark ML vector is an array."""
    shape = tensor_shape(field)
    if shape and not _is_typed(field):
        return tensors.arrays(values, pa.repeat(pa.scalar(shape), len(values)))
    is_array = shape or tensors.is_ragged(field) or _is_spark_vector(field.type)
    return to_numpy(values, field) if is_array else as_written(values, field)


def _is_spark_vector(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and set(kind.names) == _SPARK_VECTOR_FIELDS


def _dense(vector: dict[str, Any]) -> np.ndarray:
    """Converts a Spark ML vector to a dense array. Type 0 marks a sparse one."""
    if vector["type"]:
        return np.array(vector["values"], np.float64)
    dense = np.zeros(vector["size"])
    dense[vector["indices"]] = vector["values"]
    return dense


class KeptColumns:
    """Makes the arrays of the kept columns, as `data.nulls`, `data.lists` and `data.list_length` ask.

    `of_task` lists the columns that the task reads too. Raises `HeadraceError` if those settings cannot act.
    """

    def __init__(self, fields: Sequence[pa.Field], data: Data, of_task: Collection[str]) -> None:
        self.fields, self._data = list(fields), data
        numbers = {f.name for f in fields if data.nulls != "objects" and (_is_number(f.type) or _fixed_shape(f))}
        lists = [f for f in fields if is_list(f.type) and _is_number(f.type.value_type) and not _fixed_shape(f)]
        self._lists = {field.name for field in lists if data.lists != "objects"}
        if data.lists != "objects" and not lists:
            raise HeadraceError(f"data.lists={data.lists} needs a column of lists of numbers in data.keep.")
        if data.list_length and not lists:
            raise HeadraceError(f"data.list_length={data.list_length} needs a column of lists of numbers in data.keep.")
        self._cut_to = {field.name: data.list_length for field in lists if data.list_length}
        self._width = abs(data.list_length or 0)  # of padded lists; 0 stands for the batch's longest
        self._fills = {f.name: self._fill_value(f) for f in fields if f.name in numbers or f.name in self._lists}
        if data.nulls != "objects" and not self._fills:
            raise HeadraceError(f"data.nulls={data.nulls} needs a column of numbers in data.keep.")
        added = {field.name + suffix for field in fields for suffix in self._suffixes(field.name)}
        if taken := [field.name for field in fields if field.name in added]:
            raise HeadraceError(f"data.keep names {taken[0]}, but data.nulls or data.lists makes one. Leave it out.")
        self._packable = [field for field in fields if columns.is_number(field.type) and field.name not in of_task]
        typed = [field for field in fields if field.name in self._fills or _is_typed(field)]
        self.list_names = {field.name for field in fields if is_list(field.type) or pa.types.is_map(field.type)}
        self.has_objects = len(typed) < len(fields)
        self.cost = Cost(5e-9 * len(typed) + 1e-6 * (len(fields) - len(typed)), sum(map(self._row_bytes, typed)))

    def _suffixes(self, name: str) -> list[str]:
        mask = ["_mask"] if name in self._fills and self._data.nulls == "mask" else []
        return [*mask, "_lengths", "_offsets"] if name in self._lists else mask

    def _row_bytes(self, field: pa.Field) -> int:
        item = _item_type(field.type)
        return math.prod(_fixed_shape(field) or (self._width or 1,)) * max(1, item.bit_width // 8)

    def _fill_value(self, field: pa.Field) -> pa.Scalar:
        kind, value = _item_type(field.type), self._data.fill_value
        if not field.nullable and not is_list(field.type):  # it has nothing to fill
            return pa.scalar(0).cast(kind)
        with suppress(pa.ArrowException, OverflowError):
            fill = pa.scalar(value).cast(kind)
            is_rounded = pa.types.is_floating(kind) and math.isfinite(fill.as_py()) == math.isfinite(value)
            if fill.as_py() == value or is_rounded:
                return fill
        raise HeadraceError(
            f"data.fill_value={value} does not fit {field.name}, a column of {type_name(kind)}. To give each column "
            "a value of its own, set data.nulls=mask and fill in a batch step."
        )

    def packed(self, table: pa.Table) -> pa.Table:
        """A row group with its kept numbers as records, if they are many. Only `batches` can then read those."""
        if len(self._packable) < _FEWEST_PACKED_COLUMNS or not library.find():
            return table
        return records.pack(table, [field.name for field in self._packable])

    def batches(self, rows: Rows, *, size: int, steps: int, padding_rows: int = 0) -> list[Batch]:
        """The arrays of `steps` batches of `size` rows. The last `padding_rows` of those lie past the end of `rows`."""
        batches: list[Batch] = [{} for _ in range(steps)]
        for field, whole_column in self._columns(rows):
            name, values = field.name, whole_column.slice(0, size * steps - padding_rows)
            whole = {f"{name}_mask": _numbers(values.is_valid())} if "_mask" in self._suffixes(name) else {}
            if name in self._lists:
                if padding_rows:
                    values = pa.concat_arrays([values, pa.array([[]] * padding_rows, values.type)])
                for n, batch in enumerate(batches):
                    batch |= self._list_arrays(values.slice(n * size, size), name)
            else:
                whole = {name: self._array(values, field), **whole}
            for key, array in whole.items():
                if padding_rows:
                    blank = None if array.dtype == object else np.zeros((), array.dtype)
                    array = np.concatenate([array, np.full((padding_rows, *array.shape[1:]), blank, array.dtype)])
                for n, batch in enumerate(batches):
                    batch[key] = array[n * size : (n + 1) * size]
        return batches

    def cells(self, rows: Rows, *, in_numpy: bool) -> dict[str, Any]:
        """Each column's value for each row, for a function of single samples.

        With `in_numpy`, the values are those of a batch. Otherwise they are as they were written, and taking one that
        cannot be read raises `BadRow`.
        """
        cells: dict[str, Any] = {}
        for field, values in self._columns(rows):
            as_in_a_batch = in_numpy or field.name in self._fills
            cells[field.name] = self._array(values, field) if as_in_a_batch else _python_values(values, field)
            if "_mask" in self._suffixes(field.name):
                cells[f"{field.name}_mask"] = _numbers(values.is_valid())
        return cells

    def _columns(self, rows: Rows) -> Iterator[tuple[pa.Field, pa.Array]]:
        unpacked = rows.unpacked(self._packable) if self._packable else {}
        for field in self.fields:
            values = unpacked[field.name] if field.name in unpacked else rows.column(field.name)
            yield field, _cut(values, self._cut_to[field.name]) if field.name in self._cut_to else values

    def _array(self, values: pa.Array, field: pa.Field) -> np.ndarray:
        if field.name not in self._fills:
            return to_numpy(values, field)
        if shape := _fixed_shape(field):
            return self._padded(_as_flat_lists(values), field.name, math.prod(shape))[0].reshape(len(values), *shape)
        return self._without_nulls(values, field.name)

    def _without_nulls(self, values: pa.Array, name: str) -> np.ndarray:
        return _numbers(values.fill_null(self._fills[name]) if values.null_count else values)

    def _flat(self, lists: pa.Array, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The lists' values end to end, and their lengths. A null list is empty."""
        values = lists.flatten()
        if (lists.null_count or values.null_count) and self._data.nulls == "objects":
            raise HeadraceError(
                f"data.lists={self._data.lists} cannot hold the nulls in {name}. Set data.nulls to fill or mask."
            )
        return self._without_nulls(values, name), list_lengths(lists).astype(np.int64)

    def _padded(self, lists: pa.Array, name: str, width: int) -> tuple[np.ndarray, np.ndarray]:
        """The lists padded to `width`, or if that is 0 to the longest, and their lengths."""
        values, lengths = self._flat(lists, name)
        longest = int(lengths.max(initial=0))
        padded = np.full((len(lists), width or longest), self._fills[name].as_py(), values.dtype)
        padded[np.arange(padded.shape[1]) < lengths[:, None]] = values
        return padded, lengths

    def _list_arrays(self, lists: pa.Array, name: str) -> Batch:
        if self._data.lists == "padded":
            return dict(zip((name, f"{name}_lengths"), self._padded(lists, name, self._width), strict=True))
        values, lengths = self._flat(lists, name)
        return {name: values, f"{name}_offsets": np.concatenate([[0], np.cumsum(lengths)])}
