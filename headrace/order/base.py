"""What every order is: a map from the positions of an epoch to samples, and to the row groups that they need.

Orders nest. `Shuffled` reads a table, and each of the others wraps one order or several:

    Buckets( ByLength( Lanes( Mixture( Packed( Weighted( Shuffled )), … ), … )), … )

Row ids and the numbers of row groups are those of the whole split at every level, so no wrapper translates them.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple, Self

import numpy as np

from headrace.order.draws import Keys
from headrace.order.owed import Owed, Repacking
from headrace.order.runs import TokenRuns

# Given some row groups, returns the number of tokens in each of their rows, end to end.
ReadLengths = Callable[[np.ndarray], np.ndarray]
NEVER = 2**40  # an epoch or a step that no run reaches


@dataclass(frozen=True, eq=False)
class RowGroups:
    """The sizes of a split's row groups. A row id is a row's number among the rows that the filters keep."""

    rows: np.ndarray
    bytes: np.ndarray
    strata: np.ndarray  # equal for neighbours that have the same folder and the same commonest label

    @cached_property
    def starts(self) -> np.ndarray:
        """The first row id of each row group, then the number of rows."""
        return np.concatenate([[0], np.cumsum(self.rows)])


class Picks(NamedTuple):
    """Rows, each with the key of its random draws."""

    row_ids: np.ndarray
    keys: Keys


class Pieces(NamedTuple):
    """Runs of tokens from rows, and where each goes in some packed sequences. All are int64."""

    row_ids: np.ndarray
    starts: np.ndarray  # in the row
    counts: np.ndarray
    targets: np.ndarray  # in the sequences that were asked for, laid end to end

    @classmethod
    def joined(cls, pieces: Sequence["Pieces"]) -> "Pieces":
        return cls(*np.concatenate([np.empty((4, 0), np.int64), *map(np.stack, pieces)], axis=1))


class Progress(NamedTuple):
    """How far one lane has got in one table."""

    # Its files may change from one of its epochs to the next. It has an order from each of these epochs on.
    first_epochs: Sequence[int] = (0,)
    epoch: int = 0  # the source's own
    position: int = 0  # in that epoch
    drawn: int = 0  # samples, since the run began
    epoch_samples: float = 0  # in an epoch on the source's newest files
    # What is left of `epoch` and the next ones, if some lane began them before a change. `position` counts in that.
    owed: Sequence[Owed] = ()

    def unbegun_epoch(self, *, is_under_way: bool = False) -> int:
        """The first epoch whose order is still open. One may be under way although `position` is 0."""
        return self.owed[-1].epoch + 1 if self.owed else self.epoch + (self.position > 0 or is_under_way)


def with_idle_lanes_settled(lanes: Sequence[Progress]) -> list[Progress]:
    """A lane of a bucket may have none of a source's rows. It then waits at the first epoch that none has begun."""
    unbegun = max(lane.unbegun_epoch() for lane in lanes)
    return [lane if lane.epoch_samples else lane._replace(epoch=unbegun, position=0, owed=()) for lane in lanes]


class Mark(NamedTuple):
    """Where a change finds one lane of one table."""

    progress: Progress
    order: "Order"  # of the epoch under way
    later: np.ndarray  # the positions after that of `progress` that have come out of turn


class Order(ABC):
    """The order of samples in every epoch, as a function of the seed. A sample is a row, or a packed sequence.

    An epoch's positions are cut into *windows*. A cache holds the row groups of a window while it is being read.
    """

    @property
    def parts(self) -> Sequence["Order"]:
        """The orders that this one wraps. Unless it says otherwise, it has the table and the samples of the first."""
        return ()

    @property
    def table(self) -> RowGroups:
        return self.parts[0].table

    @property
    def group_bytes(self) -> np.ndarray:
        return self.table.bytes

    @property
    def num_rows(self) -> int:
        return int(self.table.starts[-1])

    @property
    def is_shuffled(self) -> bool:
        return self.parts[0].is_shuffled

    @property
    def sequence_length(self) -> int:
        """The tokens in a sample if rows are packed, and otherwise 0."""
        return self.parts[0].sequence_length if self.parts else 0

    @property
    def num_samples(self) -> int:
        """The number of positions in an epoch."""
        return self.parts[0].num_samples

    @property
    def own_samples(self) -> float:
        """Its share of the samples in one pass over its table, which is `num_samples` unless lanes take turns."""
        return self.num_samples

    @abstractmethod
    def picks(self, epoch: int, positions: np.ndarray) -> Picks:
        """The rows at these ascending positions."""

    def pieces(self, epoch: int, positions: np.ndarray) -> Pieces:
        """In place of `picks`, if rows are packed: what the sequences at these ascending positions are made of."""
        raise TypeError("This order does not pack rows.")

    def is_filler(self, positions: np.ndarray) -> np.ndarray | None:
        """A mask of the positions that hold no sample, if there are any before the end. Their picks are dropped."""
        return None

    def passes(self, epoch: int, positions: np.ndarray) -> np.ndarray | None:
        """If it combines orders: a number for each position, equal where they fall in one epoch of one table's lane."""
        return None

    def reading_lengths(self, read: ReadLengths) -> Self:
        """The order to build batches with. One that needs its rows' lengths reads them a window at a time."""
        return self

    def following(self, epoch: int, position: int) -> Iterator[Picks]:
        """Yields the rows that may replace a bad one, each once: those after it in its window, then those before."""
        window = self.window_around(epoch, position)
        seen = set(self.picks(epoch, np.array([position])).row_ids)
        for other in chain(range(position + 1, window.stop), range(window.start, position)):
            pick = self.picks(epoch, np.array([other]))
            if pick.row_ids[0] not in seen:
                seen.add(pick.row_ids[0])
                yield pick

    def end_of_run(self, epoch: int, position: int) -> int:
        """The position up to which `following` simply yields the rows of the next positions."""
        return position + 1

    # What a cache needs to know.

    @abstractmethod
    def window_starts(self, epoch: int) -> np.ndarray:
        """The first position of each window, then the epoch's length. Every epoch has as many windows."""

    @abstractmethod
    def groups_between(self, epoch: int, start: int, stop: int) -> np.ndarray:
        """The row groups that the positions from `start` up to `stop` may need, in table order."""

    @abstractmethod
    def next_use(self, group: int, epoch: int, position: int) -> tuple[int, int]:
        """The first epoch and position, from these on, that may need a row group."""

    @cached_property
    def groups(self) -> np.ndarray:
        """All row groups that it ever draws from, in table order."""
        return np.unique(np.concatenate([part.groups for part in self.parts]))

    @cached_property
    def num_windows(self) -> int:
        return len(self.window_starts(0)) - 1

    @property
    def window_samples(self) -> float:
        """The samples in a typical window. It is infinite if one window serves all epochs."""
        return self.num_samples / self.num_windows if self.num_windows > 1 else np.inf

    @property
    def largest_window_bytes(self) -> int:
        """A cache of twice this size has room for the window in use and for the next."""
        return sum(part.largest_window_bytes for part in self.parts)

    def window_at(self, epoch: int, position: int) -> int:
        return min(int(self.window_starts(epoch).searchsorted(position, "right")), self.num_windows) - 1

    def window_range(self, epoch: int, window: int) -> range:
        return range(*self.window_starts(epoch)[window : window + 2].tolist())

    def window_around(self, epoch: int, position: int) -> range:
        return self.window_range(epoch, self.window_at(epoch, position))

    def window_groups(self, epoch: int, window: int) -> np.ndarray:
        positions = self.window_range(epoch, window)
        return self.groups_between(epoch, positions.start, positions.stop)

    # Which ranks read what.

    @property
    def lanes(self) -> Sequence["Order"]:
        """The order behind each equal part of a global batch."""
        return [self]

    @property
    def keeps_lanes_apart(self) -> bool:
        """Whether every batch has each lane's samples in that lane's own part."""
        return all(part.keeps_lanes_apart for part in self.parts)

    def groups_of(self, ranks: range, world_size: int) -> np.ndarray:
        """A mask of the row groups from which these ranks ever draw."""
        count, used = len(self.lanes), np.zeros(len(self.table.rows), bool)
        for lane in self.lanes[ranks.start * count // world_size : -(-ranks.stop * count // world_size)]:
            used[lane.groups] = True
        return used

    @cached_property
    def groups_by_lane(self) -> np.ndarray | None:
        """All row groups, from those of the first ranks to those of the last, or None if every rank draws from all."""
        if len(self.lanes) == 1:
            return None
        joined = np.concatenate([lane.groups for lane in self.lanes])
        return joined[np.sort(np.unique(joined, return_index=True)[1])]

    # What a change in the middle of an epoch needs to know.

    def marks(self, epoch: int, position: int, later: np.ndarray) -> list[list[Mark]]:
        """Where each table stands, lane by lane, once the positions before this one have come, and some `later`."""
        return [[Mark(Progress(epoch=epoch, position=position), self, later)]]

    def owed_after(self, begun: Owed, position: int, later: np.ndarray, *, repacks: bool) -> Owed:
        """What the order of a `Mark` still owes. `begun` is its whole epoch, unless it is the rest of one already.

        `repacks` says that from here on sequences have another width, or lack some rows.
        """
        return begun.at(position, later)._replace(repacking=Repacking() if repacks else None)

    def window_row_ids(self, epoch: int, window: int) -> np.ndarray:
        """The rows at all of a window's positions, in any order."""
        return self.picks(epoch, np.arange(*self.window_starts(epoch)[window : window + 2])).row_ids

    def unseen_tokens(self, epoch: int, window: int, position: int) -> TokenRuns:
        """If rows are packed: a window's tokens that the sequences before this position do not hold."""
        whole = self.window_range(epoch, window)
        positions = np.arange(max(position, whole.start), whole.stop)
        return TokenRuns(*(self.pieces(epoch, positions) if len(positions) else Pieces.joined([]))).joined()

    # What a report or a timeline needs to know.

    def progress(self, step: int) -> list[list[Progress]]:
        """How far each source has got before a step, lane by lane. It is empty if no sources are mixed."""
        return [lane for part in self.parts for lane in part.progress(step)]

    def source_shares(self) -> dict[int, np.ndarray]:
        """Each source's share of a batch, from each step on at which a weight changes."""
        return self.parts[0].source_shares() if self.parts else {}

    def packing_totals(self) -> Counter[str]:
        """The `tokens`, `sequences` and `rows_too_long` of one pass over every table, if rows are packed."""
        return sum((part.packing_totals() for part in self.parts), Counter())
