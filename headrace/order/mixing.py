"""Estimates how well a plan mixes a table's labels, from the label counts of its row groups."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from headrace.order.plan import Plan

GOOD = 0.9  # the least `Mixing.share` that counts as mixing well
_SAMPLED_WINDOWS = 64

GroupCounts = Sequence[tuple[np.ndarray, np.ndarray]]  # for each row group: class numbers and their counts


@dataclass(frozen=True)
class Mixing:
    """Expected numbers of distinct labels in a batch."""

    full_shuffle: float  # if the whole table were one window
    mean: float  # under the plan, over a sample of its windows
    last_window: float  # under the plan, at the end of the epoch

    @property
    def share(self) -> float:
        """The plan's mean as a fraction of a full shuffle's."""
        return self.mean / self.full_shuffle if self.full_shuffle else 1.0


def class_counts(counts: GroupCounts) -> np.ndarray:
    """The number of rows of each class in these row groups, indexed by class number."""
    classes, rows = (np.concatenate(column) for column in zip(*counts, strict=True))
    return np.bincount(classes, rows).astype(np.int64)


def _expected_distinct(counts: np.ndarray, batch_size: int) -> float:
    """The expected number of classes in a batch drawn, with replacement, from rows with these class counts."""
    return float((1 - (1 - counts / max(1, counts.sum())) ** batch_size).sum())


def measure(plan: Plan, counts: GroupCounts) -> Mixing:
    """Estimates the mixing in the first epoch of a shuffled plan."""
    windows = plan.layout(0).groups
    # Windows smaller than a batch share it, so they are judged together.
    span = max(1, plan.batch_size * plan.num_windows // plan.num_rows)
    ends = np.unique(np.linspace(min(span, len(windows)), len(windows), _SAMPLED_WINDOWS).astype(int))
    distinct = []
    for end in ends:
        groups = np.concatenate(windows[max(0, end - span) : end])
        distinct.append(_expected_distinct(class_counts([counts[group] for group in groups]), plan.batch_size))
    full_shuffle = _expected_distinct(class_counts(counts), plan.batch_size)
    return Mixing(full_shuffle=full_shuffle, mean=float(np.mean(distinct)), last_window=distinct[-1])


def window_that_mixes(plan: Plan, counts: GroupCounts) -> Plan:
    """Doubles the plan's window until it mixes well or holds the whole table, and returns that plan."""
    while plan.num_windows > 1 and measure(plan, counts).share < GOOD:
        windows_by_bytes = plan.group_bytes.sum() / plan.window_bytes
        if plan.window_rows and plan.num_rows / plan.window_rows > windows_by_bytes:  # rows are the tighter limit
            plan = replace(plan, window_rows=2 * plan.window_rows)
        else:
            plan = replace(plan, window_bytes=2 * plan.window_bytes)
    return plan
