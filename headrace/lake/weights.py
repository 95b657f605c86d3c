"""Computes each row's chance of being drawn, from a weight column, class balance, or both."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import HeadraceError
from headrace.lake.index import Index, Weighting
from headrace.lake.labels import read_labels
from headrace.lake.source import Source
from headrace.lake.storage import Storage
from headrace.lake.threads import in_parallel


def with_weights(storage: Storage, index: Index) -> Index:
    """Return a table's index with the weights that its `weighting` asks for, read from the index's own rows.

    They are scaled so that the largest is 1. With balancing, every class has the same total weight, unless all of its
    weights are 0, and a row without a label has none. Only one row group at a time is held as float64.
    """
    if not index.weighting or index.row_weights is not None:
        return index
    stored, classes, num_classes = _read_columns(storage, index, index.weighting)

    def by_group() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for rows, weights, numbers in zip(index.column("rows"), stored, classes, strict=True):
            yield np.ones(rows) * weights * (numbers > 0), numbers

    totals = np.zeros(num_classes + 1)
    if index.weighting.label:
        for weights, numbers in by_group():
            np.add.at(totals, numbers, weights)
    totals[totals == 0] = 1
    largest = max((weights / totals[numbers]).max() for weights, numbers in by_group())
    if not largest:
        raise HeadraceError("sampling.weight is 0 in every row that has a label, so nothing can be drawn.")
    result, end = np.empty(index.num_rows, np.float32), 0
    for weights, numbers in by_group():
        start, end = end, end + len(weights)
        result[start:end] = weights / totals[numbers] / largest
    return replace(index, row_weights=result)


def _read_columns(storage: Storage, index: Index, how: Weighting) -> tuple[list[np.ndarray], list[np.ndarray], int]:
    """Return each row group's stored weights and class numbers, and the number of classes.

    Classes count from 1, with 0 for no label. A column that is not used is a single 1.
    """
    reader = Source(index.only([name for name in index.schema.names if name in (how.column, how.label)]), storage)
    one = np.ones(1, np.uint8)

    def read(group: int) -> tuple[np.ndarray, pa.Array, np.ndarray]:
        table, url = reader.read(group), index.url(index.column("file")[group])
        weights = _as_weights(table[how.column], how.column, url) if how.column else one
        if not how.label:
            return weights, None, one
        values = table[how.label].unique()
        return weights, values, pc.index_in(table[how.label], values).to_numpy().astype(np.min_scalar_type(len(values)))

    stored, values, classes = map(list, zip(*in_parallel(storage.threads, read, range(len(index.groups))), strict=True))
    if not how.label:
        return stored, classes, 1
    distinct = pa.chunked_array(values).unique()
    labels = read_labels(distinct, how.classes, minus_one_is_null=how.minus_one_is_null)
    numbers = {label: number for number, label in enumerate(dict.fromkeys([None, *labels]))}
    of_distinct = np.array([numbers[label] for label in labels], np.min_scalar_type(len(numbers)))
    for group, own in enumerate(values):
        classes[group] = of_distinct[pc.index_in(own, distinct).to_numpy()][classes[group]]
    return stored, classes, len(numbers) - 1


def _as_weights(column: pa.ChunkedArray, name: str, file: str) -> np.ndarray:
    """Return a weight column as float32 if that is exact, and otherwise as float64. Raises for a cell that is none."""
    try:
        weights = column.cast(pa.float64(), safe=False).to_numpy() if column.type != pa.large_string() else None
    except pa.ArrowException:
        weights = None
    if weights is None:
        raise HeadraceError(f"sampling.weight={name} must hold numbers of 0 or more. Name another column.")
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise HeadraceError(
            f"sampling.weight={name} must hold numbers of 0 or more, with no nulls, but in {file} it does not. "
            f'Leave such rows out with data.filter="{name} >= 0".'
        )
    with np.errstate(over="ignore"):
        single = weights.astype(np.float32)
    return single if np.array_equal(single, weights) else weights
