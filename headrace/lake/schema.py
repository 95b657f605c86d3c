"""Settles one type for each column across the files of a table."""

import fnmatch
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import HeadraceError
from headrace.lake import marks, tensors
from headrace.lake.casting import cast, cast_table, contains
from headrace.lake.column_mapping import DROPPED

_PICKLED = ("ray.data.arrow_pickled_object", "arrow.py_extension_type")

CLASS_NAMES = b"headrace.classes"  # the key of a field's metadata that may list the classes of its masks, as JSON
EVERY_COLUMN = "\0every column"  # a pattern that, unlike `*`, also matches the columns that have dots in their names

_last_leaves: tuple[pa.Schema, Mapping[str, list[int]]] = pa.schema([]), {}  # see `leaves_by_name`


def plain_type(kind: pa.DataType) -> pa.DataType:
    """Strip a type of its encoding: no dictionaries or extensions, and 64-bit offsets for windows over 2 GB."""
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
        return pa.struct([(field.name, plain_type(field.type)) for field in kind if DROPPED not in field.name])
    return kind


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _struct_within(kind: pa.DataType) -> pa.StructType | None:
    """Return the struct type of a struct or of a list of structs, and None for any other type."""
    kind = kind.value_type if is_list(kind) else kind
    return kind if pa.types.is_struct(kind) else None


def find_field(fields: pa.Schema | pa.StructType, name: str) -> tuple[list[str], pa.Field] | None:
    """Return a column's path of field names and its field, or None if there is no such column.

    Dots reach into structs and lists of structs, unless a column has the dotted name itself.
    """
    if offsets := fields.get_all_field_indices(name):
        return [name], fields.field(offsets[0])
    dots = [place for place, character in enumerate(name) if character == "."]
    for offset in sorted(offset for dot in dots for offset in fields.get_all_field_indices(name[:dot])):
        field = fields.field(offset)
        struct = _struct_within(field.type)
        if struct is not None and (inner := find_field(struct, name[len(field.name) + 1 :])):
            path, inner_field = inner
            if is_list(field.type):
                inner_field = pa.field(name, pa.large_list(inner_field.type))
            return [field.name, *path], inner_field
    return None


def column_names(fields: pa.Schema | pa.StructType) -> list[str]:
    """Return every name that `find_field` finds, the top level first."""
    structs = {field.name: struct for field in fields if (struct := _struct_within(field.type)) is not None}
    nested = [f"{name}.{inner}" for name, struct in structs.items() for inner in column_names(struct)]
    return [name for name in [field.name for field in fields] + nested if DROPPED not in name]


def expand_patterns(
    wanted: Sequence[str], names: Sequence[str], never_matched: Container[str], top_level: Sequence[str] | None = None
) -> list[str]:
    """Return the wanted columns once each, with a pattern such as `count_*` replaced by the names that it matches.

    A column's own name is never taken for a pattern. A wildcard matches no dot. A pattern that
    matches nothing stays, so that it is reported like any other missing column. If `names` include the fields of
    structs, `top_level` lists the others.
    """
    known, expanded = set(names), []
    for pattern in wanted:
        matches = [] if pattern in known else fnmatch.filter(names, pattern)
        in_reach = [name for name in matches if name.count(".") == pattern.count(".")]
        if pattern == EVERY_COLUMN:
            expanded += [name for name in (names if top_level is None else top_level) if name not in never_matched]
        else:
            expanded += [name for name in in_reach if name not in never_matched] or [pattern]
    return list(dict.fromkeys(expanded))


def leaf_paths(path: tuple[str, ...], kind: pa.DataType) -> list[tuple[str, ...]]:
    """Return the field names that lead to each column chunk of a column, in parquet's order. Lists add none."""
    kind = kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind
    children = [kind.field(number) for number in range(kind.num_fields)]
    named = [((*path, child.name) if pa.types.is_struct(kind) else path, child.type) for child in children]
    return [leaf for child in named for leaf in leaf_paths(*child)] or [path]


def leaves_by_name(schema: pa.Schema) -> Mapping[str, list[int]]:
    """Map each column, and each field within one, to the numbers of its column chunks."""
    global _last_leaves
    last_schema, last = _last_leaves
    if schema.equals(last_schema):  # as for most files of a table
        return last
    by_path, by_name = defaultdict(list), dict[str, list[int]]()
    for number, path in enumerate(leaf for field in schema for leaf in leaf_paths((field.name,), field.type)):
        for depth in range(len(path)):
            by_path[path[: depth + 1]].append(number)
    for path, numbers in by_path.items():
        name = ".".join(path)  # which a column with a dot in its name may share with a struct's field
        if name not in by_name or ((match := find_field(schema, name)) and tuple(match[0]) == path):
            by_name[name] = numbers
    _last_leaves = schema, by_name
    return by_name


def _nested_values(values: pa.Array, path: list[str]) -> pa.Array:
    """Follow a path of struct fields into an array, keeping any lists on the way."""
    if not path:
        return values.storage if isinstance(values, pa.ExtensionArray) else values
    if not is_list(values.type):
        return _nested_values(pc.struct_field(values, [path[0]]), path[1:])
    offsets = np.cumsum([0, *pc.list_value_length(values).fill_null(0).to_numpy()])
    return pa.LargeListArray.from_arrays(offsets, _nested_values(values.flatten(), path), mask=values.is_null())


def select(batch: pa.RecordBatch, field: pa.Field) -> pa.Array:
    """Take a column from a file's rows, in the table's type and layout. It is all null if the file lacks it."""
    match = find_field(batch.schema, field.name)
    if not match or pa.types.is_null(match[1].type):
        return pa.nulls(batch.num_rows, field.type)
    (top, *inner), stored = match
    values, layout = _nested_values(batch[top], inner), field.metadata and tensors.layout_of(stored)
    return tensors.converted(values, layout, field) if layout else cast(values, field.type)


def needs_no_conversion(stored: pa.Schema, field: pa.Field) -> bool:
    """Return whether `select` would give a column of plain numbers just as it is stored."""
    offset = stored.get_field_index(field.name)
    return offset >= 0 and pa.types.is_primitive(field.type) and stored.field(offset).type == field.type


def tensor_shape(field: pa.Field) -> tuple[int, ...] | None:
    """Return the shape that the writer declared for a settled column of flat arrays, if it declared one."""
    layout = tensors.layout_of(field)
    return layout.shape if layout else None


def _plain_fields(name: str, schemas: Mapping[str, pa.Schema]) -> dict[str, pa.Field]:
    """Return the column's field in each file that has it, of the plain type. Raises for pickled objects."""
    stored = {path: match[1] for path, schema in schemas.items() if (match := find_field(schema, name))}
    layouts: dict[str, tensors.Layout] = {}
    for path, field in stored.items():
        if tensors.extension(field)[0] in _PICKLED:
            raise HeadraceError(f"Column {name} of {path} holds pickled objects, which Headrace never loads.")
        try:
            layouts |= {path: layout} if (layout := tensors.layout_of(field)) else {}
        except (ValueError, TypeError, LookupError) as error:
            raise HeadraceError(f"Column {name} of {path} declares no shape that can be read: {error}.") from None
    metadata = tensors.settled_metadata(name, layouts) if layouts else _class_names(name, stored)
    metadata = (metadata or {}) | marks.settled(stored) or None
    plain = {path: pa.field(name, plain_type(field.type), metadata=metadata) for path, field in stored.items()}
    for path in layouts:
        if tensors.is_ragged(plain[path]):
            plain[path] = plain[path].with_type(tensors.ragged_type(plain[path].type))
    return plain


def _class_names(name: str, stored: Mapping[str, pa.Field]) -> dict[bytes, bytes] | None:
    """Return the metadata that names the classes of a column of masks, if any file has it."""
    lists = {names: path for path, field in stored.items() if (names := (field.metadata or {}).get(CLASS_NAMES))}
    if len(lists) > 1:
        first, second, *_ = lists.values()
        raise HeadraceError(f"Column {name} numbers its classes one way in {first}, and another in {second}.")
    return {CLASS_NAMES: min(lists)} if lists else None


def unify(name: str, schemas: Mapping[str, pa.Schema]) -> pa.Field | None:
    """Return a field of the narrowest type that holds the column in every file, or None if no file has it.

    `schemas` is keyed by file path. Raises, naming two files, if their types cannot be joined.
    """
    first_with: dict[pa.Field, str] = {}
    for path, field in _plain_fields(name, schemas).items():
        first_with.setdefault(field, path)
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


def as_declared(stored: pa.Schema, declared: pa.Schema) -> pa.Schema:
    """Return the columns that a file has as part of its table: with those added since, and with widened types.

    What the log cannot express is kept from the file, such as a tensor's shape or an unsigned type.
    """
    types = {field.name: field.type for field in declared}
    fields = [field.with_type(_declared_type(field.type, types[field.name])) for field in stored if field.name in types]
    # A column that is spelled in another case is not a missing one, so it must not become nulls.
    unmatched = {field.name.lower(): field for field in stored if field.name not in types}
    names = {field.name for field in fields}
    added = [unmatched.get(f.name.lower(), pa.field(f.name, f.type)) for f in declared if f.name not in names]
    return pa.schema(fields + added, stored.metadata)


def _declared_type(stored: pa.DataType, declared: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(stored) and pa.types.is_struct(declared):
        return pa.struct(as_declared(pa.schema(list(stored)), pa.schema(list(declared))))
    if is_list(stored) and is_list(declared):
        item = stored.value_field.with_type(_declared_type(stored.value_type, declared.value_type))
        return pa.list_(item, stored.list_size) if pa.types.is_fixed_size_list(stored) else pa.large_list(item)
    if pa.types.is_map(stored) and pa.types.is_map(declared):
        return pa.map_(
            _declared_type(stored.key_type, declared.key_type), _declared_type(stored.item_type, declared.item_type)
        )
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


def type_name(kind: pa.DataType) -> str:
    """Name a type for messages, without Arrow's `large_` prefixes."""
    return str(kind).replace("large_", "")


def has_dictionary(kind: pa.DataType) -> bool:
    return contains(kind, pa.types.is_dictionary)


def expanded(table: pa.Table) -> pa.Table:
    """Return the table with plain values in place of its dictionaries, which repeats each as often as it occurs."""
    fields = [
        field.with_type(plain_type(field.type)) if has_dictionary(field.type) else field for field in table.schema
    ]
    return cast_table(table, pa.schema(fields))
