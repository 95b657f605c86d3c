"""The rest of an epoch that was begun in an earlier phase: its samples that have not come, and are still wanted.

    the epoch's order   | 7  2  9  4 | 0  8  3  6 | 1  5 |     7, 2 and 9 have come, and 3 is left out
    its remainder                | 4 | 0  8     6 | 1  5 |

It has just that one epoch, whichever it is asked for.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from headrace.order.base import Order, Picks, Pieces, ReadLengths
from headrace.order.left_out import LeftOut
from headrace.order.memo import recent
from headrace.order.owed import Owed


@dataclass(frozen=True, eq=False, kw_only=True)
class Remainder(Order):
    order: Order
    owed: Owed
    left_out: LeftOut  # the rows to pass over. Packed rows cannot be, so for those `order` is `Repacked`
    starts: np.ndarray  # of its windows, which are those of `order` from the one under way on

    @classmethod
    def of(cls, order: Order, owed: Owed, left_out: LeftOut) -> Self:
        rest = cls(order=order, owed=owed, left_out=left_out, starts=np.empty(0))
        sizes = [rest._count(window) for window in range(order.num_windows - rest._first_window)]
        return replace(rest, starts=np.cumsum([0, *sizes]))

    @property
    def parts(self) -> list[Order]:
        return [self.order]

    @property
    def num_samples(self) -> int:
        return int(self.starts[-1])

    @property
    def _first(self) -> int:
        return self.owed.repacking.position if self.owed.repacking else self.owed.position

    @cached_property
    def _first_window(self) -> int:
        return self.order.window_at(self.owed.epoch, self._first)

    @cached_property
    def _seen(self) -> np.ndarray:
        return self.owed.seen_positions()

    @cached_property
    def _left_out_by_group(self) -> np.ndarray:
        return self.left_out.between(self.table.starts)

    def _range(self, window: int) -> range:
        """The positions of `order` from which a window takes its own."""
        whole = self.order.window_range(self.owed.epoch, self._first_window + window)
        return range(max(whole.start, self._first), whole.stop)

    def _has_seen(self, positions: range) -> bool:
        return bool(np.ptp(self._seen.searchsorted([positions.start, positions.stop])))

    def _loses_rows(self, window: int) -> bool:
        groups = self.order.window_groups(self.owed.epoch, self._first_window + window)
        return bool(self._left_out_by_group[groups].any())

    @recent(2)
    def _chosen(self, window: int) -> np.ndarray | None:
        """The positions of `order` that a window has, or None if that is all of its `_range`."""
        whole = self._range(window)
        if not whole or not (self._has_seen(whole) or self._loses_rows(window)):
            return None
        positions = np.arange(whole.start, whole.stop)
        is_left_out = self.left_out.has(self.order.picks(self.owed.epoch, positions).row_ids)
        return positions[~is_left_out & ~np.isin(positions, self._seen)]

    def _count(self, window: int) -> int:
        whole = self._range(window)
        if window and whole and not self._has_seen(whole) and self._loses_rows(window):  # which needs no shuffling
            row_ids = self.order.window_row_ids(self.owed.epoch, self._first_window + window)
            return len(whole) - int(self.left_out.has(row_ids).sum())
        return len(whole if (chosen := self._chosen(window)) is None else chosen)

    def _in_order(self, positions: np.ndarray) -> np.ndarray:
        """The positions of `order` behind some ascending ones of its own."""
        found, edges = [positions[:0]], positions.searchsorted(self.starts)
        for window in np.flatnonzero(np.diff(edges)).tolist():
            offsets, chosen = positions[edges[window] : edges[window + 1]] - self.starts[window], self._chosen(window)
            found.append(self._range(window).start + offsets if chosen is None else chosen[offsets])
        return np.concatenate(found)

    def picks(self, epoch: int, positions: np.ndarray) -> Picks:
        return self.order.picks(self.owed.epoch, self._in_order(positions))

    def pieces(self, epoch: int, positions: np.ndarray) -> Pieces:
        return self.order.pieces(self.owed.epoch, self._in_order(positions))

    def passes(self, epoch: int, positions: np.ndarray) -> np.ndarray | None:
        return self.order.passes(self.owed.epoch, self._in_order(positions))

    def reading_lengths(self, read: ReadLengths) -> Self:
        return replace(self, order=self.order.reading_lengths(read))

    def following(self, epoch: int, position: int) -> Iterator[Picks]:
        (own,) = self._in_order(np.array([position])).tolist()
        return (pick for pick in self.order.following(self.owed.epoch, own) if not self.left_out.has(pick.row_ids)[0])

    def owed_after(self, begun: Owed, position: int, later: np.ndarray, *, repacks: bool) -> Owed:
        if repacking := self.owed.repacking:
            owed = self.owed._replace(repacking=repacking._replace(position=self._first + position))
            return self.order.owed_after(owed, self._first + position, later, repacks=repacks)
        own = self._in_order(np.array([position])).tolist() or [self.order.num_samples]
        return self.order.owed_after(self.owed, own[0], np.append(self._seen, self._in_order(later)), repacks=repacks)

    def window_starts(self, epoch: int) -> np.ndarray:
        return self.starts

    @property
    def window_samples(self) -> float:
        return self.order.window_samples

    def _wanted(self, groups: np.ndarray) -> np.ndarray:
        """A row group whose rows are all left out is never read, since its file may be gone."""
        return groups[self._left_out_by_group[groups] < self.table.rows[groups]]

    @cached_property
    def groups(self) -> np.ndarray:
        return self._wanted(self.order.groups)

    def window_groups(self, epoch: int, window: int) -> np.ndarray:
        return self._wanted(self.order.window_groups(self.owed.epoch, self._first_window + window))

    def _roughly(self, position: int) -> int:
        """A position of `order` in the same window as the one behind this. It is exact if none is passed over."""
        window = self.window_at(0, position)
        return self._range(window).start + position - int(self.starts[window])

    def groups_between(self, epoch: int, start: int, stop: int) -> np.ndarray:
        if start >= stop:
            return self.groups[:0]
        return self._wanted(
            self.order.groups_between(self.owed.epoch, self._roughly(start), self._roughly(stop - 1) + 1)
        )

    def next_use(self, group: int, epoch: int, position: int) -> tuple[int, int]:
        if position < self.num_samples:
            next_epoch, use = self.order.next_use(group, self.owed.epoch, self._roughly(position))
            if next_epoch == self.owed.epoch:
                window = self.order.window_at(next_epoch, use) - self._first_window
                if (own := max(position, int(self.starts[window]))) < self.num_samples:
                    return epoch, own
        return epoch + 1, 0
