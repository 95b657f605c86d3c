"""Estimates how well a plan mixes a table's labels, from the label counts of its row groups."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pipelines.core.plan import Plan

GOOD = 0.9
_SAMPLED_WINDOWS = 64

GroupCounts = Sequence[tuple[np.ndarray, np.ndarray]]  # for each row group: class numbers and their counts


@dataclass(frozen=True)
class Mixing:
    """Expected numbers of distinct labels in a batch."""

    full_shuffle: float
    mean: float
    last_window: float

    @property
    def share(self) -> float:
        return self.mean / self.full_shuffle if self.full_shuffle else 1.0


def class_counts(counts: GroupCounts) -> np.ndarray:
    classes, rows = (np.concatenate(column) for column in zip(*counts, strict=True))
    return np.bincount(classes, rows).astype(np.int64)


def _expected_distinct(counts: np.ndarray, batch_size: int) -> float:
    return float((1 - (1 - counts / max(1, counts.sum())) ** batch_size).sum())


def measure(plan: Plan, counts: GroupCounts) -> Mixing:
    """Mixing in the first epoch of a shuffled plan."""
    windows = plan.layout(0).groups
    # Windows smaller than a batch share it, so they are judged together.
    together = max(1, plan.batch_size * plan.num_windows // plan.num_rows)
    ends = np.unique(np.linspace(min(together, len(windows)), len(windows), _SAMPLED_WINDOWS).astype(int))
    distinct = [
        _expected_distinct(
            class_counts([counts[group] for group in np.concatenate(windows[max(0, end - together) : end])]),
            plan.batch_size,
        )
        for end in ends
    ]
    return Mixing(_expected_distinct(class_counts(counts), plan.batch_size), float(np.mean(distinct)), distinct[-1])


def window_that_mixes(plan: Plan, counts: GroupCounts) -> Plan:
    """The plan with the first doubling of the window that mixes well."""
    while plan.num_windows > 1 and measure(plan, counts).share < GOOD:
        rows_bind = plan.window_rows and plan.num_rows / plan.window_rows > plan.group_bytes.sum() / plan.window_bytes
        if plan.window_rows and rows_bind:
            plan = replace(plan, window_rows=2 * plan.window_rows)
        else:
            plan = replace(plan, window_bytes=2 * plan.window_bytes)
    return plan
