"""Settles one type for each column that is read, across all of a table's files."""

import pyarrow as pa

from headrace.errors import HeadraceError, suggest
from headrace.lake.listing import Listing
from headrace.lake.schema import column_names, find_field, type_name, unify
from headrace.lake.selection import Selection


def known_names(listing: Listing, schemas: dict[str, pa.Schema]) -> list[str]:
    return list(dict.fromkeys([*listing.partitions, *(name for s in schemas.values() for name in column_names(s))]))


def settle_types(selection: Selection, listing: Listing, schemas: dict[str, pa.Schema]) -> pa.Schema:
    """Return one type for each needed or filtered column. Raises if a column is missing or unfit for its use."""
    asked_by = dict.fromkeys(selection.filter.columns, selection.filter.label) if selection.filter else {}
    asked_by |= dict.fromkeys(selection.optional, "data.keep")
    asked_by |= {name: f"{setting}={name}" for name, setting in selection.required.items()}
    fields = []
    for name, setting in asked_by.items():
        if name in listing.partitions:
            fields.append(pa.field(name, listing.partitions[name].type))
            continue
        if not (unified := unify(name, schemas)):
            known = known_names(listing, schemas)
            is_filter = selection.filter and setting == selection.filter.label
            column = f"column {name}" + (", nor one that it matches," if set("*?[") & set(name) else "")
            raise HeadraceError(
                f"{setting}: there is no {column} in {selection.quoted_path}. {suggest(name, known)}"
                + (f" For the text, write '{name}'." if is_filter else "")
                + (f" For several, write [{name}]." if setting == "data.keep" and "," in name else "")
            )
        lacking = next((path for path, schema in schemas.items() if not find_field(schema, name)), None)
        if lacking and name in selection.required:
            having = next(path for path, schema in schemas.items() if find_field(schema, name))
            raise HeadraceError(
                f"{setting}: column {name} is in {having} but not in {lacking}. "
                "Leave that file out with a glob or a filter on a partition key."
            )
        if name == selection.label and "struct" in str(unified.type):
            raise HeadraceError(f"{setting} holds {type_name(unified.type)}. Name one of its fields, as {name}.field.")
        if name == selection.label and selection.balance and pa.types.is_nested(unified.type):
            raise HeadraceError(
                f"sampling.balance needs one label a row, but {setting} holds lists. Use sampling.weight."
            )
        fields.append(unified)
    return pa.schema(fields)
