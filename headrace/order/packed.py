"""Orders whose samples are sequences of tokens, packed from the rows of another order.

A window is a line of tokens, which is cut every `width`:

    documents, joined    | a a a a a | b b | c c c c c c c c | d d d |
    examples, whole      | a a a a a | b b | . | c c c c c c c c | d d d | . . . . . |
    sequences            |           0         |        1        |         2         |

Every epoch must have the same number of steps, so the length of each window's line is fixed beforehand. Rows that are
drawn by weight fill it only on average. Then the line's last few rows are left out, or the gap is filled.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from headrace.order import bin_packing
from headrace.order.base import Pieces, ReadLengths
from headrace.order.draws import Keys, derive, uniform
from headrace.order.memo import recent
from headrace.order.runs import TokenRuns
from headrace.order.shuffled import Layout, Windowed

# Given some row groups, yields each with the lengths of its rows, in any order.
CountLengths = Callable[[np.ndarray], Iterator[tuple[int, np.ndarray]]]
_LONG_SHARE = 0.01  # of a window, above which a document is long


class _Line(NamedTuple):
    """Rows from first to last, and where each begins and ends in the epoch's line of tokens."""

    row_ids: np.ndarray
    begins: np.ndarray
    ends: np.ndarray
    origins: np.ndarray  # where its first token would lie. That is `begins`, unless the run starts inside its row


def _own_tokens(order: Windowed, member: int, lengths: np.ndarray, *, whole: bool) -> tuple[np.ndarray, np.ndarray]:
    """Given the lengths of a row group's rows, returns the first token and the count that the order takes of its own.

    Two lanes divide the tokens of a document that they share. A whole example goes to the first. If rows are drawn by
    weight, the lanes divide its weight instead.
    """
    share = order.shuffled.share
    start = share.first_row_ids[member] - share.table.starts[share.groups[member]]
    counts = lengths[start : start + share.rows[member]].astype(np.int64)
    firsts = np.zeros_like(counts)
    if (partial_rows := share.partial_rows_of(member)) and order.expected_draws(member) is None:
        for offset, *part in partial_rows:
            first, end = (round((np.ceil(edge) if whole else edge) * counts[offset]) for edge in part)
            firsts[offset], counts[offset] = first, end - first
    return firsts, counts


def _counted(order: Windowed, count: CountLengths, *, whole: bool) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yields each member of the order's share, with its rows' lengths and how often each comes in an epoch."""
    for group, lengths in count(order.groups):
        member = int(order.groups.searchsorted(group))
        _, lengths = _own_tokens(order, member, lengths, whole=whole)
        draws = order.expected_draws(member)
        yield member, lengths, np.ones_like(lengths) if draws is None else draws


@dataclass(frozen=True, eq=False, kw_only=True)
class Packed(Windowed):
    """Between batches it keeps a count for each row group, and none for each row."""

    order: Windowed
    width: int
    room: np.ndarray  # how much of the line of tokens each member of the share accounts for
    tokens: int  # in an epoch, without padding
    read_lengths: ReadLengths | None = None

    keeps_rows_whole = False

    @abstractmethod
    def _place(self, lengths: np.ndarray, room: int, key: Keys) -> tuple[np.ndarray, np.ndarray]:
        """Fills a line with some of a window's drawn rows. Returns which, first to last, and where each begins."""

    @property
    def parts(self) -> list[Windowed]:
        return [self.order]

    @property
    def sequence_length(self) -> int:
        return self.width

    def reading_lengths(self, read: ReadLengths) -> Self:
        return replace(self, read_lengths=read)

    def packing_totals(self) -> Counter[str]:
        return Counter(tokens=self.tokens, sequences=self.num_samples)

    @recent(4)
    def layout(self, epoch: int) -> Layout:
        return self.shuffled.layout(epoch).resized(self.room)

    def _drawn(self, epoch: int, window: int) -> tuple[np.ndarray, ...]:
        """A window's runs in the order in which they are drawn: their row ids, first tokens and counts."""
        assert self.read_lengths
        members = self.layout(epoch).members[window]
        groups = self.groups[members]
        by_group = np.split(self.read_lengths(groups), np.cumsum(self.table.rows[groups])[:-1])
        own = [
            _own_tokens(self.order, member, lengths, whole=self.keeps_rows_whole)
            for member, lengths in zip(members.tolist(), by_group, strict=True)
        ]
        rows, firsts, counts = self._runs(epoch, window, *map(np.concatenate, zip(*own, strict=True)))
        return self.shuffled.share.row_ids(members)[rows], firsts, counts

    @recent(2)
    def _line(self, epoch: int, window: int) -> _Line:
        (start, end), key = (
            self.layout(epoch).starts[window : window + 2],
            derive(self.shuffled.seed, "rows", epoch, window),
        )
        row_ids, firsts, counts = self._drawn(epoch, window)
        placed, offsets = self._place(counts, int(end - start), derive(key, "sequences"))
        begins = start + offsets
        return _Line(row_ids[placed], begins, np.minimum(begins + counts[placed], end), begins - firsts[placed])

    def unseen_tokens(self, epoch: int, window: int, position: int) -> TokenRuns:
        row_ids, begins, ends, origins = self._line(epoch, window)
        runs = TokenRuns(row_ids, begins - origins, ends - begins, begins)
        if not len(seen := np.arange(self.layout(epoch).starts[window] // self.width, position)):
            return runs
        pieces, targets = runs.cut(begins, self.width)
        return pieces.take(~np.isin(targets // self.width, self._sequences_at(epoch, seen))).joined()

    def _runs(self, epoch: int, window: int, firsts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, ...]:
        """Given the tokens of a window's rows, returns the runs that are drawn: their rows, first tokens and counts."""
        rows, _ = self.order.draw(epoch, window)
        return rows, firsts[rows], counts[rows]

    def _sequences_at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        """Which sequence of the epoch's line of tokens each position has."""
        return positions

    def pieces(self, epoch: int, positions: np.ndarray) -> Pieces:
        width, found = self.width, []
        lefts = self._sequences_at(epoch, positions) * width
        for window in self.windows_between(epoch, int(positions[0]), int(positions[-1]) + 1):
            row_ids, begins, ends, origins = self._line(epoch, window)
            firsts = np.searchsorted(ends, lefts, side="right")
            counts = np.searchsorted(begins, lefts + width) - firsts  # of the rows in each sequence
            places = np.repeat(np.arange(len(positions)), counts)
            rows = np.arange(len(places)) + np.repeat(firsts - (np.cumsum(counts) - counts), counts)
            start, stop = np.maximum(begins[rows], lefts[places]), np.minimum(ends[rows], lefts[places] + width)
            targets = places * width + start - lefts[places]
            found.append(Pieces(row_ids[rows], start - origins[rows], stop - start, targets))
        return Pieces.joined(found)


@dataclass(frozen=True, eq=False, kw_only=True)
class JoinedDocuments(Packed):
    """Joins the documents with no gap, across windows too, so only an epoch's last sequence has padding."""

    shuffles_sequences: bool = False  # among those that lie wholly in one window

    @classmethod
    def of(cls, order: Windowed, count: CountLengths, *, width: int, shuffle: bool) -> Self:
        tokens = np.zeros(len(order.groups))
        for member, lengths, draws in _counted(order, count, whole=False):
            tokens[member] = (lengths * draws).sum()
        room = np.diff(np.rint(np.cumsum(tokens)).astype(np.int64), prepend=0)
        return cls(order=order, width=width, room=room, tokens=int(room.sum()), shuffles_sequences=shuffle)

    def _runs(self, epoch: int, window: int, firsts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, ...]:
        """A long document that is due 1.3 times comes once, and then 30% of it, from a random token on.

        To draw it whole, now once and now twice, would overflow the window.
        """
        members = self.layout(epoch).members[window]
        if not (expected := [own for own in map(self.order.expected_draws, members) if own is not None]):
            return super()._runs(epoch, window, firsts, counts)
        due, key = np.concatenate(expected), derive(self.shuffled.seed, "tokens", epoch, window)
        long = np.flatnonzero(counts > max(self.width, _LONG_SHARE * (due * counts).sum()))
        extra = np.rint(due[long] % 1 * counts[long]).astype(np.int64)
        due[long] //= 1
        by_length = np.argsort(counts, kind="stable")  # so that the draws' tokens, and not only their number, add up
        times = np.diff(np.floor(np.cumsum(due[by_length]) + uniform(key, 1)[0, 0]), prepend=0).astype(np.int64)
        whole = np.repeat(by_length, times)
        starts = (uniform(derive(key, long), 1)[:, 0] * counts[long]).astype(np.int64)
        to_end = np.minimum(extra, counts[long] - starts)
        runs = [(whole, 0 * whole, counts[whole]), (long, starts, to_end), (long, 0 * long, extra - to_end)]
        order = self.shuffled.permutation(derive(key, "order"), len(whole) + 2 * len(long))
        return tuple(np.concatenate(values)[order] for values in zip(*runs, strict=True))

    def _place(self, lengths: np.ndarray, room: int, key: Keys) -> tuple[np.ndarray, np.ndarray]:
        """Draws that fall short of the room are followed by the same again."""
        placed = np.flatnonzero(lengths)
        placed = np.tile(placed, -(-room // max(1, int(lengths.sum()))))
        lengths = lengths[placed]
        begins = np.cumsum(lengths) - lengths
        fitting = begins.searchsorted(room)
        return placed[:fitting], begins[:fitting]

    @recent(2)
    def _sequence_order(self, epoch: int, window: int) -> tuple[int, np.ndarray]:
        """The first sequence that lies wholly in a window, and the order of all that do."""
        start, stop = self.layout(epoch).starts[window : window + 2].tolist()
        first, end = -(-start // self.width), stop // self.width
        key = derive(self.shuffled.seed, "cut sequences", epoch, window)
        return first, first + self.shuffled.permutation(key, max(0, end - first))

    def _sequences_at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        if not self.shuffles_sequences:
            return positions
        sequences = positions.copy()
        for window in self.windows_between(epoch, int(positions[0]), int(positions[-1]) + 1):
            first, order = self._sequence_order(epoch, window)
            is_inside = (first <= positions) & (positions < first + len(order))
            sequences[is_inside] = order[positions[is_inside] - first]
        return sequences


@dataclass(frozen=True, eq=False, kw_only=True)
class WholeExamples(Packed):
    """Packs examples whole, and leaves out any that is longer than a sequence.

    How many sequences a window fills depends on which lengths meet in it. So the order must keep its windows from epoch
    to epoch. Their order, and the examples that share a sequence, change. A window's first member has all its room.
    """

    rows_too_long: int  # and so left out
    longest: int  # example

    keeps_rows_whole = True

    @classmethod
    def of(cls, order: Windowed, count: CountLengths, *, width: int) -> Self:
        layout = order.shuffled.layout(0)
        histograms, too_long, longest = np.zeros((order.num_windows, width + 1)), 0, 0
        for member, lengths, draws in _counted(order, count, whole=True):
            histograms[layout.window_of[member]] += bin_packing.histogram(lengths, width, draws)
            too_long, longest = too_long + int((lengths > width).sum()), max(longest, int(lengths.max()))
        room, tokens = np.zeros(len(order.groups), np.int64), 0
        for members, histogram in zip(layout.members, histograms, strict=True):
            counts = np.diff(np.rint(np.cumsum(histogram)).astype(np.int64), prepend=0)
            room[members[0]] = width * bin_packing.count_sequences(counts)
            tokens += int(np.dot(counts, np.arange(width + 1)))
        return cls(order=order, width=width, room=room, tokens=tokens, rows_too_long=too_long, longest=longest)

    def packing_totals(self) -> Counter[str]:
        return super().packing_totals() + Counter(rows_too_long=self.rows_too_long, longest=self.longest)

    def unseen_tokens(self, epoch: int, window: int, position: int) -> TokenRuns:
        """They include the examples that are too long for this width, since they may fit another."""
        row_ids, firsts, counts = self._drawn(epoch, window)
        too_long = np.flatnonzero(counts > self.width)
        places = self.layout(epoch).starts[window + 1] + np.cumsum(counts[too_long])
        left_out = row_ids[too_long], firsts[too_long], counts[too_long], places - counts[too_long]
        return TokenRuns(*np.hstack([super().unseen_tokens(epoch, window, position), left_out]))

    def loosened(self, sequences: int) -> Self:
        """The same examples, spread over this many sequences in an epoch."""
        room, firsts = self.room.copy(), [members[0] for members in self.layout(0).members]
        added = np.diff(np.arange(len(firsts) + 1) * (sequences - self.num_samples) // len(firsts))
        room[firsts] += added * self.width
        return replace(self, room=room)

    def _place(self, lengths: np.ndarray, room: int, key: Keys) -> tuple[np.ndarray, np.ndarray]:
        """Each spare sequence takes an example from the end of another."""
        sequences, within = bin_packing.assign(lengths, self.width)
        filled, wanted = int(sequences.max(initial=-1)) + 1, room // self.width
        if wanted > filled:
            moved = np.argsort(-within, kind="stable")[: min(wanted - filled, int((within > 0).sum()))]
            sequences[moved], within[moved] = filled + np.arange(len(moved)), 0
        order = self.shuffled.permutation(key, max(filled, wanted))
        offsets = np.append(order, wanted)[sequences] * self.width + within
        placed = np.flatnonzero((sequences >= 0) & (offsets < room))
        placed = placed[np.argsort(offsets[placed], kind="stable")]
        return placed, offsets[placed]
