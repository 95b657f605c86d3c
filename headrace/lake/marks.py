"""Remembers which parts of a column were written as JSON, UUIDs or booleans, though they are read as text or bytes.

The marks lie in a settled field's metadata, which is saved with an index but is no part of its fingerprint.
"""

import json
from collections.abc import Iterator, Mapping

import pyarrow as pa

MARKS = b"headrace.marks"
JSON, UUID, BOOLEAN = "JSON", "a UUID", "a boolean"
_EXTENSIONS = {"arrow.json": JSON, "arrow.uuid": UUID, "arrow.bool8": BOOLEAN}
_UNMARKED = "a plain value"

# The way from a cell to a part of it: a struct's field by its name, and a list's items or a map's entries by None.
Path = tuple[str | None, ...]


def marks_of(field: pa.Field) -> dict[Path, str]:
    """Return what each marked part of a settled column was written as. If files differ, it is a text that says how."""
    return {tuple(path): mark for path, mark in json.loads((field.metadata or {}).get(MARKS, "[]"))}


def settled(stored: Mapping[str, pa.Field]) -> dict[bytes, bytes]:
    """Return the metadata that marks a column, given its field in each file or source, by name."""
    first_with: dict[Path, dict[str, str]] = {}
    for name, field in stored.items():
        for path, mark in (dict(_leaves(field.type, ())) | marks_of(field)).items():
            first_with.setdefault(path, {}).setdefault(mark, name)
    marks = [
        (path, min(own) if len(own) == 1 else " but ".join(f"{mark} in {name}" for mark, name in own.items()))
        for path, own in first_with.items()
        if own.keys() != {_UNMARKED}
    ]
    return {MARKS: json.dumps(marks).encode()} if marks else {}


def marked_as(field: pa.Field, others: Mapping[str, pa.Field]) -> pa.Field:
    """Return a settled field with the marks of the fields that it stands for."""
    marks = settled(others)
    return field.with_metadata((field.metadata or {}) | marks) if marks else field


def _leaves(kind: pa.DataType, path: Path) -> Iterator[tuple[Path, str]]:
    if isinstance(kind, pa.BaseExtensionType) and kind.extension_name in _EXTENSIONS:
        yield path, _EXTENSIONS[kind.extension_name]
    elif isinstance(kind, pa.BaseExtensionType):
        yield from _leaves(kind.storage_type, path)
    elif pa.types.is_map(kind):
        yield from _leaves(kind.key_type, (*path, None, "key"))
        yield from _leaves(kind.item_type, (*path, None, "value"))
    elif kind.num_fields:
        for child in map(kind.field, range(kind.num_fields)):
            yield from _leaves(child.type, (*path, child.name if pa.types.is_struct(kind) else None))
    elif not pa.types.is_null(kind):
        yield path, _UNMARKED
