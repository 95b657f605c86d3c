"""Deals row groups into shuffle windows."""

import math
from itertools import pairwise

import numpy as np

from headrace.order.draws import Keys, derive, uniform

# A window may run this far over its setting, so that "a twentieth of the table" gives 20 windows, not 21.
TOLERANCE = 1.05


def count_windows(shares: np.ndarray) -> int:
    """How many windows hold row groups of these sizes, each given as a share of one window."""
    total = float(shares.sum())
    return min(len(shares), max(1, round(total), math.ceil(total / TOLERANCE)))


def cut(sizes: np.ndarray, num_windows: int) -> np.ndarray:
    """The window of each row group when the table is read in order. There may be fewer than `num_windows`."""
    middles = np.cumsum(sizes) - sizes / 2
    return np.unique((middles * num_windows / sizes.sum()).astype(np.int64), return_inverse=True)[1]


def split_into_runs(strata: np.ndarray, num_windows: int) -> list[slice]:
    """Cuts the table into runs of at most `num_windows` row groups, splitting a stratum only if it is longer.

    A stratum is a run of groups that look alike: the same folder and the same commonest label.
    """
    edges = [0, *(np.flatnonzero(np.diff(strata)) + 1).tolist(), len(strata)]
    cuts = [0]
    for first, end in pairwise(edges):
        if end - cuts[-1] > num_windows and first > cuts[-1]:
            cuts.append(first)
        while end - cuts[-1] > num_windows:
            cuts.append(cuts[-1] + num_windows)
    return [slice(first, end) for first, end in pairwise([*cuts, len(strata)])]


def deal(sizes: np.ndarray, runs: list[slice], num_windows: int, key: Keys) -> np.ndarray:
    """Returns the window of each row group, for one epoch of a shuffled table.

    The groups of a run go to different windows, the largest group to the emptiest window, so every window draws evenly
    on the whole table. Noise of half a mean group decides between near equals, which gives a group other neighbours in
    each epoch.
    """
    window_of = np.zeros(len(sizes), np.int64)
    if num_windows == 1:
        return window_of
    noise = sizes.mean() / 2
    noisy_sizes = sizes + noise * uniform(derive(key, "groups"), len(sizes))[0]
    tie_breaks = noise * uniform(derive(key, "windows", np.arange(len(runs))), num_windows)
    loads = np.zeros(num_windows)
    for run, tie_break in zip(runs, tie_breaks, strict=True):
        groups = run.start + np.argsort(-noisy_sizes[run], kind="stable")
        empty_first = np.where(loads > 0, loads, -noise)
        windows = np.argsort(empty_first + tie_break, kind="stable")[: len(groups)]
        window_of[groups] = windows
        loads[windows] += sizes[groups]
    return window_of
