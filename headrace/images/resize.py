"""Computes one window of a bilinear resize, with OpenCV's arithmetic. `kernel/src/resize.c` does the same for JPEGs."""

import numpy as np

_WEIGHT_ONE = 2048


def _taps(source: int, resized: int, first: int, count: int, *, is_column: bool) -> tuple[np.ndarray, np.ndarray]:
    """The two source samples of each output along one axis, and their weights. Both are 2×count."""
    centres = ((first + np.arange(count) + 0.5) * (1 / (resized / source)) - 0.5).astype(np.float32)
    before = np.floor(centres)
    shares = centres - before
    if is_column:
        shares[(before < 0) | (before >= source - 1)] = 0
    samples = np.clip(before.astype(np.int64) + np.arange(2)[:, None], 0, source - 1)
    return samples, np.rint(np.stack([1 - shares, shares]) * _WEIGHT_ONE).astype(np.int32)


def resized_window(pixels: np.ndarray, size: tuple[int, int], window: tuple[int, ...]) -> np.ndarray:
    """The top, left, height and width `window` of H×W×3 pixels that are resized to the height and width `size`."""
    top, left, height, width = window
    rows, row_weights = _taps(pixels.shape[0], size[0], top, height, is_column=False)
    columns, column_weights = _taps(pixels.shape[1], size[1], left, width, is_column=True)
    neighbours = pixels[rows[:, :, None, None], columns]  # 2×height×2×width×3
    along_rows = (neighbours * column_weights[:, :, None]).sum(axis=2) >> 4
    return (((along_rows * row_weights[:, :, None, None]) >> 16).sum(axis=0) + 2 >> 2).astype(np.uint8)
