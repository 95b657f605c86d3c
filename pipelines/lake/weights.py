"""Each row's chance of being drawn, from a weight column, class balance, or both."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipelines.core.errors import HeadraceError


def stored_weights(column: pa.ChunkedArray, name: str, file: str) -> np.ndarray:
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


def row_weights(groups: pa.Table, classes_of_labels: np.ndarray | None) -> np.ndarray:
    """For `scan_file`'s rows. `classes_of_labels` numbers the entries of their `labels`, joined; −1 for null."""
    weights = pc.list_flatten(groups["weights"]).to_numpy()
    if classes_of_labels is not None:
        entries = pc.list_value_length(groups["labels"]).to_numpy()
        firsts = np.repeat(np.cumsum(entries) - entries, groups["rows"].to_numpy())
        classes = classes_of_labels[firsts + pc.list_flatten(groups["row_labels"]).to_numpy()] + 1
        weights = (weights if len(weights) else np.ones(len(classes))) * (classes > 0)
        totals = np.bincount(classes, weights)
        weights = weights / np.where(totals > 0, totals, 1)[classes]
    if not weights.any():
        raise HeadraceError("sampling.weight is 0 in every row that has a label, so nothing can be drawn.")
    return (weights / weights.max()).astype(np.float32)
