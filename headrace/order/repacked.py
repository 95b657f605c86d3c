"""The tokens that an epoch has yet to give, packed anew: for another width, or without some rows.

    sequences of 4, two of which have come   | a a a a | a b b b | c c c c | c c d d | d e e e |
                                                          seen                seen
    what is left, without row e              | a a a a c c | c c d . . . |

Each window's rest is joined, cut and shuffled as a whole window would be. To find the rest of the window under way,
its earlier `Cut`s are done again. So that this takes bounded time, a window that has had `_MOST_CUTS` is finished in
the order of its rows, where one number says how far it has got.
"""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from headrace.order import bin_packing
from headrace.order.base import Order, Picks, Pieces, ReadLengths
from headrace.order.draws import derive, permutation
from headrace.order.left_out import LeftOut
from headrace.order.memo import recent
from headrace.order.owed import Cut, Owed, Repacking
from headrace.order.runs import TokenRuns

_MOST_CUTS = 3
_NOWHERE = 2**62  # on the line of tokens: where an example lies that fits in no sequence


@dataclass(frozen=True, eq=False, kw_only=True)
class Repacked(Order):
    """It has just the epoch that is `owed`, whichever it is asked for."""

    order: Order  # with which the epoch began
    owed: Owed
    width: int
    left_out: LeftOut  # at any step
    step: int  # it lacks the rows that are left out by then
    keeps_rows_whole: bool
    seed: int | None  # None leaves the sequences unshuffled
    starts: np.ndarray | None = None  # where each window begins on the line of tokens, then where the last ends

    def measured(self, read: ReadLengths) -> Self:
        """Finds `starts`, for which it reads the lengths of all rows that are left."""
        reading = self.reading_lengths(read)
        return replace(self, starts=np.cumsum([0, *map(reading._room, range(self.num_windows))]))

    @property
    def parts(self) -> list[Order]:
        return [self.order]

    @property
    def sequence_length(self) -> int:
        return self.width

    @property
    def num_samples(self) -> int:
        return int(self.window_starts(0)[-1])

    @property
    def _line(self) -> np.ndarray:
        assert self.starts is not None
        return self.starts

    @cached_property
    def _begun(self) -> Repacking:
        assert self.owed.repacking
        first = self.order.window_at(self.owed.epoch, self.owed.position)
        return self.owed.repacking._replace(window=max(first, self.owed.repacking.window))

    @cached_property
    def num_windows(self) -> int:
        return self.order.num_windows - self._begun.window

    def _is_in_order(self, window: int) -> bool:
        return not window and len(self._begun.cuts) >= _MOST_CUTS

    def _wanted(self, runs: TokenRuns, step: int) -> TokenRuns:
        return runs.take(~self.left_out.at(step).has(runs.row_ids))

    def _unseen(self, window: int) -> TokenRuns:
        runs = self.order.unseen_tokens(self.owed.epoch, self._begun.window + window, self.owed.position)
        for number, cut in enumerate(() if window else self._begun.cuts):
            pieces, targets = self._packed(self._wanted(runs, cut.step), cut.width, cut.start, window, number)
            runs = pieces.take(targets >= cut.position * cut.width).joined()
        return self._wanted(runs.from_place(0 if window else self._begun.cursor), self.step)

    def _room(self, window: int) -> int:
        counts = self._unseen(window).counts
        if not self.keeps_rows_whole:
            return int(counts.sum())
        if self._is_in_order(window):
            return self.width * (1 + int(bin_packing.assign_in_order(counts, self.width)[0].max(initial=-1)))
        return self.width * bin_packing.count_sequences(bin_packing.histogram(counts, self.width))

    def _packed(self, runs: TokenRuns, width: int, start: int, window: int, cuts: int) -> tuple[TokenRuns, np.ndarray]:
        """The pieces of a window's sequences, and where each goes, if it has had so many cuts before."""
        is_shuffled = self.seed is not None and cuts < _MOST_CUTS
        if self.keeps_rows_whole:
            assign = bin_packing.assign if cuts < _MOST_CUTS else bin_packing.assign_in_order
            sequences, within = assign(runs.counts, width)
            targets = np.where(sequences < 0, _NOWHERE, start + sequences * width + within)
            end = start + (int(sequences.max(initial=-1)) + 1) * width
        else:
            end = start + int(runs.counts.sum())
            runs, targets = runs.cut(start + np.cumsum(runs.counts) - runs.counts, width)
        first, count = -(-start // width), end // width - -(-start // width)  # of the sequences wholly inside
        if is_shuffled and count > 0:
            key = derive(self.seed or 0, "repacked", self.owed.epoch, self._begun.window + window, cuts)
            inside = np.flatnonzero((first * width <= targets) & (targets < (first + count) * width))
            sequences = targets[inside] // width - first
            targets[inside] += (permutation(key, count)[sequences] - sequences) * width
        return runs, targets

    @recent(2)
    def _laid(self, window: int) -> tuple[TokenRuns, np.ndarray]:
        """A window's pieces, in the order of their targets."""
        cuts = 0 if window else len(self._begun.cuts)
        pieces, targets = self._packed(self._unseen(window), self.width, int(self._line[window]), window, cuts)
        in_turn = np.argsort(targets, kind="stable")[: np.count_nonzero(targets < _NOWHERE)]
        return pieces.take(in_turn), targets[in_turn]

    def _windows_between(self, start: int, stop: int) -> range:
        first, end = (
            self._line.searchsorted(start * self.width, "right") - 1,
            self._line.searchsorted(stop * self.width),
        )
        return range(int(first), min(int(end), self.num_windows)) if start < stop else range(0)

    def picks(self, epoch: int, positions: np.ndarray) -> Picks:
        raise TypeError("A packed sequence is no row.")

    def pieces(self, epoch: int, positions: np.ndarray) -> Pieces:
        found, lefts = [], positions * self.width
        for window in self._windows_between(int(positions[0]), int(positions[-1]) + 1):
            runs, targets = self._laid(window)
            firsts = targets.searchsorted(lefts)
            counts = targets.searchsorted(lefts + self.width) - firsts  # of the pieces in each sequence
            places = np.repeat(np.arange(len(positions)), counts)
            chosen = np.arange(len(places)) + np.repeat(firsts - (np.cumsum(counts) - counts), counts)
            found.append(Pieces(*runs.take(chosen)[:3], places * self.width + targets[chosen] % self.width))
        return Pieces.joined(found)

    def reading_lengths(self, read: ReadLengths) -> Self:
        return replace(self, order=self.order.reading_lengths(read))

    def owed_after(self, begun: Owed, position: int, later: np.ndarray, *, repacks: bool) -> Owed:
        if not repacks:
            return begun
        token = position * self.width
        window = min(int(self._line.searchsorted(token, "right")), self.num_windows) - 1
        rest = Repacking(self._begun.window + window) if window else self._begun._replace(position=0)
        if token > self._line[window] and self._is_in_order(window):
            runs, targets = self._laid(window)
            rest = rest._replace(cursor=int(np.append(runs.places, _NOWHERE)[targets.searchsorted(token)]))
        elif token > self._line[window]:
            rest = rest._replace(cuts=(*rest.cuts, Cut(self.step, self.width, int(self._line[window]), position)))
        return begun._replace(repacking=rest)

    @recent(1)
    def _window_starts(self) -> np.ndarray:
        return -(-self._line // self.width)

    def window_starts(self, epoch: int) -> np.ndarray:
        return self._window_starts()

    @property
    def window_samples(self) -> float:
        return self.order.window_samples * self.order.sequence_length / self.width

    def window_groups(self, epoch: int, window: int) -> np.ndarray:
        return self.order.window_groups(self.owed.epoch, self._begun.window + window)

    def groups_between(self, epoch: int, start: int, stop: int) -> np.ndarray:
        each = [self.window_groups(epoch, window) for window in self._windows_between(start, stop)]
        return np.unique(np.concatenate([self.groups[:0], *each]))

    @cached_property
    def _window_of(self) -> np.ndarray:
        """That of each row group, or −1."""
        windows = np.full(len(self.table.rows), -1)
        for window in range(self.num_windows):
            windows[self.window_groups(0, window)] = window
        return windows

    def next_use(self, group: int, epoch: int, position: int) -> tuple[int, int]:
        if (window := self._window_of[group]) < 0 or self._line[window + 1] <= position * self.width:
            return epoch + 1, 0
        return epoch, max(position, int(self._line[window]) // self.width)

    def packing_totals(self) -> Counter[str]:
        """Those of a whole epoch, as far as its rest tells."""
        totals = self.order.packing_totals()
        totals["sequences"] = -(-totals["sequences"] * self.order.sequence_length // self.width)
        return totals
