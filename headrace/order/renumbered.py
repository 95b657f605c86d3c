"""An order of a table from which rows are left out. It is that of a table without them, under the ids of all rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np

from headrace.order.base import Order, Picks, Pieces, ReadLengths, RowGroups
from headrace.order.runs import TokenRuns


class Omitted(Protocol):
    """Some rows, such as a `LeftOut`."""

    def has(self, row_ids: np.ndarray) -> np.ndarray: ...

    def ids_of(self, numbers: np.ndarray, /) -> np.ndarray:
        """The ids of rows, given their numbers among those that are not omitted."""


def kept_lengths(table: RowGroups, left_out: Omitted, group: int, lengths: np.ndarray) -> np.ndarray:
    """Given the lengths of all of a row group's rows, returns those of the rows that are not left out."""
    return lengths[~left_out.has(table.starts[group] + np.arange(len(lengths)))]


@dataclass(frozen=True, eq=False)
class Renumbered(Order):
    order: Order  # whose row ids count only the rows that are kept. Its row groups have the same numbers
    all_rows: RowGroups
    left_out: Omitted

    @property
    def parts(self) -> list[Order]:
        return [self.order]

    @property
    def table(self) -> RowGroups:
        return self.all_rows

    @property
    def own_samples(self) -> float:
        return self.order.own_samples

    def _with_ids(self, picks: Picks) -> Picks:
        return Picks(self.left_out.ids_of(picks.row_ids), picks.keys)

    def picks(self, epoch: int, positions: np.ndarray) -> Picks:
        return self._with_ids(self.order.picks(epoch, positions))

    def pieces(self, epoch: int, positions: np.ndarray) -> Pieces:
        pieces = self.order.pieces(epoch, positions)
        return pieces._replace(row_ids=self.left_out.ids_of(pieces.row_ids))

    def window_row_ids(self, epoch: int, window: int) -> np.ndarray:
        return self.left_out.ids_of(self.order.window_row_ids(epoch, window))

    def unseen_tokens(self, epoch: int, window: int, position: int) -> TokenRuns:
        runs = self.order.unseen_tokens(epoch, window, position)
        return runs._replace(row_ids=self.left_out.ids_of(runs.row_ids))

    def passes(self, epoch: int, positions: np.ndarray) -> np.ndarray | None:
        return self.order.passes(epoch, positions)

    def reading_lengths(self, read: ReadLengths) -> Self:
        def read_kept(groups: np.ndarray) -> np.ndarray:
            by_group = zip(groups.tolist(), np.split(read(groups), np.cumsum(self.table.rows[groups])), strict=False)
            return np.concatenate([kept_lengths(self.table, self.left_out, *own) for own in by_group])

        return replace(self, order=self.order.reading_lengths(read_kept))

    def following(self, epoch: int, position: int) -> Iterator[Picks]:
        return map(self._with_ids, self.order.following(epoch, position))

    def end_of_run(self, epoch: int, position: int) -> int:
        return self.order.end_of_run(epoch, position)

    def window_starts(self, epoch: int) -> np.ndarray:
        return self.order.window_starts(epoch)

    def window_groups(self, epoch: int, window: int) -> np.ndarray:
        return self.order.window_groups(epoch, window)

    def groups_between(self, epoch: int, start: int, stop: int) -> np.ndarray:
        return self.order.groups_between(epoch, start, stop)

    def next_use(self, group: int, epoch: int, position: int) -> tuple[int, int]:
        return self.order.next_use(group, epoch, position)
