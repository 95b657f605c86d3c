"""Counts how often each class was taken for each other, and works out the figures for each class."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

Confusion = Counter[tuple[int, int]]  # by true and predicted class number. It is sparse, since classes may be many


def count(truth: torch.Tensor, predicted: torch.Tensor, num_classes: int) -> Confusion:
    pairs, counts = (truth * num_classes + predicted).unique(return_counts=True)
    return Counter({divmod(pair, num_classes): n for pair, n in zip(pairs.tolist(), counts.tolist(), strict=True)})


def figures(label: Any, *, hits: int, true: int, predicted: int) -> dict[str, Any]:
    """A class's entry in a report. A share of nothing is None."""
    return {
        "class": label,
        "count": true,
        "precision": hits / predicted if predicted else None,
        "recall": hits / true if true else None,
        "f1": 2 * hits / (true + predicted),
        "iou": hits / (true + predicted - hits),
    }


def report(confusion: Confusion, classes: Sequence[Any]) -> dict[str, Any]:
    """`classes` has figures for each that occurs or is predicted. `confusion` lists pairs of numbers, with counts."""
    true, predicted = Counter[int](), Counter[int]()
    for (real, said), times in confusion.items():
        true[real] += times
        predicted[said] += times
    each = [
        figures(classes[n], hits=confusion[n, n], true=true[n], predicted=predicted[n])
        for n in sorted(true | predicted)
    ]
    return {"classes": each, "confusion": [[*pair, times] for pair, times in sorted(confusion.items())]}
