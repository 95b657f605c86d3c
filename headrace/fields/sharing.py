"""Settles what a snapshot stores in a column that several fields read, since it has room for one version."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import permutations

from headrace.errors import HeadraceError
from headrace.fields.base import Field
from headrace.fields.image import Image
from headrace.fields.tokens import Tokens


def with_shared_sizes(fields: Mapping[str, Field]) -> dict[str, Field]:
    """The open fields. The images of a column are stored at the largest size that any of them needs."""
    shared, images = dict(fields), [field for field in fields.values() if isinstance(field, Image)]
    for field in images:
        largest = max(other.snapshot_size or 0 for other in images if other.column == field.column)
        if "snapshot_size" in field.auto and field.snapshot_size != largest:
            shared[field.name] = replace(field, snapshot_size=largest)
    return shared


def stored_by(fields: Mapping[str, Field], kept: Collection[str]) -> dict[str, Field]:
    """The fields that change their columns for a snapshot. Text that is also read in another way stays text."""
    stored = dict(fields)
    for field in fields.values():
        if isinstance(field, Tokens) and field.is_added and set(field.columns().values()) & set(kept):
            del stored[field.name]
    for field, other in permutations(fields.values(), 2):
        for column in set(field.columns().values()) & set(other.columns().values()):
            if not (own := field.stored_as(column)) or own == other.stored_as(column):
                continue
            if not isinstance(field, Tokens):
                raise HeadraceError(
                    f"A snapshot stores one version of column {column}, but the fields {field.name} and {other.name} "
                    "need different ones. Give them the same values, or set snapshot.enabled=false."
                )
            stored.pop(field.name, None)
    return stored
