"""Estimates how well a plan mixes a table's labels, from the label counts of its row groups."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from headrace.order.lanes import Lanes
from headrace.order.plan import Plan

GOOD = 0.9  # the least `Mixing.share` that counts as mixing well
_COMMON = 0.5  # a class is common if a full shuffle puts it in this share of the batches
_SAMPLED_WINDOWS = 64

GroupCounts = Sequence[tuple[np.ndarray, np.ndarray]]  # for each row group: class numbers and their counts


@dataclass(frozen=True)
class Mixing:
    """Expected numbers of distinct labels in a batch."""

    full_shuffle: float  # if the whole table were one window
    mean: float  # under the plan, over a sample of its windows
    last_window: float  # under the plan, at the end of the epoch
    part_share: float  # as `share`, for one lane's part of a batch
    least_share: float  # as `share`, for the one common class that is missing most often

    @property
    def share(self) -> float:
        """The plan's mean as a fraction of a full shuffle's."""
        return self.mean / self.full_shuffle if self.full_shuffle else 1.0


def class_counts(counts: GroupCounts) -> np.ndarray:
    """The number of rows of each class in these row groups, indexed by class number."""
    classes, rows = (np.concatenate(column) for column in zip(*counts, strict=True))
    return np.bincount(classes, rows)


def balanced(counts: GroupCounts) -> GroupCounts:
    """The counts, scaled so that every class has the same total."""
    totals = class_counts(counts)
    return [(classes, rows / totals[classes]) for classes, rows in counts]


def _chance_of_absence(counts: GroupCounts, groups: np.ndarray, classes: int, draws: int) -> np.ndarray:
    """For each class, the chance that so many draws, with replacement, from these row groups miss it."""
    rows = class_counts([counts[group] for group in groups])
    return (1 - np.pad(rows, (0, classes - len(rows))) / (rows.sum() or 1)) ** draws


def _sampled_windows(plan: Plan) -> list[np.ndarray]:
    """The row groups at evenly spaced points of the first epoch, the last at its end."""
    layout = plan.layout(0)
    # Windows smaller than a batch share it, so they are judged together.
    span = max(1, plan.batch_size * plan.num_windows // plan.num_rows)
    ends = np.linspace(min(span, plan.num_windows), plan.num_windows, _SAMPLED_WINDOWS).astype(int)
    if plan.weights is not None:  # windows then differ in length
        ends = np.searchsorted(layout.starts, np.linspace(1, plan.num_rows, _SAMPLED_WINDOWS))
    return [np.concatenate(layout.groups[max(0, end - span) : end]) for end in ends]


def measure(plan: Plan, counts: GroupCounts, lanes: int = 1) -> Mixing:
    """Estimates the mixing in the first epoch of a shuffled plan, if it is cut into so many lanes."""
    everything, part = np.arange(len(counts)), plan.batch_size // lanes
    parts = [(lane.plan, lane.groups) for lane in Lanes.of(plan, lanes).lanes] if lanes > 1 else [(plan, everything)]
    classes = len(class_counts(counts))
    absent, in_a_part = np.ones((_SAMPLED_WINDOWS, classes)), 0.0
    for own, groups in parts:
        chances = np.array([_chance_of_absence(counts, groups[some], classes, part) for some in _sampled_windows(own)])
        absent, in_a_part = absent * chances, in_a_part + (1 - chances).sum(axis=1).mean() / lanes
    distinct = (1 - absent).sum(axis=1).tolist()
    best, best_part = (1 - _chance_of_absence(counts, everything, classes, n) for n in (plan.batch_size, part))
    shares = (1 - absent.mean(axis=0))[best >= _COMMON] / best[best >= _COMMON]
    return Mixing(
        full_shuffle=float(best.sum()),
        mean=float(np.mean(distinct)),
        last_window=distinct[-1],
        part_share=in_a_part / best_part.sum() if best_part.any() else 1.0,
        least_share=float(shares.min(initial=1)),
    )


def is_good(plan: Plan, counts: GroupCounts, lanes: int = 1) -> bool:
    """Whether batches hold about the labels that a full shuffle gives them.

    Weights can crowd all the draws of a rare class into one window, so with those each common class is judged too.
    """
    if plan.num_windows == 1:
        return True
    mixing = measure(plan, counts, lanes)
    return mixing.share >= GOOD and (plan.weights is None or mixing.least_share >= GOOD)


def window_that_mixes(plan: Plan, counts: GroupCounts, lanes: int = 1) -> Plan:
    """Doubles the plan's window until it mixes well or holds the whole table, and returns that plan."""
    while not is_good(plan, counts, lanes):
        windows_by_bytes = plan.group_bytes.sum() / plan.window_bytes
        if plan.window_rows and plan.num_rows / plan.window_rows > windows_by_bytes:  # rows are the tighter limit
            plan = replace(plan, window_rows=2 * plan.window_rows)
        else:
            plan = replace(plan, window_bytes=2 * plan.window_bytes)
    return plan
