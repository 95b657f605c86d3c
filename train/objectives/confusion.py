"""Counts how often each class was taken for each other, and works out the figures for each class."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

Confusion = Counter[tuple[int, int]]  # by true and predicted class number. It is sparse, since classes may be many


def count(truth: torch.Tensor, predicted: torch.Tensor, num_classes: int) -> Confusion:
    pairs, counts = (truth * num_classes + predicted).unique(return_counts=True)
    return Counter({divmod(pair, num_classes): n for pair, n in zip(pairs.tolist(), counts.tolist(), strict=True)})


def figures(classes: Sequence[Any], hits: np.ndarray, true: np.ndarray, predicted: np.ndarray) -> list[dict[str, Any]]:
    """An entry for each class that occurs or is predicted. A share of nothing is None."""

    def share(part: int, whole: int) -> float | None:
        return part / whole if whole else None

    return [
        {
            "class": label,
            "count": real,
            "precision": share(right, said),
            "recall": share(right, real),
            "f1": share(2 * right, real + said),
            "iou": share(right, real + said - right),
        }
        for label, right, real, said in zip(classes, hits.tolist(), true.tolist(), predicted.tolist(), strict=True)
        if real or said
    ]


def report(confusion: Confusion, classes: Sequence[Any]) -> dict[str, Any]:
    """`classes` has the figures, and `confusion` lists the true class number, the predicted one and their count."""
    cells = np.array([[*pair, n] for pair, n in sorted(confusion.items())], np.int64).reshape(-1, 3)
    truth, predicted, counts = cells.T
    totals = [
        np.bincount(numbers, weights, len(classes)).astype(np.int64)
        for numbers, weights in ((truth, counts * (truth == predicted)), (truth, counts), (predicted, counts))
    ]
    return {"classes": figures(classes, *totals), "confusion": cells.tolist()}
