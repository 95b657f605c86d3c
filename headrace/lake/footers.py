"""Reads every file's footer for what the types of a table depend on, without holding all the footers at once."""

import json
import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.lake.declared_schema import as_declared, refuse_unmatched
from headrace.lake.listing import Listing
from headrace.lake.parquet import FOOTER_BUDGET_BYTES, NotParquet, ParquetSource
from headrace.lake.schema import find_field
from headrace.urls import redact_url


class Footer(NamedTuple):
    schema: pa.Schema  # one object for all files that agree
    has_rows: bool


class Footers:
    """The schemas of a table's files. Call `add` for each file, on any threads. `label` names the label column."""

    def __init__(self, label: str | None) -> None:
        self._label, self._lock = label, threading.Lock()
        self._footers: dict[ParquetSource, Footer] = {}
        self._schemas: dict[bytes, pa.Schema] = {}
        self._class_names: dict[tuple[str, ...], str] = {}  # with a file that has them
        self._held_bytes = self._largest_bytes = 0

    def add(self, source: ParquetSource) -> bool:
        """Return whether the file is parquet. The first files stay open, for the scan that follows."""
        try:
            metadata = source.open().metadata
        except NotParquet:
            return False
        if source.file.path.encode(errors="replace").decode() != source.file.path:
            raise HeadraceError(f"The name of {source.url} is not UTF-8. Rename it.")
        has_rows = any(metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
        key, names = source.schema.remove_metadata().serialize().to_pybytes(), _class_names(source.schema, self._label)
        with self._lock:
            self._footers[source] = Footer(self._schemas.setdefault(key, source.schema), has_rows)
            self._class_names |= {} if names is None or not has_rows else {names: source.url}
            self._held_bytes += metadata.serialized_size
            self._largest_bytes = max(self._largest_bytes, metadata.serialized_size)
            if self._held_bytes > FOOTER_BUDGET_BYTES and len(self._footers) > 1:
                source.close()
        return True

    def most_threads(self, allowed: int) -> int:
        """Return how many files may be open at once, judging by the largest footer so far."""
        return min(allowed, max(2, FOOTER_BUDGET_BYTES // max(1, self._largest_bytes)))

    def schema(self, source: ParquetSource) -> pa.Schema:
        return self._footers[source].schema

    def distinct_schemas(self, sources: Iterable[ParquetSource], listing: Listing) -> dict[str, pa.Schema]:
        """Return each distinct schema, as any log declares it, by the URL of the first of these files that has it.

        Files without rows are left out, if there are others: writers often give them a guessed schema.
        """
        sources = list(sources)
        first: dict[tuple[int, int], ParquetSource] = {}
        for source in [source for source in sources if self._footers[source].has_rows] or sources:
            first.setdefault((id(self.schema(source)), listing.origin(source.file.path)[0]), source)
        schemas = {}
        for (_, origin), source in first.items():
            url, stored, declared = redact_url(source.url), self.schema(source), listing.declared_schemas.get(origin)
            refuse_unmatched(url, stored, listing.column_mapping)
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
            for schema in self._schemas.values()
        }
        for source, footer in self._footers.items():
            for name in integers[id(footer.schema)]:
                groups = range(source.open().metadata.num_row_groups)
                statistics = [source.statistics(group, name) for group in groups]
                if any(stats and stats.has_min_max and max(-stats.min, stats.max) > 2**53 for stats in statistics):
                    other = next(s for s, f in self._footers.items() if _has_type(f.schema, name, pa.types.is_floating))
                    raise HeadraceError(
                        f"Column {name} is a float in {other.url}, but in {source.url} it holds integers too large "
                        "for one. Rewrite one of them, or leave it out with a glob or a filter on a partition key."
                    )
            if integers[id(footer.schema)]:
                source.close()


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
