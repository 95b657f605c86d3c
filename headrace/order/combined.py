"""What the orders that combine several others have in common, and the simplest of them."""

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np

from headrace.order.base import Order, Picks, Pieces, ReadLengths
from headrace.order.memo import recent

_MOST_WINDOW_SAMPLES = 2**20  # of a lane


class Route(NamedTuple):
    """Some of the wanted positions, which fall in one epoch of one part."""

    part: Order
    epoch: int  # the part's own
    positions: np.ndarray  # in that epoch, ascending
    places: np.ndarray  # among the wanted positions


@dataclass(frozen=True, eq=False)
class Combined(Order):
    """Sends each position on to a position in one of its parts."""

    orders: Sequence[Order]

    @abstractmethod
    def _routes(self, epoch: int, positions: np.ndarray) -> Iterator[Route]: ...

    @property
    def parts(self) -> Sequence[Order]:
        return self.orders

    def reading_lengths(self, read: ReadLengths) -> Self:
        return replace(self, orders=[order.reading_lengths(read) for order in self.orders])

    def picks(self, epoch: int, positions: np.ndarray) -> Picks:
        row_ids, keys = np.empty(len(positions), np.int64), np.empty(len(positions), np.uint64)
        for part, own_epoch, own, places in self._routes(epoch, positions):
            row_ids[places], keys[places] = part.picks(own_epoch, own)
        return Picks(row_ids, keys)

    def pieces(self, epoch: int, positions: np.ndarray) -> Pieces:
        is_filler, found = self.is_filler(positions), []
        real = np.arange(len(positions)) if is_filler is None else np.flatnonzero(~is_filler)
        for part, own_epoch, own, places in self._routes(epoch, positions[real]):
            pieces = part.pieces(own_epoch, own)
            sequences, within = np.divmod(pieces.targets, self.sequence_length)
            found.append(pieces._replace(targets=real[places[sequences]] * self.sequence_length + within))
        return Pieces.joined(found)

    def passes(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        numbers = np.empty(len(positions), np.int64)
        for part, own_epoch, own, places in self._routes(epoch, positions):
            inner = part.passes(own_epoch, own)
            numbers[places] = (own_epoch if inner is None else inner) * len(self.orders) + self._offset_of[part]
        return numbers

    @cached_property
    def _offset_of(self) -> dict[Order, int]:
        return {order: offset for offset, order in enumerate(self.orders)}

    def following(self, epoch: int, position: int) -> Iterator[Picks]:
        """A bad row is replaced from its own part."""
        (route,) = self._routes(epoch, np.array([position]))
        return route.part.following(route.epoch, int(route.positions[0]))

    # Unless a subclass knows better, an epoch is one window, which may need any row group at any time.

    @cached_property
    def _window_starts(self) -> np.ndarray:
        return np.array([0, self.num_samples])

    def window_starts(self, epoch: int) -> np.ndarray:
        return self._window_starts

    def groups_between(self, epoch: int, start: int, stop: int) -> np.ndarray:
        return self.groups

    def next_use(self, group: int, epoch: int, position: int) -> tuple[int, int]:
        return epoch, position

    @cached_property
    def _owners(self) -> tuple[np.ndarray, np.ndarray]:
        groups = np.concatenate([order.groups for order in self.orders])
        owners = np.repeat(np.arange(len(self.orders)), [len(order.groups) for order in self.orders])
        by_group = np.argsort(groups, kind="stable")
        return groups[by_group], owners[by_group]

    def _parts_that_read(self, group: int) -> list[int]:
        groups, owners = self._owners
        return owners[groups.searchsorted(group) : groups.searchsorted(group, "right")].tolist()


def places_by_value(values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each distinct value of some small numbers, such as sources', with its places. Both ascend."""
    by_value = np.argsort(values.astype(np.min_scalar_type(values.max(initial=0))), kind="stable")  # a radix sort
    counts = np.bincount(values)
    ends = np.cumsum(counts)
    for value in np.flatnonzero(counts).tolist():
        yield value, by_value[ends[value] - counts[value] : ends[value]]


def windows_of_steps(parts: Sequence[Order], drawn: Sequence[float], *, samples: int, batch_size: int) -> np.ndarray:
    """`window_starts` for parts that are read side by side, each giving up to `drawn` samples to a step.

    A window is a stretch of steps in which no part moves on by over half a window of its own.
    """
    limits = [part.window_samples / count / 2 for part, count in zip(parts, drawn, strict=True) if count]
    steps = max(1, int(min([_MOST_WINDOW_SAMPLES / max(drawn), *limits])))
    return np.append(np.arange(0, max(1, samples - batch_size + 1), steps * batch_size), samples)


@dataclass(frozen=True, eq=False)
class Chain(Combined):
    """One order after another, each sample once, as validation needs. The windows are those of the parts."""

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(order.num_samples for order in self.orders)]

    @cached_property
    def _first_windows(self) -> list[int]:
        return [0, *accumulate(order.num_windows for order in self.orders)]

    @property
    def num_samples(self) -> int:
        return self._starts[-1]

    @property
    def largest_window_bytes(self) -> int:
        return max(order.largest_window_bytes for order in self.orders)

    def _routes(self, epoch: int, positions: np.ndarray) -> Iterator[Route]:
        by_part = np.split(np.arange(len(positions)), np.searchsorted(positions, self._starts[1:-1]))
        for order, start, places in zip(self.orders, self._starts, by_part, strict=False):
            if len(places):
                yield Route(order, epoch, positions[places] - start, places)

    @recent(4)
    def window_starts(self, epoch: int) -> np.ndarray:
        each = zip(self.orders, self._starts, strict=False)
        return np.concatenate([*(start + order.window_starts(epoch)[:-1] for order, start in each), self._starts[-1:]])

    def window_groups(self, epoch: int, window: int) -> np.ndarray:
        part = bisect_right(self._first_windows, window) - 1
        return self.orders[part].window_groups(epoch, window - self._first_windows[part])

    def groups_between(self, epoch: int, start: int, stop: int) -> np.ndarray:
        spans = zip(self.orders, self._starts, self._starts[1:], strict=False)
        each = [
            order.groups_between(epoch, max(start, first) - first, min(stop, end) - first)
            for order, first, end in spans
            if max(start, first) < min(stop, end)
        ]
        return np.concatenate([self.groups[:0], *each])

    def next_use(self, group: int, epoch: int, position: int) -> tuple[int, int]:
        (part,) = self._parts_that_read(group)
        epoch, position = self.orders[part].next_use(group, epoch, max(0, position - self._starts[part]))
        return epoch, self._starts[part] + position
