"""Settles the types of a table's columns from its files' footers, without holding all of those at once."""

import json
import threading
from collections.abc import Callable, Collection

import pyarrow as pa

from headrace.errors import HeadraceError, suggest
from headrace.lake.column_mapping import DROPPED, FIELD_ID
from headrace.lake.listing import Listing
from headrace.lake.parquet import FOOTER_BUDGET_BYTES, NotParquet, ParquetFile
from headrace.lake.schema import as_declared, column_names, find_field, type_name, unify
from headrace.lake.selection import Selection
from headrace.urls import redact_url


class Footers:
    """The schemas of a table's files. Call `add` for each file, on any threads. `label` names the label column."""

    def __init__(self, label: str | None) -> None:
        self._label, self._lock = label, threading.Lock()
        self.schemas: dict[ParquetFile, pa.Schema] = {}  # one object for all files that agree
        self.num_groups: dict[ParquetFile, int] = {}
        self._distinct: dict[bytes, pa.Schema] = {}
        self._has_rows: dict[ParquetFile, bool] = {}
        self._class_names: dict[tuple[str, ...], str] = {}  # with a file that has them
        self._held_bytes = self._largest_bytes = 0

    def add(self, file: ParquetFile) -> bool:
        """Return whether the file is parquet. The first files stay open, for the scan that follows."""
        try:
            file.open()
        except NotParquet:
            return False
        if file.path.encode(errors="replace").decode() != file.path:
            raise HeadraceError(f"The name of {file.url} is not UTF-8. Rename it.")
        has_rows = any(file.group_rows)
        key, names = file.schema.remove_metadata().serialize().to_pybytes(), _class_names(file.schema, self._label)
        with self._lock:
            self.schemas[file], self._has_rows[file] = self._distinct.setdefault(key, file.schema), has_rows
            self.num_groups[file] = len(file.group_rows)
            if names is not None and has_rows:
                self._class_names[names] = file.url
            self._held_bytes += file.footer_bytes
            self._largest_bytes = max(self._largest_bytes, file.footer_bytes)
            if self._held_bytes > FOOTER_BUDGET_BYTES and len(self.schemas) > 1:
                file.close()
        return True

    def most_threads(self, allowed: int) -> int:
        """Return how many files may be open at once, judging by the largest footer so far."""
        return min(allowed, max(2, FOOTER_BUDGET_BYTES // max(1, self._largest_bytes)))

    def distinct_schemas(self, files: Collection[ParquetFile], listing: Listing) -> dict[str, pa.Schema]:
        """Return each distinct schema, as any log declares it, by the URL of the first of these files that has it.

        Files without rows are left out, if there are others: writers often give them a guessed schema.
        """
        first: dict[tuple[int, int], ParquetFile] = {}
        for file in list(filter(self._has_rows.get, files)) or files:
            first.setdefault((id(self.schemas[file]), listing.origin(file.path)[0]), file)
        schemas = {}
        for (_, origin), file in first.items():
            url, stored = redact_url(file.url), self.schemas[file]
            declared = listing.declared_schemas.get(origin, listing.log.schema)
            if file.column_mapping and all(DROPPED in f.name and FIELD_ID not in (f.metadata or {}) for f in stored):
                raise HeadraceError(  # they would all be taken for null
                    f"The columns of {url} have no field ids, nor any name that its table maps to a column. Rewrite "
                    "that file, or for Iceberg set the table's schema.name-mapping.default."
                )
            schemas[url] = stored if declared is None else as_declared(stored, declared)
        return schemas

    def class_names(self) -> tuple[str, ...] | None:
        """Return the label column's names if it is a Hugging Face ClassLabel. Raises if files disagree on them."""
        longest = max(self._class_names, key=len, default=())
        if other := next((names for names in self._class_names if names != longest[: len(names)]), None):
            raise HeadraceError(
                f"The numbers in column {self._label} stand for other classes in {self._class_names[other]} than in "
                f"{self._class_names[longest]}. Rewrite one of them, or leave it out with a glob."
            )
        return longest if self._class_names else None

    def check_widening(self, settled: pa.Schema) -> None:
        """Raise if a file's statistics show that its integers would lose digits in a column settled as float.

        Otherwise one file's integers may join another's floats, a mix that pandas often writes.
        """
        floats = [field.name for field in settled if pa.types.is_floating(field.type)]
        integers = {
            id(schema): [name for name in floats if _has_type(schema, name, pa.types.is_integer)]
            for schema in self._distinct.values()
        }
        for file, schema in self.schemas.items():
            for name in integers[id(schema)]:
                statistics = list(file.open().statistics(name))
                if any(stats and stats.has_min_max and max(-stats.min, stats.max) > 2**53 for stats in statistics):
                    other = next(f for f, own in self.schemas.items() if _has_type(own, name, pa.types.is_floating))
                    raise HeadraceError(
                        f"Column {name} is a float in {other.url}, but in {file.url} it holds integers too large "
                        "for one. Rewrite one of them, or leave it out with a glob or a filter on a partition key."
                    )
            if integers[id(schema)]:
                file.close()


def known_names(listing: Listing, schemas: dict[str, pa.Schema]) -> list[str]:
    return list(dict.fromkeys([*listing.partitions, *(name for s in schemas.values() for name in column_names(s))]))


def top_level_names(listing: Listing, schemas: dict[str, pa.Schema]) -> list[str]:
    stored = [name for schema in schemas.values() for name in schema.names if DROPPED not in name]
    return list(dict.fromkeys([*listing.partitions, *stored]))


def settle_types(selection: Selection, listing: Listing, schemas: dict[str, pa.Schema]) -> pa.Schema:
    """Return one type for each needed or filtered column. Raises if a column is missing or unfit for its use."""
    asked_by = dict.fromkeys(selection.filter.columns, selection.filter.label) if selection.filter else {}
    asked_by |= dict.fromkeys(selection.optional, "data.keep")
    required = {**({selection.share_key: "data.val_key"} if selection.share_key else {}), **selection.required}
    asked_by |= {name: f"{setting}={name}" for name, setting in required.items()}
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
                + (" That setting acts on the stored columns, before prepare." if selection.for_prepare else "")
                + (f" For the text, write '{name}'." if is_filter else "")
                + (f" For several, write [{name}]." if setting == "data.keep" and "," in name else "")
            )
        lacking = next((path for path, schema in schemas.items() if not find_field(schema, name)), None)
        if lacking and name in required:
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


def _has_type(schema: pa.Schema, name: str, is_type: Callable[[pa.DataType], bool]) -> bool:
    match = find_field(schema, name)
    return match is not None and is_type(match[1].type)


def _class_names(schema: pa.Schema, column: str | None) -> tuple[str, ...] | None:
    """Return the names of a column's classes, if Hugging Face's metadata declares it a ClassLabel or a list of them."""

    def item(feature: dict | list) -> dict:
        if isinstance(feature, list):
            return item(feature[0])
        return item(feature["feature"]) if "_type" in feature and "feature" in feature else feature

    try:
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        for name in [column] if column in feature else str(column).split("."):
            feature = item(feature[name])
        return tuple(map(str, feature.get("names") or ())) if feature["_type"] == "ClassLabel" else None
    except (LookupError, TypeError, ValueError, AttributeError):
        return None
