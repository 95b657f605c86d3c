"""The order that reads a table. Row groups are dealt into windows, and the rows of each window are permuted."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self, cast

import numpy as np

from headrace.order import windows
from headrace.order.base import Order, Picks, RowGroups
from headrace.order.draws import Keys, derive, permutation
from headrace.order.memo import recent


@dataclass(frozen=True, eq=False)
class Share:
    """The rows from which an order draws: a run of rows from each of some row groups, such as a source's or a lane's.

    Its methods take *members*, which are offsets in `groups`.
    """

    table: RowGroups
    groups: np.ndarray  # ascending
    first_row_ids: np.ndarray
    rows: np.ndarray
    # The rows that it shares with a neighbouring lane, by row id: where its part begins and ends, from 0 to 1.
    partial_rows: Mapping[int, tuple[float, float]] = field(default_factory=dict)

    @classmethod
    def of(cls, table: RowGroups, groups: range | None = None) -> Self:
        """All rows of these row groups, or of the table. A group whose rows are all left out is no member."""
        numbers = np.array(groups or range(len(table.rows)))
        numbers = numbers[table.rows[numbers] > 0]
        return cls(table, numbers, first_row_ids=table.starts[numbers], rows=table.rows[numbers])

    def row_ids(self, members: np.ndarray) -> np.ndarray:
        counts = self.rows[members]
        return np.arange(counts.sum()) + np.repeat(self.first_row_ids[members] - (np.cumsum(counts) - counts), counts)

    def partial_rows_of(self, member: int) -> list[tuple[int, float, float]]:
        """For each partial row of a row group: its offset in the share's run, and where its part begins and ends."""
        offsets = {int(row_id - self.first_row_ids[member]): part for row_id, part in self.partial_rows.items()}
        return [(offset, *part) for offset, part in offsets.items() if 0 <= offset < self.rows[member]]


class Layout(NamedTuple):
    """How one epoch's row groups are divided into windows."""

    window_of: np.ndarray  # for each member of the share
    members: list[np.ndarray]  # of each window, in table order
    starts: np.ndarray  # where each window begins, then where the last ends: in rows, or if they are packed in tokens

    def resized(self, sizes: np.ndarray) -> "Layout":
        """The same windows, if each member takes so many rows or tokens."""
        totals = np.zeros(len(self.members) + 1, np.int64)
        np.add.at(totals, self.window_of + 1, sizes)
        return self._replace(starts=np.cumsum(totals))


class Windowed(Order):
    """An order of one table's rows in which each row group belongs to one window of an epoch."""

    @property
    def shuffled(self) -> "Shuffled":
        """The innermost order, which has the share and the seed."""
        return cast(Windowed, self.parts[0]).shuffled

    @abstractmethod
    def layout(self, epoch: int) -> Layout: ...

    def draw(self, epoch: int, window: int) -> tuple[np.ndarray, np.ndarray | None]:
        """A window's rows in their order, as offsets among its rows. If rows repeat, also which repeat each is."""
        raise TypeError("A packed sequence is no row.")

    def expected_draws(self, member: int) -> np.ndarray | None:
        """How often each row of a member comes in an epoch, on average. None means exactly once."""
        return None

    @recent(2)
    def _rows(self, epoch: int, window: int) -> tuple[np.ndarray, np.ndarray | None]:
        offsets, repeats = self.draw(epoch, window)
        return self.shuffled.share.row_ids(self.layout(epoch).members[window])[offsets], repeats

    def picks(self, epoch: int, positions: np.ndarray) -> Picks:
        starts, found = self.layout(epoch).starts, []
        edges = np.searchsorted(positions, starts)
        for window in np.flatnonzero(np.diff(edges)).tolist():
            row_ids, repeats = self._rows(epoch, window)
            offsets = positions[edges[window] : edges[window + 1]] - starts[window]
            row_ids = row_ids[offsets]
            keys = self.shuffled.keys(epoch, row_ids)
            found.append(Picks(row_ids, keys if repeats is None else derive(keys, repeats[offsets])))
        return found[0] if len(found) == 1 else Picks(*map(np.concatenate, zip(*found, strict=True)))

    @property
    def _sample_size(self) -> int:
        """In the units of `Layout.starts`."""
        return self.sequence_length or 1

    @cached_property
    def num_samples(self) -> int:
        return int(self.window_starts(0)[-1])

    @recent(4)
    def window_starts(self, epoch: int) -> np.ndarray:
        return -(-self.layout(epoch).starts // self._sample_size)

    def window_groups(self, epoch: int, window: int) -> np.ndarray:
        return self.groups[self.layout(epoch).members[window]]

    def windows_between(self, epoch: int, start: int, stop: int) -> range:
        """The windows that the positions from `start` up to `stop` need. A packed sequence may span several."""
        starts, size = self.layout(epoch).starts, self._sample_size
        first, end = int(starts.searchsorted(start * size, "right")) - 1, int(starts.searchsorted(stop * size))
        return range(first, min(end, self.num_windows)) if start < stop else range(0)

    def groups_between(self, epoch: int, start: int, stop: int) -> np.ndarray:
        each = [self.window_groups(epoch, window) for window in self.windows_between(epoch, start, stop)]
        return np.sort(np.concatenate([self.groups[:0], *each]))

    def next_use(self, group: int, epoch: int, position: int) -> tuple[int, int]:
        member = self.groups.searchsorted(group)
        layout = self.layout(epoch)
        if layout.starts[layout.window_of[member] + 1] <= position * self._sample_size:
            epoch, position, layout = epoch + 1, 0, self.layout(epoch + 1)
        return epoch, max(position, int(layout.starts[layout.window_of[member]]) // self._sample_size)


@dataclass(frozen=True, eq=False, kw_only=True)
class Shuffled(Windowed):
    """Every row of a share once in each epoch. If it is not `enabled`, they come in the table's order."""

    share: Share
    seed: int
    enabled: bool = True
    window_bytes: int
    window_rows: int | None
    # Whether every epoch keeps the first one's windows, and only takes them in another order.
    keeps_windows: bool = False
    # A sample's key comes from the row's id in its own table, which begins at `first_row_id`, and from these.
    key_seed: int | None = None  # by default, `seed`
    first_row_id: int = 0
    same_keys_every_epoch: bool = False  # as in validation

    @property
    def shuffled(self) -> Self:
        return self

    @property
    def table(self) -> RowGroups:
        return self.share.table

    @property
    def is_shuffled(self) -> bool:
        return self.enabled

    @cached_property
    def groups(self) -> np.ndarray:
        return self.share.groups

    @cached_property
    def num_samples(self) -> int:
        return int(self.share.rows.sum())

    def keys(self, epoch: int, row_ids: np.ndarray) -> Keys:
        seed = self.seed if self.key_seed is None else self.key_seed
        return derive(seed, "sample", 0 if self.same_keys_every_epoch else epoch, row_ids - self.first_row_id)

    def permutation(self, key: Keys, count: int) -> np.ndarray:
        return permutation(key, count) if self.enabled else np.arange(count)

    @cached_property
    def _window_shares(self) -> np.ndarray:
        """Each row group's size as a share of one window, by bytes or by rows, whichever gives more windows."""
        by_bytes = np.maximum(self.table.bytes[self.groups], 1) / self.window_bytes
        by_rows = self.share.rows / (self.window_rows or np.inf)
        return max(by_bytes, by_rows, key=np.sum)

    @cached_property
    def num_windows(self) -> int:
        count = windows.count_windows(self._window_shares)
        return count if self.enabled else int(windows.cut(self._window_shares, count).max()) + 1

    @cached_property
    def _runs(self) -> list[slice]:
        return windows.split_into_runs(self.table.strata[self.groups], self.num_windows)

    @property
    def largest_window_bytes(self) -> int:
        """The size of the first epoch's largest window."""
        return int(np.bincount(self.layout(0).window_of, self.table.bytes[self.groups]).max())

    def dealt_to_lanes(self, count: int, sizes: np.ndarray) -> np.ndarray:
        """Its members, from those of the first of so many lanes to those of the last, given the size of each."""
        if not self.enabled:
            return np.arange(len(self.groups))
        runs = windows.split_into_runs(self.table.strata[self.groups], count)
        return np.argsort(windows.deal(sizes, runs, count, derive(self.seed, "lanes")), kind="stable")

    def dealt_to_windows(self, epoch: int) -> np.ndarray:
        """The window of each member."""
        if epoch and self.keeps_windows:
            order = self.permutation(derive(self.seed, "windows", epoch), self.num_windows)
            return np.argsort(order)[self.layout(0).window_of]
        if self.enabled:
            return windows.deal(self._window_shares, self._runs, self.num_windows, derive(self.seed, "deal", epoch))
        return windows.cut(self._window_shares, windows.count_windows(self._window_shares))

    @recent(4)
    def layout(self, epoch: int) -> Layout:
        window_of = self.dealt_to_windows(epoch)
        by_window = np.argsort(window_of, kind="stable")
        edges = np.searchsorted(window_of[by_window], np.arange(self.num_windows + 1))
        starts = np.concatenate([[0], np.cumsum(self.share.rows[by_window])])[edges]
        return Layout(window_of, np.split(by_window, edges[1:-1]), starts)

    def draw(self, epoch: int, window: int) -> tuple[np.ndarray, None]:
        return self.permutation(derive(self.seed, "rows", epoch, window), len(self.window_range(epoch, window))), None

    def window_row_ids(self, epoch: int, window: int) -> np.ndarray:
        return self.share.row_ids(self.layout(epoch).members[window])

    def end_of_run(self, epoch: int, position: int) -> int:
        return self.window_around(epoch, position).stop
