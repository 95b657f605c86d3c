"""Gives a file's columns the names that its table has for them, which may have changed since it was written."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import pyarrow as pa

DROPPED = "\0dropped "  # goes before the name of a column that the table no longer has, since a new one may take it
FIELD_ID = b"PARQUET:field_id"


class Column(NamedTuple):
    """A column of a table, or a field of a struct. As JSON it is a list, which `renamed_schema` takes as well."""

    name: str
    field_id: int | None  # None if files are matched by `stored_names` alone
    stored_names: Sequence[str]  # what it may be called in a file that has no field ids
    fields: Sequence["Column"]  # of the struct that it is, or that its lists or its map's values hold


ColumnMapping = Sequence[Column]


def mapping_of(kind: pa.DataType, stored_as: Callable[[pa.Field], tuple[int | None, list[str]]]) -> list[Column]:
    """Map the fields of a table's struct type. `stored_as` gives a field's `field_id` and `stored_names`."""
    if pa.types.is_struct(kind):
        return [Column(field.name, *stored_as(field), mapping_of(field.type, stored_as)) for field in kind]
    if pa.types.is_map(kind):
        return mapping_of(kind.item_type, stored_as)
    return mapping_of(kind.value_type, stored_as) if kind.num_fields else []


def renamed_batch(batch: pa.RecordBatch, mapping: ColumnMapping | None) -> pa.RecordBatch:
    """Some columns of a file, under the table's names. Nothing is copied."""
    if mapping is None:
        return batch
    schema = renamed_schema(batch.schema, mapping)
    columns = [c.view(f.type) if c.type != f.type else c for c, f in zip(batch.columns, schema, strict=True)]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def renamed_schema(schema: pa.Schema, mapping: ColumnMapping | None) -> pa.Schema:
    if mapping is None:
        return schema
    columns = [Column(*column) for column in mapping]
    by_id = {str(column.field_id).encode(): column for column in columns if column.field_id is not None}
    by_name = {name: column for column in columns for name in column.stored_names}
    renamed = []
    for field in schema:
        field_id = (field.metadata or {}).get(FIELD_ID)
        if column := by_id.get(field_id) if by_id and field_id else by_name.get(field.name):
            renamed.append(field.with_name(column.name).with_type(_renamed_type(field.type, column.fields)))
        else:
            renamed.append(field.with_name(DROPPED + field.name))
    return pa.schema(renamed, schema.metadata)


def _renamed_type(kind: pa.DataType, fields: ColumnMapping) -> pa.DataType:
    if not fields:
        return kind
    if pa.types.is_struct(kind):
        return pa.struct(renamed_schema(pa.schema(list(kind)), fields))
    if pa.types.is_map(kind):
        return pa.map_(kind.key_field, kind.item_field.with_type(_renamed_type(kind.item_type, fields)))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        as_list = pa.list_ if pa.types.is_list(kind) else pa.large_list
        return as_list(kind.value_field.with_type(_renamed_type(kind.value_type, fields)))
    return kind
