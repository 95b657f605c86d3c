"""The order that mixes several sources by weight."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from headrace.order.base import NEVER, Mark, Order, Picks, Progress
from headrace.order.combined import Combined, Route, places_by_value, windows_of_steps
from headrace.order.interleave import Interleave, numbers_within, spread
from headrace.order.memo import recent


class _Endless:
    """A source's epochs, laid end to end. Its samples are numbered from the start of its first order.

    It has an order for each epoch that is owed, and then one for each version of its files.
    """

    def __init__(self, orders: Sequence[Order], start: Progress) -> None:
        self.orders, self._begun, owed = orders, start, [own.epoch for own in start.owed]
        self._first_epochs = [*owed, *(max(first, owed[-1] + 1 if owed else 0) for first in start.first_epochs)]
        epochs = (end - first for first, end in pairwise([*self._first_epochs, NEVER]))
        self._firsts = [0, *accumulate(count * order.num_samples for count, order in zip(epochs, orders, strict=True))]
        self.start = self.number(start.epoch, start.position)

    def number(self, epoch: int, position: int) -> int:
        part = bisect_right(self._first_epochs, epoch) - 1
        return self._firsts[part] + (epoch - self._first_epochs[part]) * self.orders[part].num_samples + position

    def place(self, number: int) -> tuple[Order, int, int]:
        """The order, epoch and position of a sample."""
        part = min(bisect_right(self._firsts, number), len(self.orders)) - 1  # in a bucket, the last may be empty
        epochs, position = divmod(number - self._firsts[part], max(1, self.orders[part].num_samples))
        return self.orders[part], self._first_epochs[part] + epochs, position

    def progress(self, number: int) -> Progress:
        _, epoch, position = self.place(number)
        drawn, owed = self._begun.drawn + number - self.start, [own for own in self._begun.owed if own.epoch >= epoch]
        return Progress(self._begun.first_epochs, epoch, position, drawn, self.orders[-1].own_samples, owed)

    def mark(self, number: int, later: np.ndarray) -> Mark:
        """`later` has the numbers of samples that have come out of turn. None comes before its epoch has begun."""
        order, _, taken = self.place(number + len(later))
        first = number + len(later) - taken  # of the epoch under way
        progress = self.progress(first + taken)._replace(position=max(0, number - first))
        return Mark(progress, order, later[later >= first] - first)

    def routes(self, numbers: np.ndarray, places: np.ndarray) -> Iterator[Route]:
        while len(numbers):
            order, epoch, position = self.place(int(numbers[0]))
            positions = numbers - (numbers[0] - position)
            count = positions.searchsorted(order.num_samples)
            yield Route(order, epoch, positions[:count], places[:count])
            numbers, places = numbers[count:], places[count:]

    def groups_between(self, start: int, stop: int) -> Iterator[np.ndarray]:
        while start < stop:
            order, epoch, position = self.place(start)
            end = min(stop, self._firsts[bisect_right(self._firsts, start)])
            if end - start >= 2 * order.num_samples:
                yield order.groups
            else:
                end = min(end, start - position + order.num_samples)
                yield order.groups_between(epoch, position, position + end - start)
            start = end

    def next_use(self, part: int, group: int, number: int) -> int | None:
        """The first sample from `number` on that needs a row group of one of the orders, if any does."""
        number, end = max(number, self._firsts[part]), self._firsts[part + 1]
        if number >= end:
            return None
        order, epoch, position = self.place(number)
        return use if (use := self.number(*order.next_use(group, epoch, position))) < end else None


@dataclass(frozen=True, eq=False, kw_only=True)
class Mixture(Combined):
    """Every batch has each source's share, and each source runs through its own epochs, with no tail dropped.

    An epoch here only spaces validation and the schedule. `orders` has those of the first source, then the second's,
    and so on, as `starts` lists them.
    """

    starts: Sequence[Progress]
    interleave: Interleave
    steps_per_epoch: int
    first_step: int = 0  # at which `first_epoch` begins, and the sources stand at `starts`
    first_epoch: int = 0

    @cached_property
    def _first_parts(self) -> list[int]:
        return [0, *accumulate(len(start.owed) + len(start.first_epochs) for start in self.starts)]

    @cached_property
    def _sources(self) -> list[_Endless]:
        spans = zip(pairwise(self._first_parts), self.starts, strict=True)
        return [_Endless(self.orders[first:end], start) for (first, end), start in spans]

    @property
    def num_samples(self) -> int:
        return self.steps_per_epoch * self.interleave.batch_size

    def _step(self, epoch: int, position: int) -> int:
        steps = (epoch - self.first_epoch) * self.steps_per_epoch + position // self.interleave.batch_size
        return self.first_step + max(0, steps)

    @cached_property
    def _offsets(self) -> list[int]:
        """For each source, its samples' own numbers less those under which the interleave counts them."""
        counts = self.interleave.counts_before(self.first_step)
        return [source.start - count for source, count in zip(self._sources, counts, strict=True)]

    @recent(16)
    def _numbers_at(self, step: int) -> list[int]:
        """The number of each source's next sample, before a step."""
        return [sum(pair) for pair in zip(self._offsets, self.interleave.counts_before(step), strict=True)]

    @recent(32)
    def _batch_layout(self, *counts: int) -> tuple[np.ndarray, np.ndarray]:
        """The source of each sample of a batch with these counts, and its number among that source's."""
        sources, numbers = np.empty((2, sum(counts)), np.int64)
        places = spread(counts)
        sources[places] = np.repeat(np.arange(len(counts)), counts)
        numbers[places] = numbers_within(counts)
        return sources, numbers

    def _in_sources(self, epoch: int, positions: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yields each source that some positions draw from, with the numbers of its samples and their places."""
        steps, slots = np.divmod(positions, self.interleave.batch_size)
        first, steps = self._step(epoch, int(positions[0])), steps - steps[0]
        counts = [self.interleave.counts(first + step) for step in range(steps[-1] + 1)]
        before = np.cumsum([self._numbers_at(first), *counts], axis=0)
        layouts = zip(*(self._batch_layout(*of_step) for of_step in counts), strict=True)
        sources, numbers = (np.stack(arrays)[steps, slots] for arrays in layouts)
        for source, places in places_by_value(sources):
            yield source, before[steps[places], source] + numbers[places], places

    def _routes(self, epoch: int, positions: np.ndarray) -> Iterator[Route]:
        for source, numbers, places in self._in_sources(epoch, positions):
            yield from self._sources[source].routes(numbers, places)

    def marks(self, epoch: int, position: int, later: np.ndarray) -> list[list[Mark]]:
        taken = {source: numbers for source, numbers, _ in self._in_sources(epoch, later)} if len(later) else {}
        numbers = self._numbers_at(self._step(epoch, position))
        return [[source.mark(numbers[n], taken.get(n, later[:0])) for n, source in enumerate(self._sources)]]

    def following(self, epoch: int, position: int) -> Iterator[Picks]:
        """A bad row is replaced from its own source: if the files that it came with have no other, from the newest."""
        (route,) = self._routes(epoch, np.array([position]))
        yield from super().following(epoch, position)
        newest = next(source.orders[-1] for source in self._sources if route.part in source.orders)
        if newest is not route.part:
            yield from newest.following(route.epoch, int(route.positions[0]) % newest.num_samples)

    @cached_property
    def _window_starts(self) -> np.ndarray:
        batch_size = self.interleave.batch_size
        most_drawn = np.repeat(self.interleave.shares.max(axis=0) * batch_size, np.diff(self._first_parts))
        return windows_of_steps(self.orders, most_drawn.tolist(), samples=self.num_samples, batch_size=batch_size)

    def groups_between(self, epoch: int, start: int, stop: int) -> np.ndarray:
        steps = self._step(epoch, start), self._step(epoch, stop + self.interleave.batch_size - 1)
        spans = zip(self._sources, *map(self._numbers_at, steps), strict=True)
        each = [groups for source, first, end in spans for groups in source.groups_between(first, end)]
        return np.unique(np.concatenate([self.groups[:0], *each]))

    def next_use(self, group: int, epoch: int, position: int) -> tuple[int, int]:
        return min(
            (self._next_use(part, group, epoch, position) for part in self._parts_that_read(group)), default=(NEVER, 0)
        )

    def _next_use(self, part: int, group: int, epoch: int, position: int) -> tuple[int, int]:
        source = bisect_right(self._first_parts, part) - 1
        now, offset = self._step(epoch, position), self._offsets[source]
        upcoming = offset + self.interleave.count_before(source, now)
        if (number := self._sources[source].next_use(part - self._first_parts[source], group, upcoming)) is None:
            return NEVER, 0
        steps = self.interleave.step_that_draws(source, number - offset, now) - self.first_step
        epochs, step = divmod(steps, self.steps_per_epoch)
        return max((epoch, position), (self.first_epoch + epochs, step * self.interleave.batch_size))

    @property
    def largest_window_bytes(self) -> int:
        return sum(max(order.largest_window_bytes for order in source.orders) for source in self._sources)

    def progress(self, step: int) -> list[list[Progress]]:
        return [list(map(_Endless.progress, self._sources, self._numbers_at(step)))]

    def source_shares(self) -> dict[int, np.ndarray]:
        return dict(zip(self.interleave.changes, self.interleave.shares, strict=True))

    def packing_totals(self) -> Counter[str]:
        return sum((source.orders[-1].packing_totals() for source in self._sources), Counter())
