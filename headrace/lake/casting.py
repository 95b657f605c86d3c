"""Casts nested arrays. pyarrow 27 gives a field of the null type a wrong length if it lies within a list."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def contains(kind: pa.DataType, is_wanted: Callable[[pa.DataType], bool]) -> bool:
    """Return whether a type, or one at any depth within it, is of some kind."""
    return is_wanted(kind) or any(contains(kind.field(n).type, is_wanted) for n in range(kind.num_fields))


def cast_table(table: pa.Table, schema: pa.Schema) -> pa.Table:
    if not any(contains(kind, pa.types.is_null) for kind in schema.types):
        return table.cast(schema)
    columns = [pa.chunked_array([cast(chunk, f.type) for chunk in table[f.name].chunks], f.type) for f in schema]
    return pa.table(columns, schema=schema)


def cast(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """As `values.cast(kind)`. Whatever holds a null type is put together here, and pyarrow casts only the rest."""
    if not contains(kind, pa.types.is_null):
        return values.cast(kind)
    if values.type == kind:
        return values
    if pa.types.is_null(values.type):
        return pa.nulls(len(values), kind)
    if isinstance(values, pa.ExtensionArray):
        return cast(values.storage, kind)
    mask = values.is_null()
    if pa.types.is_struct(kind):
        children = dict(zip(values.type.names, values.flatten(), strict=True))
        arrays = [cast(children.get(field.name, pa.nulls(len(values))), field.type) for field in kind]
        return pa.StructArray.from_arrays(arrays, fields=list(kind), mask=mask)
    if pa.types.is_map(kind):
        keys, items = cast(values.keys, kind.key_type), cast(values.items, kind.item_type)
        return pa.MapArray.from_arrays(values.offsets.to_numpy(), keys, items, type=kind, mask=mask)
    if pa.types.is_fixed_size_list(kind):
        items = values.values.slice(values.offset * kind.list_size, len(values) * kind.list_size)
        return pa.FixedSizeListArray.from_arrays(cast(items, kind.value_type), type=kind, mask=mask)
    offsets = np.cumsum([0, *pc.list_value_length(values).fill_null(0).to_numpy()])
    lists = pa.LargeListArray if pa.types.is_large_list(kind) else pa.ListArray
    return lists.from_arrays(offsets, cast(values.flatten(), kind.value_type), type=kind, mask=mask)
