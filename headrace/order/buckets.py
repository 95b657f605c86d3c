"""Takes each global batch from one bucket. Every bucket has an order and a batch size of its own.

    bucket 0, in batches of 4   | a a a a |     | a a a a |     |     | a a a |
    bucket 1, in batches of 2   |         | b b |         | b b | b b |       |
    steps                       |    0    |  1  |    2    |  3  |  4  |   5   |

Every step has as many positions as the largest batch, and a smaller batch uses the first of them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from headrace.errors import HeadraceError
from headrace.order.base import NEVER, Mark, Order, Progress
from headrace.order.batcher import Batcher, BucketSteps, count_steps
from headrace.order.combined import Chain, Combined, Route, places_by_value
from headrace.order.draws import derive, uniform
from headrace.order.memo import recent

_MOST_DRIFT = 0.02  # of an epoch: how far a bucket may run ahead or lag, in order to read what the others read
_MEASURED_WINDOWS = 8


class _Schedule(NamedTuple):
    """Of one epoch, whose steps count from 0."""

    buckets: np.ndarray  # of each step
    steps: list[np.ndarray]  # of each bucket, ascending


@dataclass(frozen=True, eq=False, kw_only=True)
class Buckets(Combined):
    """Spreads the batches of each of its `orders` evenly through the epoch."""

    batch_sizes: Sequence[int]
    drop_last: bool
    seed: int | None  # None leaves no turn to chance
    first_step: int = 0  # at which `first_epoch` begins
    first_epoch: int = 0

    @cached_property
    def width(self) -> int:
        """The positions of a step."""
        return max(self.batch_sizes)

    @cached_property
    def steps(self) -> list[int]:
        """How many each bucket has in an epoch."""
        each = zip(self.orders, self.batch_sizes, strict=True)
        return [count_steps(order.num_samples, batch_size=size, drop_last=self.drop_last) for order, size in each]

    @cached_property
    def num_samples(self) -> int:
        return sum(self.steps) * self.width

    @property
    def is_shuffled(self) -> bool:
        return self.seed is not None

    @cached_property
    def lanes(self) -> Sequence[Order]:
        return [Chain(own) for own in zip(*(order.lanes for order in self.orders), strict=True)]

    @recent(4)
    def schedule(self, epoch: int) -> _Schedule:
        times = np.concatenate([self._times(epoch, bucket) for bucket in range(len(self.orders))])
        in_turn, ends = np.argsort(times, kind="stable"), np.cumsum(self.steps)
        return _Schedule(ends.searchsorted(in_turn, "right"), np.split(np.argsort(in_turn), ends[:-1]))

    def _times(self, epoch: int, bucket: int) -> np.ndarray:
        """When each of a bucket's batches is due, from 0 to 1: about when the epoch reaches the windows of its rows."""
        if not (count := self.steps[bucket]):
            return np.empty(0)
        numbers = np.arange(count)
        within = 0.5 if self.seed is None else uniform(derive(self.seed, "turns", epoch, bucket, numbers), 1)[:, 0]
        evenly = (numbers + within) / count
        lanes = [lane.window_starts(epoch) for lane in self.orders[bucket].lanes if lane.num_samples]
        by_window = [np.interp(evenly, starts / starts[-1], np.linspace(0, 1, len(starts))) for starts in lanes]
        return np.clip(np.mean(by_window, axis=0), evenly - _MOST_DRIFT, evenly + _MOST_DRIFT)

    def positions_of(self, bucket: int, epoch: int, own: np.ndarray) -> np.ndarray:
        """Where some positions of a bucket's order lie in this one."""
        steps, slots = np.divmod(own, self.batch_sizes[bucket])
        return self.schedule(epoch).steps[bucket][np.minimum(steps, self.steps[bucket] - 1)] * self.width + slots

    def _reached(self, bucket: int, epoch: int, step: int) -> int:
        """The position of a bucket's order before a step of the epoch."""
        batches = int(self.schedule(epoch).steps[bucket].searchsorted(step))
        return min(batches * self.batch_sizes[bucket], self.orders[bucket].num_samples)

    def _routes(self, epoch: int, positions: np.ndarray) -> Iterator[Route]:
        """A position that its step does not use repeats the batch's last sample."""
        (steps, slots), schedule = np.divmod(positions, self.width), self.schedule(epoch)
        for bucket, places in places_by_value(schedule.buckets[steps]):
            order, size = self.orders[bucket], self.batch_sizes[bucket]
            own = schedule.steps[bucket].searchsorted(steps[places]) * size + np.minimum(slots[places], size - 1)
            yield Route(order, epoch, np.minimum(own, order.num_samples - 1), places)

    @cached_property
    def _window_starts(self) -> np.ndarray:
        """A window is a stretch of steps in which the buckets move on by about half a window of their own."""
        most, steps = max(lane.num_windows for order in self.orders for lane in order.lanes), sum(self.steps)
        length = max(1, steps // (2 * most) if most > 1 else steps)
        return np.append(np.arange(0, max(1, steps), length), steps) * self.width

    def groups_between(self, epoch: int, start: int, stop: int) -> np.ndarray:
        found = [self.groups[:0]]
        for bucket, order in enumerate(self.orders):
            first, end = (self._reached(bucket, epoch, step) for step in (start // self.width, -(-stop // self.width)))
            if first < end:
                found.append(order.groups_between(epoch, first, end))
        return np.unique(np.concatenate(found))

    def next_use(self, group: int, epoch: int, position: int) -> tuple[int, int]:
        buckets = [bucket for bucket in self._parts_that_read(group) if self.steps[bucket]]
        uses = (self._next_use(bucket, group, epoch, position // self.width) for bucket in buckets)
        return max((epoch, position), min(uses, default=(NEVER, 0)))

    def _next_use(self, bucket: int, group: int, epoch: int, step: int) -> tuple[int, int]:
        order, size = self.orders[bucket], self.batch_sizes[bucket]
        own = self._reached(bucket, epoch, step)
        is_done = own >= min(order.num_samples, self.steps[bucket] * size)
        next_epoch, own = order.next_use(group, epoch + 1, 0) if is_done else order.next_use(group, epoch, own)
        if next_epoch > epoch + 1:  # which is not worth a schedule
            return next_epoch, 0
        return next_epoch, int(self.positions_of(bucket, next_epoch, np.array([own - own % size]))[0])

    @cached_property
    def largest_window_bytes(self) -> int:
        windows = np.unique(np.linspace(0, self.num_windows - 1, _MEASURED_WINDOWS, dtype=int)).tolist()
        return max(int(self.group_bytes[self.window_groups(self.first_epoch, window)].sum()) for window in windows)

    def marks(self, epoch: int, position: int, later: np.ndarray) -> list[list[Mark]]:
        """It has the lanes of the first bucket, then those of the second, and so on."""
        reached = (self._reached(bucket, epoch, position // self.width) for bucket in range(len(self.orders)))
        return [
            lane for order, own in zip(self.orders, reached, strict=True) for lane in order.marks(epoch, own, later)
        ]

    def progress(self, step: int) -> list[list[Progress]]:
        if not self.source_shares():
            return []
        epochs, step = divmod(step - self.first_step, sum(self.steps))
        lanes = self.marks(self.first_epoch + epochs, step * self.width, np.empty(0, np.int64))
        return [[mark.progress for mark in lane] for lane in lanes]

    def source_shares(self) -> dict[int, np.ndarray]:
        lanes = [lane for order in self.orders for lane in order.lanes]
        samples = [lane.num_samples * shares for lane in lanes for shares in lane.source_shares().values()]
        return {self.first_step: np.sum(samples, axis=0) / np.sum(samples)} if samples else {}


@dataclass(frozen=True, eq=False, kw_only=True)
class BucketBatcher(Batcher):
    """Passes each step on to the batcher of its bucket. Its own `batch_size` is the largest of theirs."""

    order: Buckets
    batchers: Sequence[Batcher]

    @classmethod
    def of(cls, order: Buckets) -> Self:
        batchers = [Batcher(*own, order.drop_last) for own in zip(order.orders, order.batch_sizes, strict=True)]
        return cls(order.width, order.drop_last, order.first_epoch, order.first_step, order=order, batchers=batchers)

    @property
    def buckets(self) -> Sequence[Batcher]:
        return self.batchers

    @property
    def num_samples(self) -> int:
        return sum(min(own.num_samples, sum(lane.num_samples for lane in own.order.lanes)) for own in self.batchers)

    @property
    def dropped_rows(self) -> int:
        return sum(own.dropped_rows for own in self.batchers)

    @property
    def mean_batch_size(self) -> int:
        return round(np.average(self.order.batch_sizes, weights=self.order.steps))

    def rank_batch_size(self, world_size: int) -> int:
        sizes = list(self.order.batch_sizes)
        if len(set(sizes)) > 1 and world_size > 0 and any(size % world_size for size in sizes):
            raise HeadraceError(f"Not every size of buckets.batch_size={sizes} divides among {world_size} ranks.")
        return super().rank_batch_size(world_size)

    def by_bucket(self, step: int, steps: int) -> Iterator[BucketSteps]:
        epoch, first = self.place_of(step)
        schedule = self.order.schedule(epoch)
        for bucket, places in places_by_value(schedule.buckets[first : first + steps]):
            batcher, number = self.batchers[bucket], int(schedule.steps[bucket].searchsorted(first))
            yield BucketSteps(bucket, batcher, epoch * batcher.steps_per_epoch + number, places.tolist())

    def positions_of(self, bucket: int | None, epoch: int, own: np.ndarray) -> np.ndarray:
        assert bucket is not None
        return self.order.positions_of(bucket, epoch, own)

    def changed(self, change: Callable[[Batcher], Batcher]) -> Batcher:
        return replace(self, batchers=list(map(change, self.batchers)))
