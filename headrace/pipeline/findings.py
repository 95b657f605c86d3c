"""Tries `prepare` on a row group, in a worker, and sums up what comes of it."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from headrace.batching.crash_isolation import CRASHES, EveryRowCrashes, make_isolated
from headrace.errors import HeadraceError
from headrace.lake import labels
from headrace.lake.index import Index
from headrace.lake.source import Source
from headrace.samples import made_columns
from headrace.samples.base import Made, RowFailure
from headrace.samples.prepare import Prepare, Prepared, misfit
from headrace.samples.rows import Rows
from headrace.transforms.fingerprint import fingerprint

_SLICE_ROWS = 256


class Findings(NamedTuple):
    """What has come of some rows."""

    fields: dict[str, pa.Field]  # the type of the values that differ from the stored ones, or null if none does
    made: set[str]  # the columns in which some value differs
    passed: set[str]  # those in which some value is the stored one, and not null
    labels: Counter[labels.Label | None]
    good_rows: int = 0
    first_bad: str = ""

    def __or__(self, other: Self) -> "Findings":
        """Raises `RowFailure` at the first of the other's rows if a column cannot hold the values of both."""
        fields = dict(self.fields)
        for name, field in other.fields.items():
            try:
                fields[name] = made_columns.widened(fields.get(name, field), field)
            except made_columns.UNFIT as error:
                raise misfit(0, name, error) from None
        for name in self.fields.keys() ^ other.fields.keys() if self.good_rows and other.good_rows else ():
            fields[name] = fields[name].with_nullable(True)
        made, passed, good_rows = self.made | other.made, self.passed | other.passed, self.good_rows + other.good_rows
        return Findings(fields, made, passed, self.labels + other.labels, good_rows, self.first_bad or other.first_bad)

    def as_bytes(self) -> bytes:
        schema = pa.schema(self.fields.values()).serialize().hex().decode()
        return json.dumps([schema, list(self.made), list(self.passed), list(self.labels.items()), *self[4:]]).encode()

    @classmethod
    def of_bytes(cls, content: bytes) -> Self:
        schema, made, passed, counts, *rest = json.loads(content)
        fields = {field.name: field for field in pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(schema)))}
        return cls(fields, set(made), set(passed), Counter(dict(counts)), *rest)


_NOTHING = Findings({}, set(), set(), Counter())


def joined(index: Index, by_group: dict[int, Findings]) -> Findings:
    found = _NOTHING
    for group, own in sorted(by_group.items()):
        try:
            found |= own._replace(labels=Counter())
        except RowFailure as error:
            file, row = index.locate(index.first_row_id(group))
            raise HeadraceError(
                f"prepare failed in the row group that begins at row {row} of {file}: {error}."
            ) from None
    return found


def survey_group(
    source: Source, prepare: Prepare, most_rows: int | None, repeated: int, group: int, isolate_crashes: bool
) -> tuple[int, bytes]:
    """The work of the table job. `repeated` is the number of rows to prepare twice."""
    index, stored, found = source.index, Rows.of(source.read(group)), _NOTHING
    chosen = np.linspace(0, len(stored) - 1, min(len(stored), most_rows or len(stored))).round().astype(np.int64)
    for start in range(0, len(chosen), _SLICE_ROWS):
        places = chosen[start : start + _SLICE_ROWS]
        rows = stored.take(places)
        try:
            crashing = _crashing(prepare, index, rows) if isolate_crashes else {}
            results = prepare.each(index, rows, crashing)
            if not start:
                again = prepare.each(index, rows.take(np.arange(min(repeated, len(rows)))), crashing, seed=1 + group)
                _refuse_randomness(results, again)
            found = _with_rows(found, prepare, index, results)
        except RowFailure as error:
            raise error.located(index, index.first_row_id(group) + places) from None
    return group, found.as_bytes()


def _crashing(prepare: Prepare, index: Index, rows: Rows) -> dict[int, str]:
    def attempt(own: Rows, _: Any) -> Made:
        prepare.each(index, own)
        return Made({}, {})

    with suppress(EveryRowCrashes):
        return make_isolated(attempt, rows, np.zeros(len(rows), np.uint64), allowed=len(rows)).bad
    return dict.fromkeys(range(len(rows)), CRASHES)


def _refuse_randomness(results: list[Prepared], again: list[Prepared]) -> None:
    def digests(row: Prepared) -> dict[str, str]:
        return {name: fingerprint([value]) for name, value in (row.values | row.made).items()}

    for place, (first, second) in enumerate(zip(results, again, strict=False)):
        if differing := set(digests(first).items()) ^ set(digests(second).items()):
            cause = f"called twice, it gave two results for {min(differing)[0]}. Move what is random into `map`"
            raise RowFailure(place, "prepare", cause)


def _with_rows(found: Findings, prepare: Prepare, index: Index, results: list[Prepared]) -> Findings:
    """Adds some rows' findings. If they do not fit, it adds them one by one, to tell which row does not."""
    with suppress(RowFailure):
        return found | _findings(prepare, index, results)
    for place, row in enumerate(results):
        try:
            found |= _findings(prepare, index, [row])
        except RowFailure as error:
            raise RowFailure(place, error.setting, str(error)) from None
    return found


def _findings(prepare: Prepare, index: Index, results: list[Prepared]) -> Findings:
    good, fields, passed = [row for row in results if not row.bad], {}, set()
    for name in dict.fromkeys(name for row in good for name in row.values):
        values = [row.values.get(name) for row in good]
        if not prepare.needs_column(name):  # then only collation asks for its type, and only whether it is a list
            fields[name] = pa.field(name, pa.large_list(pa.null()) if list in map(type, values) else pa.null())
            continue
        if any(value is not None and name not in row.made for row, value in zip(good, values, strict=True)):
            passed.add(name)
        made = [
            row.made.get(name) for row, value in zip(good, values, strict=True) if name in row.made or value is None
        ]
        try:  # a field takes arrays as lists, unless they are images
            fields[name] = made_columns.field_of(
                name, made, as_tensors=name in prepare.images or name not in prepare.read
            )
        except made_columns.UNFIT as error:
            raise misfit(0, name, error) from None
    counts = Counter(label for row in results for label in _labels(row, prepare.label)) if prepare.label else Counter()
    first_bad = next((row.bad for row in results if row.bad), "")
    return Findings(fields, {name for row in good for name in row.made}, passed, counts, len(good), first_bad)


def _labels(row: Prepared, column: str) -> Iterator[labels.Label | None]:
    value = row.made.get(column, row.values.get(column))
    try:
        yield from map(labels.plain_label, np.ravel(np.array(value, object)).tolist())
    except (ValueError, TypeError, OverflowError) as error:
        raise RowFailure(0, "prepare", f"its {column} is no class ({error}). Give an integer or a text") from None
