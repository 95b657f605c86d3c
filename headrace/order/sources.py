"""Plans over several tables, the *sources*. Each has a plan of its own, and a position here maps to one there.

Row groups and row ids count through the sources in order.
"""

from abc import abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np

from headrace.order.base import BasePlan, Picks, Pieces, ReadLengths
from headrace.order.interleave import Interleave, spread
from headrace.order.memo import recent
from headrace.order.plan import Plan

_NEVER = 2**40  # steps


class _Draw(NamedTuple):
    """Some of the wanted positions, which fall in one epoch of one source."""

    source: int
    epoch: int  # the source's own
    positions: np.ndarray  # in that epoch, ascending
    places: np.ndarray  # among the wanted positions


@dataclass(frozen=True, eq=False, kw_only=True)
class OfSources(BasePlan):
    plans: Sequence[Plan]

    @classmethod
    def of(cls, plans: Sequence[Plan], **options: Any) -> Self:
        groups: dict[str, Any] = {
            name: np.concatenate([getattr(p, name) for p in plans]) for name in ("group_rows", "group_bytes")
        }
        shared = {name: getattr(plans[0], name) for name in ("batch_size", "drop_last", "sequence_length")}
        return cls(plans=plans, **groups, **shared, **options)

    @cached_property
    def _first_groups(self) -> list[int]:
        return [0, *accumulate(len(plan.group_rows) for plan in self.plans)]

    def _source_of(self, group: int) -> tuple[int, int]:
        """A row group's source, and its number there."""
        source = bisect_right(self._first_groups, group) - 1
        return source, group - self._first_groups[source]

    def _row_ids(self, source: int, own_row_ids: np.ndarray) -> np.ndarray:
        return own_row_ids + self.group_starts[self._first_groups[source]]

    def reading_lengths(self, read: ReadLengths) -> Self:
        def read_from(first_group: int, groups: np.ndarray) -> np.ndarray:
            return read(first_group + groups)

        readers = (partial(read_from, first_group) for first_group in self._first_groups)
        return replace(self, plans=[plan.reading_lengths(own) for plan, own in zip(self.plans, readers, strict=False)])

    @abstractmethod
    def _draws(self, epoch: int, positions: np.ndarray) -> Iterator[_Draw]: ...

    @abstractmethod
    def _window_of(self, draw: _Draw, own_window: int, position: int) -> int:
        """The window here, given a source's own window and a position here that needs it."""

    def following(self, epoch: int, position: int) -> Iterator[Picks]:
        """A bad row is replaced from its own source."""
        (draw,) = self._draws(epoch, np.array([position]))
        for pick in self.plans[draw.source].following(draw.epoch, int(draw.positions[0])):
            yield Picks(
                self._window_of(draw, pick.window, position), self._row_ids(draw.source, pick.row_ids), pick.keys
            )

    def _by_window(self, epoch: int, positions: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Cuts positions into runs that can be drawn together. Yields each with its first place."""
        yield 0, positions

    def picks(self, epoch: int, positions: np.ndarray) -> list[Picks]:
        windows, row_ids = np.empty((2, len(positions)), np.int64)
        keys = np.empty(len(positions), np.uint64)
        for first, run in self._by_window(epoch, positions):
            for draw in self._draws(epoch, run):
                done = 0
                for pick in self.plans[draw.source].picks(draw.epoch, draw.positions):
                    places, done = first + draw.places[done : done + len(pick.keys)], done + len(pick.keys)
                    windows[places] = self._window_of(draw, pick.window, int(run[0]))
                    row_ids[places], keys[places] = self._row_ids(draw.source, pick.row_ids), pick.keys
        runs = np.split(np.arange(len(positions)), np.flatnonzero(np.diff(windows)) + 1)
        return [Picks(int(windows[places[0]]), row_ids[places], keys[places]) for places in runs]

    def pieces(self, epoch: int, positions: np.ndarray) -> list[Pieces]:
        found = []
        for first, run in self._by_window(epoch, positions):
            for draw in self._draws(epoch, run):
                for own in self.plans[draw.source].pieces(draw.epoch, draw.positions):
                    places, within = np.divmod(own.targets, self.sequence_length)
                    found.append(
                        own._replace(
                            window=self._window_of(draw, own.window, int(run[0])),
                            row_ids=self._row_ids(draw.source, own.row_ids),
                            targets=(first + draw.places[places]) * self.sequence_length + within,
                        )
                    )
        return found


@dataclass(frozen=True, eq=False, kw_only=True)
class Chain(OfSources):
    """One source after another, each sample once, as validation needs. The windows are those of the sources."""

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(plan.num_samples for plan in self.plans)]

    @cached_property
    def _first_windows(self) -> list[int]:
        return [0, *accumulate(plan.num_windows for plan in self.plans)]

    @property
    def num_samples(self) -> int:
        return self._starts[-1]

    @cached_property
    def num_windows(self) -> int:
        return self._first_windows[-1]

    @property
    def largest_window_bytes(self) -> int:
        return max(plan.largest_window_bytes for plan in self.plans)

    def _draws(self, epoch: int, positions: np.ndarray) -> Iterator[_Draw]:
        for source, places in enumerate(
            np.split(np.arange(len(positions)), np.searchsorted(positions, self._starts[1:-1]))
        ):
            if len(places):
                yield _Draw(source, epoch, positions[places] - self._starts[source], places)

    def _window_of(self, draw: _Draw, own_window: int, position: int) -> int:
        return self._first_windows[draw.source] + own_window

    def window_at(self, epoch: int, position: int) -> int:
        source = bisect_right(self._starts, position) - 1
        return self._first_windows[source] + self.plans[source].window_at(epoch, position - self._starts[source])

    def window_groups(self, epoch: int, window: int) -> np.ndarray:
        source = bisect_right(self._first_windows, window) - 1
        return self._first_groups[source] + self.plans[source].window_groups(
            epoch, window - self._first_windows[source]
        )

    def next_use(self, group: int, epoch: int, window: int) -> tuple[int, int]:
        source, own_group = self._source_of(group)
        first = self._first_windows[source]
        epoch, own_window = self.plans[source].next_use(own_group, epoch, max(0, window - first))
        return epoch, first + own_window


@dataclass(frozen=True, eq=False, kw_only=True)
class Mixture(OfSources):
    """Every batch has each source's share, and each source runs through its own epochs, with no tail dropped.

    An epoch here only spaces validation and the schedule: it has as many samples as the sources have together, in
    whole batches. A window here is a stretch of steps in which no source moves on by over half a window of its own.
    """

    interleave: Interleave

    @cached_property
    def _steps(self) -> int:
        return max(1, self._steps_for(sum(plan.num_samples for plan in self.plans)))

    @property
    def num_samples(self) -> int:
        return self._steps * self.batch_size

    @cached_property
    def _window_steps(self) -> int:
        most_in_a_step = self.interleave.shares.max(axis=0) * self.batch_size
        steps = [
            plan.num_samples / plan.num_windows / drawn / 2
            for plan, drawn in zip(self.plans, most_in_a_step, strict=True)
            if drawn and plan.num_windows > 1
        ]
        return max(1, int(min([self._steps, *steps])))

    @cached_property
    def num_windows(self) -> int:
        return -(-self._steps // self._window_steps)

    @property
    def largest_window_bytes(self) -> int:
        return sum(plan.largest_window_bytes for plan in self.plans)

    def window_at(self, epoch: int, position: int) -> int:
        return position // self.batch_size // self._window_steps

    def _first_step(self, epoch: int, window: int) -> int:
        return epoch * self._steps + min(window * self._window_steps, self._steps)

    def _window_of(self, draw: _Draw, own_window: int, position: int) -> int:
        return self.window_at(0, position)

    def _by_window(self, epoch: int, positions: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        edges = np.flatnonzero(np.diff(positions // (self.batch_size * self._window_steps))) + 1
        return zip([0, *edges.tolist()], np.split(positions, edges), strict=True)

    @recent(32)
    def _batch_layout(self, *counts: int) -> tuple[np.ndarray, np.ndarray]:
        """The source of each sample of a batch with these counts, and its number among that source's."""
        sources, numbers = np.empty((2, self.batch_size), np.int64)
        places = spread(counts)
        sources[places] = np.repeat(np.arange(len(counts)), counts)
        numbers[places] = np.concatenate([np.arange(count) for count in counts])
        return sources, numbers

    def _draws(self, epoch: int, positions: np.ndarray) -> Iterator[_Draw]:
        steps, slots = np.divmod(positions + epoch * self.num_samples, self.batch_size)
        first, steps = int(steps[0]), steps - steps[0]
        counts = [self.interleave.counts(first + step) for step in range(steps[-1] + 1)]
        before = np.cumsum([self.interleave.counts_before(first), *counts], axis=0)
        layouts = zip(*(self._batch_layout(*of_step) for of_step in counts), strict=True)
        sources, numbers = (np.stack(arrays)[steps, slots] for arrays in layouts)
        for source in np.unique(sources).tolist():
            places = np.flatnonzero(sources == source)
            epochs, own = np.divmod(before[steps[places], source] + numbers[places], self.plans[source].num_samples)
            for run in np.split(np.arange(len(places)), np.flatnonzero(np.diff(epochs)) + 1):
                yield _Draw(source, int(epochs[run[0]]), own[run], places[run])

    @recent(8)
    def _drawn_before(self, epoch: int, window: int) -> list[int]:
        return self.interleave.counts_before(self._first_step(epoch, window))

    @recent(4)
    def window_groups(self, epoch: int, window: int) -> np.ndarray:
        drawn = zip(self.plans, self._drawn_before(epoch, window), self._drawn_before(epoch, window + 1), strict=True)
        groups = [_groups_between(*of_source) for of_source in drawn]
        return np.concatenate([first + own for first, own in zip(self._first_groups, groups, strict=False)])

    def next_use(self, group: int, epoch: int, window: int) -> tuple[int, int]:
        source, own_group = self._source_of(group)
        plan, drawn = self.plans[source], self._drawn_before(epoch, window)[source]
        own_epoch, position = divmod(drawn, plan.num_samples)
        own_epoch, own_window = plan.next_use(own_group, own_epoch, plan.window_at(own_epoch, position))
        needed_at = own_epoch * plan.num_samples + plan.window_range(own_epoch, own_window).start
        epoch, step = divmod(self._step_that_draws(source, max(drawn, needed_at)), self._steps)
        return epoch, step // self._window_steps

    @recent(64)
    def _step_that_draws(self, source: int, sample: int) -> int:
        """`sample` counts across the source's epochs."""
        return bisect_left(range(_NEVER), sample + 1, key=lambda step: self.interleave.counts_before(step + 1)[source])


def _groups_between(plan: Plan, start: int, stop: int) -> np.ndarray:
    """The row groups behind a source's samples from `start` up to `stop`, which count across its epochs."""
    length, groups = plan.num_samples, [np.empty(0, np.int64)]
    if stop - start >= 2 * length:
        return np.arange(len(plan.group_rows))
    for epoch in range(start // length, -(-stop // length)) if stop > start else ():
        windows = plan.windows_between(epoch, max(0, start - epoch * length), min(length, stop - epoch * length))
        groups += [plan.window_groups(epoch, window) for window in windows]
    return np.unique(np.concatenate(groups))
