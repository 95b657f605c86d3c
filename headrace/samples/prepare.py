"""Runs the user's `prepare` on stored rows, and gives the rows that the task reads.

The index of a prepared table has two schemas: `stored_schema` for what `prepare` takes, and `schema` for what comes of
it. A worker prepares the stored rows that it wants. Rows that are packed are prepared once, when they are tokenised.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from headrace.config.pipeline_settings import Data
from headrace.errors import HeadraceError, first_line
from headrace.lake.index import Index
from headrace.lake.labels import Label, read_labels
from headrace.lake.schema import expand_patterns, is_list
from headrace.lake.source import SOURCE
from headrace.lake.tensors import layout_of
from headrace.samples import made_columns, row_dicts
from headrace.samples.base import RowFailure
from headrace.samples.child import ChildDied, result_in_child
from headrace.samples.functions import FAILURES, described, why_bad
from headrace.samples.global_random import generators_restored, seed_generators, seeded_libraries
from headrace.samples.kept_columns import KeptColumns, objects
from headrace.samples.results import Results
from headrace.samples.rows import BAD, Rows
from headrace.transforms.base import Transform

_PROBE_SECONDS = 600


class Prepared(NamedTuple):
    """What has come of one row."""

    values: dict[str, Any]  # of the columns that the task or `data.keep` takes
    made: dict[str, Any]  # those that go into Arrow columns and differ from the stored ones, as `storable` gives them
    sample: dict[str, Any]  # the kept ones
    bad: str | None = None


@dataclass(frozen=True, kw_only=True)
class Prepare:
    """The function, and what is taken from its results. Its methods take the index of a single prepared table."""

    function: Transform
    data: Data
    read: tuple[str, ...]  # the columns that the task and `sampling` need
    if_present: tuple[str, ...]  # those that the task reads if there are any
    images: frozenset[str]  # those among both that hold images
    never_matched: frozenset[str]  # by the patterns of `data.keep`
    fixed: Mapping[str, str]  # the columns that it must not change, each with the setting that reads it as stored
    passes_values: bool  # whether the kept values go to `map` as they are, and so need no Arrow column
    label: str | None = None  # the column of classes
    classes: Sequence[Label] = ()  # as that holds them, once they are known
    witness: str = ""  # a digest of its results for a few rows, and of the files that it opened for them

    def needs_column(self, name: str) -> bool:
        return not self.passes_values or name in self.read or name in self.if_present

    def recipe(self, index: Index) -> list[Any]:
        """All that the prepared rows depend on besides the stored ones."""
        stored = [(field.name, str(field.type)) for field in index.as_stored.schema]
        taken = [self.read, self.if_present, sorted(self.images), self.data.keep]
        return [self.function.fingerprint, self.witness, stored, *taken]

    def each(self, index: Index, rows: Rows, skipped: Mapping[int, str] = {}, seed: int = 0) -> list[Prepared]:
        """Calls the function on each row but the `skipped`, which are bad. Raises `RowFailure`.

        The global generators start alike for every row, so that even a draw gives the same result each time. Another
        `seed` than 0 starts them differently for each.
        """
        schema, libraries = index.as_stored.schema, seeded_libraries()
        given = self._cells([field for field in schema if not _is_part_of_another(field.name, schema)], rows)
        # The function may change a list or a dict in place, so its results are compared with a second copy.
        stored = given | self._cells([f for f in schema if f.name not in given or self._may_be_compared(f)], rows)
        images = self.images - {field.name for field in schema if layout_of(field)}  # tensors stay tensors
        results, returned = [], Results()
        with generators_restored():
            for place in range(len(rows)):
                if place in skipped:
                    results.append(Prepared({}, {}, {}, skipped[place]))
                    continue
                seed_generators(seed and seed + place)
                try:
                    result = returned.kept(self.function({name: cells[place] for name, cells in given.items()}))
                    results.append(self._taken(result, {name: cells[place] for name, cells in stored.items()}, images))
                except FAILURES as error:
                    if (reason := why_bad(error)) is None:
                        cause = str(error) if isinstance(error, _Misuse) else described(error)
                        raise RowFailure(place, "prepare", cause) from error
                    results.append(Prepared({}, {}, {}, reason))
                if libraries != seeded_libraries():  # it has imported one, whose generator was not seeded
                    break
        return results if libraries == seeded_libraries() else self.each(index, rows, skipped, seed)

    def _cells(self, fields: Sequence[pa.Field], rows: Rows) -> dict[str, Any]:
        as_written = self.data.model_copy(update={"nulls": "objects", "lists": "objects"})
        return KeptColumns(fields, as_written, {field.name for field in fields}).cells(rows, in_numpy=False)

    def _may_be_compared(self, field: pa.Field) -> bool:
        is_mutable = pa.types.is_nested(field.type) or bool(field.metadata)
        is_read = field.name in self.read or field.name in self.if_present
        return is_mutable and (is_read or (bool(self.data.keep) and not self.passes_values))

    def _taken(self, result: Any, stored: dict[str, Any], images: Collection[str]) -> Prepared:
        """Takes each column from the result, or else from the stored row."""
        if not isinstance(result, Mapping):
            raise _Misuse(f"it returned {type(result).__name__}, not the row's dict")
        kept = self._kept_names(result, stored)
        values, made = dict[str, Any](), dict[str, Any]()
        for name in dict.fromkeys([*kept, *self.read, *self.if_present]):
            is_returned = name in result or name.partition(".")[0] in result
            if (value := row_dicts.find(result if is_returned else stored, name)) is row_dicts.ABSENT:
                if name in stored:  # as a part of a struct that the function has replaced
                    made[name] = None
                continue
            values[name] = value
            if self.needs_column(name) and not (name in stored and row_dicts.is_same(value, stored[name])):
                if name in self.fixed:
                    raise _Misuse(
                        f"it makes or changes {name}, but {self.fixed[name]} acts on the stored column. Leave one "
                        "out, or store that column in the table"
                    )
                try:
                    made[name] = made_columns.storable(value, is_image=name in images)
                except TypeError as error:
                    raise _Misuse(f"{name} cannot be a column, since {first_line(error).rstrip('.')}") from None
        return Prepared(values, made, {name: values.get(name) for name in kept})

    def _kept_names(self, result: Mapping[str, Any], stored: dict[str, Any]) -> list[str]:
        """Patterns match the stored columns, and those that the function returns."""
        names, row = list[str](), {**stored, **result}
        for pattern in self.data.keep:
            if pattern == "*":
                names += [name for name in row if name not in self.never_matched]
            elif set("*?[") & set(pattern):
                known = list(row_dicts.names(row, pattern.count(".")))
                names += [name for name in expand_patterns([pattern], known, self.never_matched) if name in known]
            else:
                names.append(pattern)
        return names

    def table(self, index: Index, rows: Rows, results: Sequence[Prepared] | None = None) -> pa.Table:
        """The prepared rows, with the column `BAD`. Raises `RowFailure` for a value that its column cannot hold."""
        results = results or self.each(index, rows)
        fields = [field for field in index.schema if self.needs_column(field.name)]
        columns = {field.name: self._column(field, index.as_stored.schema, rows, results) for field in fields}
        if self.classes and self.label in columns:
            self._check_labels(columns[self.label], results)
        return pa.table(columns | {BAD: pa.array([own.bad for own in results], pa.large_string())})

    def _column(self, field: pa.Field, stored: pa.Schema, rows: Rows, results: Sequence[Prepared]) -> pa.Array:
        """Rows whose value has not changed are taken from the stored column, if that has the same form."""
        name = field.name
        own = stored.field(name) if name in stored.names else None
        is_alike = own and own.type == field.type and layout_of(own) == layout_of(field)
        places = [place for place, row in enumerate(results) if not is_alike or row.bad or name in row.made]
        if not places or name in self.fixed:
            return rows.column(name)
        blank = None if name in self.read and field.nullable else made_columns.blank(field)
        values = [blank if results[place].bad else _value(results[place], name) for place in places]
        for place, value in zip(places, values, strict=True) if not field.nullable else ():
            if value is None and not results[place].bad:
                cure = "Have it return a value for every row, or set data.nulls to fill or mask"
                raise RowFailure(place, "prepare", f"{name} is None here, but in no row that was tried first. {cure}")
        try:
            column = made_columns.column_of(values, field)
        except made_columns.UNFIT:
            column = pa.concat_arrays(list(map(partial(_alone, field), places, values)))
        if len(places) == len(rows):
            return column
        sources = np.arange(len(rows))
        sources[places] = len(rows) + np.arange(len(places))
        return pa.concat_arrays([rows.column(name), column]).take(sources)

    def _check_labels(self, column: pa.Array, results: Sequence[Prepared]) -> None:
        known = {None, *self.classes, *map(str, self.classes)}

        def unknown(cells: pa.Array) -> list[Any]:
            distinct = (cells.flatten() if is_list(cells.type) else cells).unique()
            try:
                labels = read_labels(distinct, self.classes, minus_one_is_null=False)
            except ValueError:
                return distinct.to_pylist()
            return [label for label in labels if label not in known and str(label) not in known]

        is_good = [not row.bad for row in results]
        for place in compress(range(len(column)), is_good) if unknown(column) else ():
            if labels := unknown(column.slice(place, 1)):
                cause = f"its label {labels[0]!r} is not among the classes. List every class in data.classes"
                raise RowFailure(place, "prepare", f"{cause}, or raise headrace.BadRow for such a row")

    def probe(self, index: Index, pieces: Sequence[tuple[np.ndarray, pa.Table]]) -> list[pa.Table]:
        """Prepares tables of stored rows, each given with its row ids, in a child process. Bad rows have nulls."""

        def prepare_all() -> Iterator[pa.Table]:
            for row_ids, stored in pieces:
                try:
                    yield self.table(index, Rows.of(stored)).drop_columns(BAD)
                except RowFailure as error:
                    raise error.located(index, row_ids) from None

        try:
            return result_in_child(lambda: list(prepare_all()), _PROBE_SECONDS)
        except ChildDied as error:
            file, row = index.locate(int(pieces[0][0][0]))
            raise HeadraceError(f"When prepare is tried on rows from row {row} of {file} on, {error}.") from None


class _Misuse(Exception):
    """The function's result is not what it must be. The message says how."""


def prepared_rows(index: Index, rows: Rows, skipped: Mapping[int, str] = {}) -> Rows:
    """Prepares the rows of a table or of several sources, for a batch. Raises `RowFailure`."""
    sources = rows.column(SOURCE).to_numpy() if index.sources else np.zeros(len(rows), np.int16)
    parts, order, samples = [], [], np.full(len(rows), None)
    for source in np.unique(sources).tolist():
        own, places = index.tables[source], np.flatnonzero(sources == source)
        stored, prepare = rows.take(places) if index.sources else rows, own.prepare
        try:
            results = prepare.each(own, stored, {n: skipped[p] for n, p in enumerate(places.tolist()) if p in skipped})
            _refuse_new_columns(prepare, own.schema, results)
            table = prepare.table(own, stored, results)
        except RowFailure as error:
            raise RowFailure(int(places[error.place]), error.setting, str(error)) from error
        parts.append((table.append_column(SOURCE, pa.array(sources[places])), np.arange(len(places))))
        order.append(places)
        samples[places] = objects([row.sample for row in results])
    return Rows(parts, np.concatenate(order), samples if prepare.passes_values else None)


def _refuse_new_columns(prepare: Prepare, schema: pa.Schema, results: Sequence[Prepared]) -> None:
    names = set(schema.names)
    for place, row in enumerate(results):
        for name in filter(prepare.needs_column, row.values.keys() - names):
            if row.values[name] is not None and not row_dicts.is_same(row.values[name], []):
                cause = f"it gives {name} here, but in no row that was tried first. Have it give that for every row"
                raise RowFailure(place, "prepare", cause)


def _value(row: Prepared, name: str) -> Any:
    return row.made[name] if name in row.made else made_columns.storable(row.values.get(name), is_image=False)


def _alone(field: pa.Field, place: int, value: Any) -> pa.Array:
    try:
        return made_columns.column_of([value], field)
    except made_columns.UNFIT as error:
        raise misfit(place, field.name, error) from None


def misfit(place: int, name: str, error: Exception) -> RowFailure:
    cause = f"{name} does not fit its column: {first_line(error).rstrip('.')}. Have it return one type for every row"
    return RowFailure(place, "prepare", cause)


def _is_part_of_another(name: str, schema: pa.Schema) -> bool:
    root, dot, _ = name.partition(".")
    return bool(dot) and root in schema.names and pa.types.is_nested(schema.field(root).type)
