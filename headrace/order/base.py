"""What every plan has in common: epochs of positions, cut into steps and among ranks, and windows of row groups."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from headrace.errors import HeadraceError
from headrace.order.draws import Keys

# Given some row groups, returns the number of tokens in each of their rows, end to end.
ReadLengths = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Picks:
    """Rows of one window, each with the key of its random draws."""

    window: int
    row_ids: np.ndarray
    keys: Keys


class Pieces(NamedTuple):
    """Runs of tokens from rows of one window, and where each goes in some packed sequences. All are int64."""

    window: int
    row_ids: np.ndarray
    starts: np.ndarray  # in the row
    counts: np.ndarray
    targets: np.ndarray  # in the sequences that were asked for, laid end to end


@dataclass(frozen=True, eq=False, kw_only=True)
class BasePlan(ABC):
    """The order of a split's samples in every epoch. A sample is a row, or a sequence that is packed from rows.

    A row id is a row's number among the rows that the filters keep.
    """

    group_rows: np.ndarray  # this and the next have an entry for each row group
    group_bytes: np.ndarray
    batch_size: int  # of the global batch
    drop_last: bool
    sequence_length: int = 0  # in tokens, if rows are packed
    step_shift: int = 0  # see `StepRange`

    @cached_property
    def group_starts(self) -> np.ndarray:
        """The first row id of each row group, then the number of rows."""
        return np.concatenate([[0], np.cumsum(self.group_rows)])

    @property
    def num_rows(self) -> int:
        return int(self.group_starts[-1])

    @property
    def num_samples(self) -> int:
        """The number of positions in an epoch."""
        return self.num_rows

    @property
    def steps_per_epoch(self) -> int:
        return self._steps_for(self.num_samples)

    def _steps_for(self, samples: int) -> int:
        whole, tail = divmod(samples, self.batch_size)
        return whole + 1 if tail and not self.drop_last else whole

    @property
    def dropped_rows(self) -> int:
        """Samples left out at the tail of each epoch."""
        return self.num_samples % self.batch_size if self.drop_last else 0

    def place_of(self, step: int) -> tuple[int, int]:
        """A step's epoch, and its number in that epoch."""
        return divmod(step + self.step_shift, self.steps_per_epoch)

    def rank_batch_size(self, world_size: int) -> int:
        """The size of one rank's part of the global batch. Raises if the ranks cannot have equal parts."""
        if world_size < 1:
            raise HeadraceError(f"world_size={world_size} must be at least 1.")
        size, rest = divmod(self.batch_size, world_size)
        if rest:
            choices = " or ".join(str(n * world_size) for n in (size, size + 1) if n)
            raise HeadraceError(
                f"loader.batch_size={self.batch_size} does not divide among {world_size} ranks; try {choices}."
            )
        return size

    def check_rank(self, rank: int, world_size: int) -> None:
        """Raises unless the batch divides among this many ranks, and this is one of them."""
        self.rank_batch_size(world_size)
        if not 0 <= rank < world_size:
            raise HeadraceError(f"There is no rank {rank} of {world_size}; ranks count from 0.")

    def positions(self, *, step: int, steps: int, rank: int, world_size: int) -> tuple[int, np.ndarray]:
        """The epoch, and a rank's positions in it, for `steps` steps from `step` on.

        The steps must lie in one epoch. Positions past its last sample are left out, and the caller pads the batch.
        """
        size = self.rank_batch_size(world_size)
        if step < 0 or not 0 <= rank < world_size:
            raise HeadraceError(f"There is no step {step} for rank {rank} of {world_size}; both count from 0.")
        epoch, first = self.place_of(step)
        offsets = np.arange(first, first + steps) * self.batch_size + rank * size
        positions = (offsets[:, None] + np.arange(size)).ravel()
        return epoch, positions[positions < self.num_samples]

    def is_filler(self, positions: np.ndarray) -> np.ndarray | None:
        """A mask of the positions that hold no sample, if the plan has any before its end. Their picks are dropped."""
        return None

    def groups_of(self, ranks: range, world_size: int) -> np.ndarray:
        """A mask of the row groups from which these ranks ever draw."""
        return np.ones(len(self.group_rows), bool)

    @property
    def groups_by_lane(self) -> np.ndarray | None:
        """All row groups, from those of the first ranks to those of the last, or None if every rank draws from all."""
        return None

    def reading_lengths(self, read: ReadLengths) -> Self:
        """The plan to build batches with. One that needs its rows' lengths reads them a window at a time."""
        return self

    @abstractmethod
    def picks(self, epoch: int, positions: np.ndarray) -> list[Picks]:
        """The rows at these ascending positions, window by window."""

    def pieces(self, epoch: int, positions: np.ndarray) -> list[Pieces]:
        """In place of `picks`, if rows are packed: what the sequences at these positions are made of."""
        raise TypeError("This plan does not pack rows.")

    @abstractmethod
    def following(self, epoch: int, position: int) -> Iterator[Picks]:
        """Yields the candidates to replace a bad row at this position, each once."""

    def end_of_run(self, epoch: int, position: int) -> int:
        """The position up to which `following` simply yields the rows of the next positions."""
        return position + 1

    @cached_property
    @abstractmethod
    def num_windows(self) -> int: ...

    @property
    @abstractmethod
    def largest_window_bytes(self) -> int:
        """A cache of twice this size has room for the window in use and for the next."""

    @abstractmethod
    def window_at(self, epoch: int, position: int) -> int: ...

    @abstractmethod
    def window_groups(self, epoch: int, window: int) -> np.ndarray:
        """The row groups that a window needs, in table order."""

    @abstractmethod
    def next_use(self, group: int, epoch: int, window: int) -> tuple[int, int]:
        """The first epoch and window, from these on, that needs a row group."""


Order = Batcher = BasePlan
