"""Brings the schema of a file into line with the one that its table's log declares."""

import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.lake.column_mapping import DROPPED, FIELD_ID, ColumnMapping
from headrace.lake.schema import is_list, plain_type


def as_declared(stored: pa.Schema, declared: pa.Schema) -> pa.Schema:
    """Return the columns that a file has as part of its table: with those added since, and with widened types.

    What the log cannot express is kept from the file, such as a tensor's shape or an unsigned type.
    """
    return pa.schema(_fields(list(stored), list(declared)), stored.metadata)


def refuse_unmatched(url: str, stored: pa.Schema, mapping: ColumnMapping | None) -> None:
    """Raise if there is no way to tell a file's columns, which would all be taken for null."""
    if mapping and all(DROPPED in field.name and FIELD_ID not in (field.metadata or {}) for field in stored):
        raise HeadraceError(
            f"The columns of {url} have no field ids, nor any name that its table maps to a column. Rewrite that file, "
            "or for Iceberg set the table's schema.name-mapping.default."
        )


def _fields(stored: list[pa.Field], declared: list[pa.Field]) -> list[pa.Field]:
    types = {field.name: field.type for field in declared}
    fields = [field.with_type(_type(field.type, types[field.name])) for field in stored if field.name in types]
    # A column that is spelled in another case is not a missing one, so it must not become nulls.
    unmatched = {field.name.lower(): field for field in stored if field.name not in types}
    names = {field.name for field in fields}
    return fields + [unmatched.get(f.name.lower(), pa.field(f.name, f.type)) for f in declared if f.name not in names]


def _type(stored: pa.DataType, declared: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(stored) and pa.types.is_struct(declared):
        return pa.struct(_fields(list(stored), list(declared)))
    if is_list(stored) and is_list(declared):
        item = stored.value_field.with_type(_type(stored.value_type, declared.value_type))
        return pa.list_(item, stored.list_size) if pa.types.is_fixed_size_list(stored) else pa.large_list(item)
    if pa.types.is_map(stored) and pa.types.is_map(declared):
        return pa.map_(_type(stored.key_type, declared.key_type), _type(stored.item_type, declared.item_type))
    if pa.types.is_timestamp(stored) and pa.types.is_timestamp(declared):
        return pa.timestamp(stored.unit, declared.tz)  # Spark's INT96 has no zone
    return declared if _was_widened(stored, declared) else stored


def _was_widened(stored: pa.DataType, declared: pa.DataType) -> bool:
    if isinstance(stored, pa.BaseExtensionType):
        return False
    stored, declared = plain_type(stored), plain_type(declared)
    if pa.types.is_signed_integer(stored):
        return declared not in (stored, pa.int32())  # which is Iceberg's name for all smaller integers too
    is_text_as_bytes = (stored, declared) == (pa.large_binary(), pa.large_string())  # as Hive and Impala write it
    may_widen = stored in (pa.null(), pa.float32(), pa.date32()) or pa.types.is_decimal(stored)
    return is_text_as_bytes or (may_widen and stored != declared)
