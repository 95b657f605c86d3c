"""Packs whole examples into few sequences. It works on how many examples have each length, so its cost is small."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator

import numpy as np


def histogram(lengths: np.ndarray, capacity: int, weights: np.ndarray | None = None) -> np.ndarray:
    """How many examples have each length up to `capacity`. Longer ones count as empty, which are not packed."""
    return np.bincount(np.where(lengths > capacity, 0, lengths), weights, minlength=capacity + 1)


def count_sequences(counts: np.ndarray) -> int:
    """How many sequences `assign` fills with examples that have this `histogram`."""
    return sum(repeats for _, repeats in _patterns(counts))


def assign(lengths: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Each example's sequence, or −1 if it is not packed, and where in that it begins."""
    slots, first = [np.empty((3, 0), np.int64)], 0  # each slot's length, sequence and offset
    for pattern, repeats in _patterns(histogram(lengths, capacity)):
        numbers = np.repeat(np.arange(first, first + repeats), len(pattern))
        slots.append(np.stack([np.tile(pattern, repeats), numbers, np.tile(np.cumsum(pattern) - pattern, repeats)]))
        first += repeats
    slot_lengths, *places = np.concatenate(slots, axis=1)
    packed = np.flatnonzero((lengths > 0) & (lengths <= capacity))
    by_length = packed[np.argsort(lengths[packed], kind="stable")]
    slots_by_length = np.argsort(slot_lengths, kind="stable")
    sequences, offsets = np.full((2, len(lengths)), -1)
    sequences[by_length], offsets[by_length] = (values[slots_by_length] for values in places)
    return sequences, offsets


def assign_in_order(lengths: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """As `assign`, but the examples keep their order: one that does not fit begins the next sequence."""
    packed = np.flatnonzero((lengths > 0) & (lengths <= capacity))
    begins = np.cumsum(lengths[packed]) - lengths[packed]
    following, firsts = (begins + lengths[packed]).searchsorted(begins + capacity, "right").tolist(), [0]
    while firsts[-1] < len(packed):
        firsts.append(following[firsts[-1]])
    sequences, offsets = np.full((2, len(lengths)), -1)
    sequences[packed] = np.repeat(np.arange(len(firsts) - 1), np.diff(firsts))
    offsets[packed] = begins - begins[np.array(firsts)[sequences[packed]]]
    return sequences, offsets


def _patterns(counts: np.ndarray) -> Iterator[tuple[list[int], int]]:
    """Yields the lengths that fill a sequence, and how many sequences are filled alike.

    As in first-fit decreasing, the longest example that fits goes next. But one that would leave a gap too small for
    any other gives way to a shorter one, which matters when examples are all of about one length.
    """
    left = {length: count for length, count in enumerate(counts.tolist()) if length and count}
    available = sorted(left)
    while available:
        room, pattern = len(counts) - 1, list[int]()
        while available and room >= available[0]:
            place = bisect_right(available, room) - 1
            if pattern and 0 < room - available[place] < available[0] and room >= 2 * available[0]:
                place = bisect_right(available, room - available[0]) - 1
            pattern.append(length := available[place])
            room, left[length] = room - length, left[length] - 1
            if not left[length]:
                del available[place]
        uses = Counter(pattern)
        more = min(left[length] // count for length, count in uses.items())
        for length, count in uses.items() if more else ():
            left[length] -= more * count
            if not left[length]:
                available.remove(length)
        yield pattern, 1 + more
