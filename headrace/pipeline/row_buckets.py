"""Finds the bucket of each row of a table: by what a field measures of it, or by an SQL expression."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.config.pipeline_settings import PipelineSettings
from headrace.errors import HeadraceError
from headrace.lake.index import Index
from headrace.lake.source import Source
from headrace.lake.storage import Storage
from headrace.lake.threads import in_parallel
from headrace.pipeline.counting import length_counter
from headrace.pipeline.lengths import with_measures
from headrace.samples.base import Samples
from headrace.tables.bucket_keys import bucket_expression, bucket_measure

_MOST_BUCKETS = 1000


class RowKeys(NamedTuple):
    """What `buckets.by` gives for the rows of one table."""

    values: list[Any]  # the distinct ones. With `buckets.edges`, they are the numbers of the buckets
    of_rows: np.ndarray  # an offset in those for each row


def row_keys(settings: PipelineSettings, storage: Storage, index: Index, task: Samples) -> RowKeys:
    """`index` is the user's own table, and not a snapshot. A row of a vacuumed file gets any value."""
    config, offsets = settings.buckets, dict[Any, int]()
    of_rows = np.zeros(index.num_rows, np.uint16)
    groups = np.flatnonzero(~np.isin(index.column("file"), list(index.vacuumed)))
    for group, values in _values(settings, storage, index, task, groups):
        own = [offsets.setdefault(value, len(offsets)) for value in values.dictionary.to_pylist()[: _MOST_BUCKETS + 1]]
        if len(offsets) > _MOST_BUCKETS:
            raise HeadraceError(
                f"buckets.by={config.by} has over {_MOST_BUCKETS:,} values, and each would be a bucket. Give "
                "buckets.edges, at which to cut them."
            )
        first = index.first_row_id(group)
        of_rows[first : first + len(values)] = np.take(own, values.indices)
    return RowKeys(list(offsets), of_rows)


def _values(
    settings: PipelineSettings, storage: Storage, index: Index, task: Samples, groups: np.ndarray
) -> Iterator[tuple[int, pa.DictionaryArray]]:
    edges: Sequence[Any] = settings.buckets.edges
    if measure := bucket_measure(settings, task.fields):
        if any(isinstance(edge, str) for edge in edges):
            raise HeadraceError(f"buckets.edges={list(edges)} must be numbers for buckets.by={settings.buckets.by}.")
        cuts = np.rint(np.multiply(edges, measure.per_unit))
        for group, own in length_counter(settings, storage, with_measures(settings, index, task, measure))(groups):
            is_bad = None if edges or measure.per_unit == 1 else own == 0  # only a count may well be 0
            values = cuts.searchsorted(own, "right") if edges else own / measure.per_unit
            yield group, _encoded(pa.array(values, mask=is_bad))
        return
    expression, stored = bucket_expression(settings), index.as_stored
    assert expression
    reader = Source(stored.only(expression.columns), storage)

    def read(group: int) -> tuple[int, pa.DictionaryArray]:
        values = _plain(given := expression.values(reader.read(group)))
        if edges and values.null_count:
            file, row = index.locate(index.first_row_id(group) + values.is_null().index(True).as_py())
            raise HeadraceError(
                f"{expression.label} is null for row {row} of {file}, which so has no bucket. Leave such rows out with "
                "data.filter, or give them a value with COALESCE."
            )
        if edges and (pa.types.is_date(given.type) or pa.types.is_timestamp(given.type)):
            return group, _encoded(_cut_times(given, edges, expression.label))
        return group, _encoded(_cut(values, edges, expression.label) if edges else values)

    for start in range(0, len(groups), at_once := 16 * storage.threads):
        yield from in_parallel(storage.threads, read, groups[start : start + at_once].tolist())


def _plain(values: pa.Array) -> pa.Array:
    """The values as a recipe can hold them: numbers, booleans or text, and null for NaN."""
    kind = values.type
    if pa.types.is_duration(kind):
        return pa.array(values.to_numpy(False) / np.timedelta64(1, "s"), from_pandas=True)
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        is_short = pa.types.is_float32(kind)  # its 0.1 is to equal the 0.1 that was typed
        values = (values.cast(pa.string()) if is_short else values).cast(pa.float64())
        return pc.if_else(pc.is_nan(values), None, values)
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return values
    try:
        return values.cast(pa.large_string())
    except pa.ArrowException:
        raise HeadraceError(f"buckets.by must give a number or a text for each row, but it gives {kind}.") from None


def _cut(values: pa.Array, edges: Sequence[Any], label: str) -> pa.Array:
    """A value that equals an edge lies in the bucket above it."""
    is_text = pa.types.is_large_string(values.type)
    if is_text != isinstance(edges[0], str):
        raise HeadraceError(
            f"{label} gives {'text' if is_text else 'numbers'}, which cannot be compared with "
            f"buckets.edges={list(edges)}. Quote the edges, or use CAST."
        )
    return pa.array(np.searchsorted(np.array(edges, object if is_text else None), values.to_numpy(False), "right"))


def _cut_times(values: pa.Array, edges: Sequence[Any], label: str) -> pa.Array:
    """As `_cut`, for dates and timestamps. An edge without an offset is in the column's own zone."""
    zone, cuts = getattr(values.type, "tz", None), []
    for edge in edges:
        try:
            time = pa.scalar(datetime.fromisoformat(edge))
            cuts.append((pc.assume_timezone(time, zone) if zone and not time.type.tz else time).value)
        except (TypeError, ValueError):
            raise HeadraceError(
                f"{label} gives times, but buckets.edges has {edge!r}. Write it as '2024-01-31' or '2024-01-31T12:00'."
            ) from None
    if cuts != sorted(set(cuts)):
        raise HeadraceError(f"buckets.edges={list(edges)} must ascend.")
    times = values.cast(pa.timestamp("us", zone), safe=False).cast(pa.int64())
    return pa.array(np.searchsorted(cuts, times.to_numpy(), "right"))


def _encoded(values: pa.Array) -> pa.DictionaryArray:
    return values.dictionary_encode(null_encoding="encode")


def with_values(settings: PipelineSettings, each: Sequence[RowKeys]) -> Any:
    """The settings with `buckets.values` chosen, if each value is a bucket: all that the tables have, ascending."""
    config = settings.buckets
    if not config.edges and config.values is None:
        found = {value for keys in each for value in keys.values}
        if bucket_measure(settings):  # whose null is a bad row, which needs no bucket of its own
            found = found - {None} or found
        values = sorted(found, key=lambda value: (value is None, isinstance(value, str), value))
        config = config.with_chosen(values=tuple(values))
    for name in ("batch_size", "image_size"):
        if (given := len(getattr(config, name))) and given != config.count:
            raise HeadraceError(
                f"buckets.{name} has {given} entries, but buckets.by={config.by} makes {config.count} buckets: "
                f"{', '.join(config.names()[:12])}{', …' if config.count > 12 else ''}."
            )
    return settings.model_copy(update={"buckets": config})


def bucket_numbers(settings: PipelineSettings, keys: RowKeys, root: str) -> np.ndarray:
    """The bucket of each row, under settings that have been through `with_values`."""
    config = settings.buckets
    numbers = {value: n for n, value in enumerate(config.values or range(config.count))}
    if bucket_measure(settings):
        numbers.setdefault(None, 0)
    if new := [value for value in keys.values if value not in numbers]:
        raise HeadraceError(
            f"buckets.by={config.by} is {new[0]!r} in {root}, which is not among buckets.values="
            f"{list(config.values or ())[:12]}. A run keeps its buckets, so list them all from its start, "
            "or give buckets.edges."
        )
    return np.array([numbers[value] for value in keys.values], np.min_scalar_type(config.count))[keys.of_rows]
