"""The actor that opens each phase's feed when the first rank reaches it, so that ranks anywhere get the same one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ray

from headrace.batching.bad_rows import BadRowLog
from headrace.errors import HeadraceError
from headrace.order.tickets import StepRange
from pipelines.cluster.remote_errors import unwrapped
from pipelines.stream.feed import RayFeed


class Relay:
    """It owns the feeds that some rank is still in. Ray ends their actors once all ranks have moved on."""

    def __init__(
        self,
        open_feed: Callable[..., RayFeed],
        phases: Sequence[tuple[Any, StepRange]],  # each split as a reference to an object
        world_size: int,
        bad_row_log: BadRowLog,
    ) -> None:
        self._open_feed, self._phases, self._bad_row_log = open_feed, phases, bad_row_log
        self._feeds: dict[int, RayFeed] = {}
        self._reached: list[int] = [0] * world_size  # the phase of each rank

    def feed_of(self, number: int, rank: int) -> RayFeed:
        if number not in self._feeds:
            if self._feeds:
                self._bad_row_log = ray.get(self._feeds[max(self._feeds)].dispatcher.bad_row_log.remote())
            (split, steps), world_size = self._phases[number], len(self._reached)
            self._feeds[number] = self._open_feed(
                [ray.get(split)], steps, world_size=world_size, bad_row_log=self._bad_row_log
            )
        self._reached[rank] = number
        first, last = min(self._reached), max(self._reached)
        self._feeds = {own: feed for own, feed in self._feeds.items() if first <= own <= last}
        return self._feeds[number]


class RelayClient(NamedTuple):
    """Calls a `Relay` from any process. The actor ends with the last copy of this."""

    actor: Any

    def feed_of(self, number: int, rank: int) -> RayFeed:
        try:
            return ray.get(self.actor.feed_of.remote(number, rank))
        except HeadraceError as error:
            raise unwrapped(error) from None
