"""Scores rows of any length with a causal model, each as if it were alone.

A row that is longer than the model's window is scored in windows that overlap by half. Each token counts once, and
follows at least half a window of its own row:

row        a b c d e f g
window 0   a B C D
window 1       c d E F
window 2           e f G
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from headrace.samples.base import IGNORED

_MOST_TOKENS = 4096  # in one call of the model, unless a single window has more. Their logits take the memory

Logits = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # from N×L ids and positions


class _Window(NamedTuple):
    row: int
    ids: np.ndarray
    targets: np.ndarray  # the label that follows each id, where this window scores that


def _windows(row: int, ids: np.ndarray, labels: np.ndarray, width: int) -> Iterator[_Window]:
    start, scored_to = 0, 1
    while scored_to < len(ids):
        end = min(start + width, len(ids))
        targets = np.full(end - start, IGNORED)
        targets[scored_to - start - 1 : -1] = labels[scored_to:end]
        if (targets != IGNORED).any():
            yield _Window(row, ids[start:end], targets)
        start, scored_to = start + width // 2, end


def _groups(windows: list[_Window], most_windows: int) -> Iterator[list[_Window]]:
    """Windows of like lengths, the longest first."""
    group: list[_Window] = []
    for window in sorted(windows, key=lambda own: -len(own.ids)):
        longest = len(group[0].ids) if group else 0
        is_full = len(group) == most_windows or (len(group) + 1) * longest > _MOST_TOKENS
        if is_full or 2 * len(window.ids) < longest:
            yield group
            group = []
        group.append(window)
    if group:
        yield group


def summed_losses(
    logits_of: Logits,
    ids: Sequence[np.ndarray | None],
    labels: Sequence[np.ndarray | None],
    *,
    width: int,
    device: torch.device,
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's loss, summed over its tokens that have a label, and their number. A row of None has none.

    Each window has a sequence to itself. Its padding comes after it, where a causal model does not look.
    """
    windows = [
        window
        for row, (own_ids, own_labels) in enumerate(zip(ids, labels, strict=True))
        if own_ids is not None and own_labels is not None
        for window in _windows(row, own_ids, own_labels, width)
    ]
    totals, counts = np.zeros(len(ids)), np.zeros(len(ids), np.int64)
    for group in _groups(windows, most_windows=len(ids)):
        shape = len(group), len(group[0].ids)
        inputs, targets = np.zeros(shape, np.int64), np.full(shape, IGNORED)
        for place, window in enumerate(group):
            inputs[place, : len(window.ids)], targets[place, : len(window.ids)] = window.ids, window.targets
        positions = torch.arange(shape[1], device=device).repeat(shape[0], 1)
        logits = logits_of(torch.from_numpy(inputs).to(device), positions).flatten(0, 1).float()
        losses = functional.cross_entropy(logits, torch.from_numpy(targets).to(device).flatten(), reduction="none")
        rows = [window.row for window in group]
        np.add.at(totals, rows, losses.view(shape).cpu().numpy().sum(axis=1, dtype=np.float64))
        np.add.at(counts, rows, (targets != IGNORED).sum(axis=1))
    return totals, counts
