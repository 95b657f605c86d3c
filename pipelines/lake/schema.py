"""Settles one type for each column across the files of a table."""

import json
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipelines.core.errors import HeadraceError

_SHAPE = b"headrace.shape"
_PICKLED = ("ray.data.arrow_pickled_object", "arrow.py_extension_type")


def plain_type(kind: pa.DataType) -> pa.DataType:
    """The type without its encoding: no dictionaries or extensions, and 64-bit offsets for windows over 2 GB."""
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if kind in (pa.string(), pa.string_view()):
        return pa.large_string()
    if kind in (pa.binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(kind):
        return pa.large_binary()
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return pa.large_list(plain_type(kind.value_type))
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(plain_type(kind.value_type), kind.list_size)
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, plain_type(field.type)) for field in kind])
    return kind


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _struct_within(kind: pa.DataType) -> pa.StructType | None:
    """The type itself, or the items of a list, if that is a struct."""
    kind = kind.value_type if is_list(kind) else kind
    return kind if pa.types.is_struct(kind) else None


def find_field(fields: pa.Schema | pa.StructType, name: str) -> tuple[list[str], pa.Field] | None:
    """The path and field of a column. Dots reach into structs and lists of them, unless a column has that name."""
    for field in fields:
        if field.name == name:
            return [name], field
    for field in fields:
        struct = _struct_within(field.type) if name.startswith(field.name + ".") else None
        if struct is not None and (inner := find_field(struct, name[len(field.name) + 1 :])):
            path, found = inner
            return [field.name, *path], pa.field(name, pa.large_list(found.type)) if is_list(field.type) else found
    return None


def column_names(fields: pa.Schema | pa.StructType) -> list[str]:
    """Every name that `find_field` finds, the top level first."""
    structs = {field.name: struct for field in fields if (struct := _struct_within(field.type)) is not None}
    return [f.name for f in fields] + [f"{name}.{inner}" for name, s in structs.items() for inner in column_names(s)]


def leaf_names(name: str, kind: pa.DataType) -> list[str]:
    """For each column chunk that stores a column, in parquet's order, its dotted name. Lists add nothing to it."""
    kind = kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind
    children = [kind.field(number) for number in range(kind.num_fields)]
    named = [(f"{name}.{child.name}" if pa.types.is_struct(kind) else name, child.type) for child in children]
    return [leaf for child in named for leaf in leaf_names(*child)] or [name]


def _reach(values: pa.Array, path: list[str]) -> pa.Array:
    if not path:
        return values.storage if isinstance(values, pa.ExtensionArray) else values
    if not is_list(values.type):
        return _reach(pc.struct_field(values, [path[0]]), path[1:])
    offsets = np.cumsum([0, *pc.list_value_length(values).fill_null(0).to_numpy()])
    return pa.LargeListArray.from_arrays(offsets, _reach(values.flatten(), path), mask=values.is_null())


def select(batch: pa.RecordBatch, field: pa.Field) -> pa.Array:
    """A column of a file's rows in the table's type. It is null where the file lacks it."""
    found = find_field(batch.schema, field.name)
    if not found:
        return pa.nulls(batch.num_rows, field.type)
    top, *inner = found[0]
    return _reach(batch[top], inner).cast(field.type)


def _extension(field: pa.Field) -> tuple[str, bytes]:
    """A field's extension name and metadata, whether or not this process has registered the type."""
    kind, metadata = field.type, field.metadata or {}
    if isinstance(kind, pa.FixedShapeTensorType) or hasattr(kind, "shape"):
        return kind.extension_name, json.dumps(list(kind.shape)).encode()
    name = getattr(kind, "extension_name", None) or metadata.get(b"ARROW:extension:name", b"").decode()
    return name, metadata.get(b"ARROW:extension:metadata", b"")


def _plain_field(name: str, field: pa.Field, path: str) -> pa.Field:
    extension, details = _extension(field)
    if extension in _PICKLED:
        raise HeadraceError(f"Column {name} of {path} holds pickled objects, which Headrace never loads.")
    is_tensor = "tensor" in extension and details.startswith(b"[")
    shape = details if is_tensor else (field.metadata or {}).get(_SHAPE)
    return pa.field(name, plain_type(field.type), metadata={_SHAPE: shape} if shape else None)


def tensor_shape(field: pa.Field) -> tuple[int, ...] | None:
    """The shape that the writer declared for a column of flat arrays."""
    shape = (field.metadata or {}).get(_SHAPE)
    return tuple(json.loads(shape)) if shape else None


def unify(name: str, schemas: Mapping[str, pa.Schema]) -> pa.Field | None:
    """The narrowest type that holds the column in every file (given by path), or None if no file has it."""
    first_with: dict[pa.Field, str] = {}
    for path, schema in schemas.items():
        if found := find_field(schema, name):
            first_with.setdefault(_plain_field(name, found[1], path), path)
    if not first_with:
        return None
    unified, source = next(iter(first_with.items()))
    for field, path in first_with.items():
        try:
            wider = pa.unify_schemas([pa.schema([unified]), pa.schema([field])], promote_options="permissive")[0]
        except (pa.ArrowTypeError, pa.ArrowInvalid):
            raise HeadraceError(
                f"Column {name} is {type_name(unified.type)} in {source} but {type_name(field.type)} in {path}. "
                "Rewrite one of them, or leave it out with a glob or a filter on a partition key."
            ) from None
        if wider.type != unified.type:
            unified, source = wider, path
    return unified


def type_name(kind: pa.DataType) -> str:
    return str(kind).replace("large_", "")
