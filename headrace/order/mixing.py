"""Estimates how well an order mixes a table's labels, from the label counts of its row groups."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from headrace.order.arrangement import Arrangement
from headrace.order.group_counts import GroupCounts
from headrace.order.shuffled import Windowed

GOOD = 0.9  # the least `Mixing.share` that counts as mixing well
_COMMON = 0.5  # a class is common if a full shuffle puts it in this share of the batches
_SAMPLED_WINDOWS = 64


class Mixing(NamedTuple):
    """Expected numbers of distinct labels in a batch."""

    full_shuffle: float  # if the whole table were one window
    mean: float  # under the order, over a sample of its windows
    last_window: float  # under the order, at the end of the epoch
    share: float  # the mean as a fraction of a full shuffle's
    part_share: float  # the same, for one lane's part of a batch
    least_share: float  # the same, for the one common class that is missing most often


def _chance_of_absence(rows: np.ndarray, classes: int, draws: int) -> np.ndarray:
    """For each class, the chance that so many draws, with replacement, miss it, given the `rows` of each class."""
    return (1 - np.pad(rows, (0, classes - len(rows))) / (rows.sum() or 1)) ** draws


def _sampled_windows(order: Windowed, batch_size: int, *, by_position: bool) -> list[np.ndarray]:
    """The row groups at evenly spaced points of the first epoch, the last at its end."""
    layout, windows = order.layout(0), order.num_windows
    # Windows smaller than a batch share it, so they are judged together.
    span = max(1, batch_size * windows // order.num_samples)
    ends = np.linspace(min(span, windows), windows, _SAMPLED_WINDOWS).astype(int)
    if by_position:  # for windows that differ in length
        ends = np.searchsorted(layout.starts, np.linspace(1, order.num_samples, _SAMPLED_WINDOWS))
    return [order.groups[np.concatenate(layout.members[max(0, end - span) : end])] for end in ends]


def measure(table: Arrangement, counts: GroupCounts) -> Mixing:
    """Estimates the mixing in the first epoch of a shuffled table."""
    totals, part = counts.totals(), table.batch_size // table.lanes
    classes = len(totals)
    absent, in_a_part = np.ones((_SAMPLED_WINDOWS, classes)), 0.0
    for lane in table.rows():
        sampled = _sampled_windows(lane, part, by_position=table.weights is not None)
        chances = np.array([_chance_of_absence(counts.take(groups).totals(), classes, part) for groups in sampled])
        absent, in_a_part = absent * chances, in_a_part + (1 - chances).sum(axis=1).mean() / table.lanes
    distinct = (1 - absent).sum(axis=1)
    best, best_part = (1 - _chance_of_absence(totals, classes, n) for n in (table.batch_size, part))
    shares = (1 - absent.mean(axis=0))[best >= _COMMON] / best[best >= _COMMON]
    return Mixing(
        full_shuffle=float(best.sum()),
        mean=float(distinct.mean()),
        last_window=float(distinct[-1]),
        share=distinct.mean() / best.sum() if best.any() else 1.0,
        part_share=in_a_part / best_part.sum() if best_part.any() else 1.0,
        least_share=float(shares.min(initial=1)),
    )


def is_good(table: Arrangement, counts: GroupCounts) -> bool:
    """Whether batches hold about the labels that a full shuffle gives them.

    Weights can crowd all the draws of a rare class into one window, so with those each common class is judged too.
    """
    if table.shuffled.num_windows == 1:
        return True
    mixing = measure(table, counts)
    return mixing.share >= GOOD and (table.weights is None or mixing.least_share >= GOOD)


def window_that_mixes(table: Arrangement, counts: GroupCounts) -> Arrangement:
    """Doubles the window until it mixes well or holds the whole table."""
    while not is_good(table, counts):
        order = table.shuffled
        windows_by_bytes = order.group_bytes.sum() / order.window_bytes
        if order.window_rows and order.num_rows / order.window_rows > windows_by_bytes:  # rows are the tighter limit
            table = replace(table, shuffled=replace(order, window_rows=2 * order.window_rows))
        else:
            table = replace(table, shuffled=replace(order, window_bytes=2 * order.window_bytes))
    return table
