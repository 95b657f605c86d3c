"""Computes each row's chance of being drawn, from a weight column, class balance, or both."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from headrace.errors import HeadraceError


def stored_weights(column: pa.ChunkedArray, name: str, file: str) -> np.ndarray:
    """Return a weight column as float64. Raises unless every cell is a finite number of 0 or more."""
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
    return weights


def narrowed(values: np.ndarray) -> bytes:
    """Return floats, or integers of 0 or more, as the bytes of the smallest type that holds them all exactly."""
    if values.dtype.kind != "f":
        return values.astype(np.min_scalar_type(int(values.max(initial=0)))).tobytes()
    with np.errstate(over="ignore"):
        single = values.astype(np.float32)
    return (single if np.array_equal(single, values) else values).tobytes()


def _widened(cell: pa.Scalar, kind: str, rows: int) -> np.ndarray:
    content = cell.as_buffer()
    return np.frombuffer(content, f"{kind}{content.size // rows}")


def _by_group(groups: pa.Table, classes: Sequence[np.ndarray] | None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each row group's stored weights, and its rows' classes counted from 1. A row with no label weighs 0."""
    cells = zip(groups["rows"].to_pylist(), groups["weights"], groups["row_labels"], strict=True)
    for group, (rows, stored, labels) in enumerate(cells):
        weights = _widened(stored, "f", rows).astype(np.float64) if stored.is_valid else np.ones(rows)
        numbers = np.ones(1, np.int64) if classes is None else classes[group][_widened(labels, "u", rows)] + 1
        yield weights * (numbers > 0), numbers


def row_weights(groups: pa.Table, classes: Sequence[np.ndarray] | None) -> np.ndarray:
    """Return a float32 weight for each kept row, scaled so that the largest is 1. It works a row group at a time.

    `groups` holds `scan_file`'s rows. To balance classes, pass `classes`: for each row group, the class number of each
    of its `labels`, with −1 for null. Every class then has the same total weight, unless all of its weights are 0, and
    a row without a label has none.
    """
    totals = np.zeros(2 + max((int(numbers.max()) for numbers in classes or ()), default=0))
    for weights, numbers in _by_group(groups, classes) if classes else ():
        np.add.at(totals, numbers, weights)
    totals[totals == 0] = 1
    largest = max((weights / totals[numbers]).max() for weights, numbers in _by_group(groups, classes))
    if not largest:
        raise HeadraceError("sampling.weight is 0 in every row that has a label, so nothing can be drawn.")
    result, end = np.empty(groups["rows"].to_numpy().sum(), np.float32), 0
    for weights, numbers in _by_group(groups, classes):
        start, end = end, end + len(weights)
        result[start:end] = weights / totals[numbers] / largest
    return result
