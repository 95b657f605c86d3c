"""Plans that arrange a shuffled window's rows by their lengths: into batches of like rows, or into packed sequences.

A packed window is a line of tokens, which is cut every `sequence_length`:

    documents, joined    | a a a a a | b b | c c c c c c c c | d d d |
    examples, whole      | a a a a a | b b | . | c c c c c c c c | d d d | . . . . . |
    sequences            |           0         |        1        |         2         |
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from headrace.order import bin_packing
from headrace.order.base import Pieces, ReadLengths
from headrace.order.draws import Keys, derive, permutation
from headrace.order.memo import recent
from headrace.order.plan import Layout, Plan


@dataclass(frozen=True, eq=False, kw_only=True)
class _ByLength(Plan):
    read_lengths: ReadLengths | None = None

    def reading_lengths(self, read: ReadLengths) -> Self:
        return replace(self, read_lengths=read)

    def _order(self, key: Keys, count: int) -> np.ndarray:
        return permutation(key, count) if self.shuffle else np.arange(count)

    def _lengths(self, groups: np.ndarray) -> np.ndarray:
        assert self.read_lengths
        return self.read_lengths(groups).astype(np.int64)


@dataclass(frozen=True, eq=False, kw_only=True)
class Bucketed(_ByLength):
    """Sorts a window's rows by length, cuts them into batches, and shuffles those.

    Rows that share a batch with another window, or that fall in the epoch's tail, stay as they were drawn.
    """

    @recent(2)
    def _row_order(self, epoch: int, window: int) -> tuple[np.ndarray, np.ndarray | None]:
        row_ids, repeats = super()._row_order(epoch, window)
        groups, size = self.window_groups(epoch, window), self.batch_size
        lengths = self._lengths(groups)[np.searchsorted(self._row_ids(groups), row_ids)]
        first = min(len(row_ids), -self.window_range(epoch, window).start % size)
        batches = (len(row_ids) - first) // size
        whole, order = slice(first, first + batches * size), np.arange(len(row_ids))
        by_length = first + np.argsort(lengths[whole], kind="stable").reshape(batches, size)
        order[whole] = by_length[self._order(derive(self.seed, "buckets", epoch, window), batches)].ravel()
        return row_ids[order], None if repeats is None else repeats[order]


@dataclass(frozen=True, eq=False, kw_only=True)
class Packed(_ByLength):
    """A plan whose samples are sequences. Between batches it keeps a count for each row group, none for each row."""

    group_tokens: np.ndarray
    rows_too_long: int = 0  # and so left out

    @abstractmethod
    def _token_starts(self, epoch: int) -> np.ndarray:
        """Where each window begins in the epoch's line of tokens, then where the last ends."""

    @abstractmethod
    def _offsets(self, lengths: np.ndarray, key: Keys) -> np.ndarray:
        """Where each of a window's shuffled rows begins in its line of tokens, or −1 for a row that is left out."""

    @property
    def num_samples(self) -> int:
        return -(-self._line_length // self.sequence_length)

    @cached_property
    def _line_length(self) -> int:
        return int(self._token_starts(0)[-1])

    def window_at(self, epoch: int, position: int) -> int:
        return int(np.searchsorted(self._token_starts(epoch), position * self.sequence_length, side="right")) - 1

    def window_range(self, epoch: int, window: int) -> range:
        start, stop = self._token_starts(epoch)[window : window + 2].tolist()
        return range(start // self.sequence_length, -(-stop // self.sequence_length))

    def windows_between(self, epoch: int, start: int, stop: int) -> range:
        end = np.searchsorted(self._token_starts(epoch), stop * self.sequence_length)
        return range(self.window_at(epoch, start), min(int(end), self.num_windows))

    @recent(2)
    def _line(self, epoch: int, window: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A window's rows from first to last, and where each begins and ends in the epoch's line of tokens."""
        groups = self.window_groups(epoch, window)
        key = derive(self.seed, "rows", epoch, window)
        order = self._order(key, int(self.group_rows[groups].sum()))
        row_ids, lengths = self._row_ids(groups)[order], self._lengths(groups)[order]
        offsets = self._offsets(lengths, derive(key, "sequences"))
        placed = np.flatnonzero((offsets >= 0) & (lengths > 0))
        placed = placed[np.argsort(offsets[placed], kind="stable")]
        begins = self._token_starts(epoch)[window] + offsets[placed]
        return row_ids[placed], begins, begins + lengths[placed]

    def _sequences_at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        """Which sequence of the epoch's line of tokens each position has."""
        return positions

    def pieces(self, epoch: int, positions: np.ndarray) -> list[Pieces]:
        width, found = self.sequence_length, []
        lefts = self._sequences_at(epoch, positions) * width
        for window in self.windows_between(epoch, int(positions[0]), int(positions[-1]) + 1):
            row_ids, begins, ends = self._line(epoch, window)
            firsts = np.searchsorted(ends, lefts, side="right")
            counts = np.searchsorted(begins, lefts + width) - firsts  # of the rows in each sequence
            if not counts.any():
                continue
            places = np.repeat(np.arange(len(positions)), counts)
            rows = np.arange(len(places)) + np.repeat(firsts - (np.cumsum(counts) - counts), counts)
            start, stop = np.maximum(begins[rows], lefts[places]), np.minimum(ends[rows], lefts[places] + width)
            targets = places * width + start - lefts[places]
            found.append(Pieces(window, row_ids[rows], start - begins[rows], stop - start, targets))
        return found


@dataclass(frozen=True, eq=False, kw_only=True)
class JoinedDocuments(Packed):
    """Joins the documents with no gap, across windows too, so only an epoch's last sequence has padding."""

    shuffles_sequences: bool = False  # among those that lie wholly in one window

    @recent(2)
    def _sequence_order(self, epoch: int, window: int) -> tuple[int, np.ndarray]:
        """The first sequence that lies wholly in a window, and the order of all that do."""
        start, stop = self._token_starts(epoch)[window : window + 2].tolist()
        first, end = -(-start // self.sequence_length), stop // self.sequence_length
        return first, first + self._order(derive(self.seed, "cut sequences", epoch, window), max(0, end - first))

    def _sequences_at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        if not self.shuffles_sequences:
            return positions
        sequences = positions.copy()
        for window in self.windows_between(epoch, int(positions[0]), int(positions[-1]) + 1):
            first, order = self._sequence_order(epoch, window)
            is_inside = (first <= positions) & (positions < first + len(order))
            sequences[is_inside] = order[positions[is_inside] - first]
        return sequences

    @recent(4)
    def _token_starts(self, epoch: int) -> np.ndarray:
        tokens = np.zeros(self.num_windows + 1, np.int64)
        np.add.at(tokens, self.layout(epoch).window_of + 1, self.group_tokens)
        return np.cumsum(tokens)

    def _offsets(self, lengths: np.ndarray, key: Keys) -> np.ndarray:
        return np.cumsum(lengths) - lengths


@dataclass(frozen=True, eq=False, kw_only=True)
class WholeExamples(Packed):
    """Packs examples whole, and leaves out any that is longer than a sequence.

    Every epoch must have the same number of steps, and how many sequences a window fills depends on its lengths. So
    the windows keep the row groups of the first epoch. Their order, and the examples that share a sequence, change.
    """

    window_sequences: np.ndarray  # for each window of the first epoch

    def _window_order(self, epoch: int) -> np.ndarray:
        key = derive(self.seed, "windows", epoch)
        return self._order(key, self.num_windows) if epoch else np.arange(self.num_windows)

    @recent(4)
    def layout(self, epoch: int) -> Layout:
        first, order = super().layout(0), self._window_order(epoch)
        starts = np.concatenate([[0], np.cumsum(self.window_sequences[order])])
        return Layout(np.argsort(order)[first.window_of], [first.groups[window] for window in order], starts)

    def _token_starts(self, epoch: int) -> np.ndarray:
        return self.layout(epoch).starts * self.sequence_length

    def _offsets(self, lengths: np.ndarray, key: Keys) -> np.ndarray:
        sequences, within = bin_packing.assign(lengths, self.sequence_length)
        order = self._order(key, int(sequences.max()) + 1)
        return np.where(sequences < 0, -1, np.append(order, 0)[sequences] * self.sequence_length + within)
