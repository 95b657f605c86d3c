"""A byte-limited cache of row groups in memory, which reads ahead and evicts by the known access order."""

import logging
import math
import sys
import threading
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from itertools import accumulate, islice
from typing import Generic, Literal, TypeVar

from headrace import forks
from headrace.background import Pool
from headrace.errors import human_bytes
from headrace.lake.threads import Turns
from headrace.order.access_order import AccessOrder, GroupKey

log = logging.getLogger("headrace")

Value = TypeVar("Value")
_AHEAD_SECONDS = 5
_MOST_AHEAD_SHARE = 0.2  # of the limit, since what is read ahead pushes out what the next epoch would have found
_MOST_AHEAD_GROUPS = 2**12  # however tiny, since each takes a future
_TINY_GROUP_BYTES = 2**16  # threads take turns at loading these, as long as that is quick
_COUNTS = ("loaded_bytes", "held_bytes", "peak_bytes", "needed_bytes", "missed_bytes", "waited_ms")


class GroupCache(Generic[Value]):
    """Loads row groups on threads, reads the next windows ahead, and evicts the group that is needed last.

    LRU would evict each group just before its next use whenever an epoch exceeds the cache.

    `load` returns a group and its size in bytes. `read_ahead` counts windows. With `auto` it is those of the next
    five seconds at the clients' pace, but a table that fits with ease is read whole, in the order of need.
    It keeps at most `most_groups`, however small.
    """

    def __init__(
        self,
        access_order: AccessOrder,
        load: Callable[[GroupKey], tuple[Value, int]],
        *,
        limit_bytes: int,
        threads: int,
        read_ahead: int | Literal["auto"],
        most_groups: int = sys.maxsize,
    ) -> None:
        self._access_order, self._load = access_order, load
        self._owns: Callable[[GroupKey], bool] = lambda key: True
        self._limit_bytes, self._most_groups, self._read_ahead = limit_bytes, most_groups, read_ahead
        self._pool, self._turns = Pool(threads, "read"), Turns()
        self._lock = threading.Lock()
        self._groups: dict[GroupKey, Future[Value]] = {}  # cached or being loaded
        self._sizes: dict[GroupKey, int] = {}
        self._next_visit: dict[GroupKey, int] = {}  # the visit that next needs each cached group
        self._by_next_visit: dict[int, dict[GroupKey, None]] = {}  # the same, to evict without a search
        self._requests: deque[tuple[Hashable, int]] = deque(maxlen=2)  # the latest (client, visit) pairs
        self._active_visits = (0, -1)  # of the slowest and the fastest active client; the latter -1 until one asks
        self._arrivals: deque[tuple[int, float]] = deque(maxlen=8)  # the latest new visits, each with its time
        self._visited: set[GroupKey] = set()  # the groups that a window has needed since they were last evicted
        self._is_throttled = self._has_warned = False
        self._counts: Counter[str] = Counter()
        self.keeps_all = False  # whether no group is expected to be evicted

    def assign(self, owns: Callable[[GroupKey], bool], *, clients: int, throttled: bool = False) -> None:
        """Give this cache its share of the groups and a new set of clients, and evict the groups outside that share.

        If `throttled`, it reads no further than its clients' windows until `lift_throttle` is called.
        """
        with self._lock:
            self._owns, self._requests = owns, deque(maxlen=2 * clients)
            self._active_visits = (self._active_visits[0], -1)
            self._is_throttled = throttled
            for key in [key for key in self._next_visit if not owns(key)]:
                self._evict(key)

    def lift_throttle(self) -> None:
        """End the start-up throttle, if there is one, and start reading ahead."""
        with self._lock:
            if self._is_throttled:
                self._is_throttled = False
                self._start_read_ahead(first_time=True)

    def get(self, keys: Sequence[GroupKey], *, visit: int, client: Hashable = None) -> list[Value]:
        """Return the groups that `client` needs at `visit`, in the order of `keys`. Blocks until they are loaded."""
        with self._lock:
            futures = [self._groups.get(key) or self._start_load(key) for key in keys]
            self._note_request(client, visit)
        began = time.perf_counter()
        if wait(futures, 0).not_done:
            with forks.waiting():
                for future in reversed(futures):  # so that it wakes about once
                    future.exception()  # unlike `wait`, this also ends when `close` cancels the load
            with self._lock:
                self._counts["waited_ms"] += round(1000 * (time.perf_counter() - began))
        values = [future.result() for future in futures]
        if not self._has_warned and (size := sum(map(self._sizes.__getitem__, keys))) > self._limit_bytes:
            self._has_warned = True
            log.warning(
                f"The row groups of one window take {human_bytes(size)} in memory, more than the cache's "
                f"{human_bytes(self._limit_bytes)}, so they are read again and again. Raise cache.memory_bytes, or "
                "lower shuffle.window_bytes or shuffle.window_rows."
            )
        return values

    def counts(self) -> dict[str, int]:
        """Return the cache's counters.

        `loaded_bytes`, `held_bytes` and `peak_bytes` are the bytes loaded so far, cached at present and cached at the
        most. `needed_bytes` are those of the windows visited, by the footers' sizes, and `missed_bytes` the part that
        no earlier window had left here. `waited_ms` sums the clients' waits, and `reading` counts the loads under way.
        """
        with self._lock:
            reading = len(self._groups) - len(self._next_visit)
            return {name: self._counts[name] for name in _COUNTS} | {"reading": reading}

    def close(self) -> None:
        """Give up the loads, and let go of every group. The cache cannot be used afterwards."""
        self._pool.close()
        with self._lock:
            self._most_groups = 0  # so that a load under way keeps nothing
            for key in list(self._next_visit):
                self._evict(key)

    def _note_request(self, client: Hashable, visit: int) -> None:
        """Record where a client is. If the active visits change, update the eviction order and read ahead."""
        # Clients work on neighbouring tickets, so the present is where the slowest active one stands.
        self._requests.append((client, visit))
        visits = dict(self._requests).values()
        slowest, fastest = min(visits), max(visits)
        if (slowest, fastest) == self._active_visits:
            return
        went_back, first_time = slowest < self._active_visits[0], self._active_visits[1] < 0
        self._active_visits = (slowest, fastest)
        furthest = self._arrivals[-1][0] if self._arrivals else -1
        if fastest > furthest:
            for new_visit in range(max(slowest, furthest + 1), fastest + 1):
                self._count_need(new_visit)
            self._arrivals.append((fastest, time.monotonic()))
        for key, next_visit in list(self._next_visit.items()):
            if went_back or next_visit < slowest:
                self._schedule(key, slowest)
        if first_time:
            self.keeps_all = self._share_fits()
        self._start_read_ahead(first_time=first_time)

    def _count_need(self, visit: int) -> None:
        """A group that was read ahead counts as missed only now, so that no more is missed than was needed."""
        keys = set(filter(self._owns, self._access_order.groups(visit)))
        self._counts["needed_bytes"] += sum(map(self._footer_bytes, keys))
        self._counts["missed_bytes"] += sum(map(self._footer_bytes, keys - self._visited))
        self._visited |= keys

    def _start_read_ahead(self, *, first_time: bool) -> None:
        """Start loading the owned groups of the present and the next visits, until they would exceed the limit."""
        (slowest, fastest), windows = self._active_visits, self._read_ahead
        if not windows:
            return
        if self._is_throttled:
            windows = 0
        elif windows == "auto":
            windows = self._access_order.visits_per_epoch if first_time and self.keeps_all else self._windows_at_pace()
        room, visits = self._limit_bytes, range(slowest, fastest + 1 + windows)
        owned = (key for visit in visits for key in self._access_order.groups(visit) if self._owns(key))
        for key in islice(dict.fromkeys(islice(owned, _MOST_AHEAD_GROUPS)), self._most_groups):
            room -= self._sizes.get(key) or self._footer_bytes(key)
            if room < 0:
                return
            if key not in self._groups:
                self._start_load(key)

    def _windows_at_pace(self) -> int:
        """Return how many windows pass in `_AHEAD_SECONDS`, within their share of the limit, and at least one."""
        if len(self._arrivals) < 2 or self.keeps_all:
            return 1
        (first, began), (last, ended) = self._arrivals[0], self._arrivals[-1]
        wanted = math.ceil(_AHEAD_SECONDS * (last - first) / max(ended - began, 1e-6))
        fitting = int(_MOST_AHEAD_SHARE * self._limit_bytes) // max(1, self._window_bytes(last))
        return max(1, min(wanted, fitting, self._access_order.visits_per_epoch))

    def _share_fits(self) -> bool:
        """Return whether all owned groups fit in half the limit, since footers understate values that repeat."""
        tables = enumerate(order.group_bytes.tolist() for order in self._access_order.orders)
        owned = (size for split, sizes in tables for n, size in enumerate(sizes) if self._owns((split, n)))
        return all(2 * total <= self._limit_bytes for total in accumulate(owned))

    def _window_bytes(self, visit: int) -> int:
        return sum(map(self._footer_bytes, filter(self._owns, self._access_order.groups(visit))))

    def _footer_bytes(self, key: GroupKey) -> int:
        return int(self._access_order.orders[key[0]].group_bytes[key[1]])

    def _start_load(self, key: GroupKey) -> Future[Value]:
        load = partial(self._load_and_keep, key)
        is_tiny = self._footer_bytes(key) < _TINY_GROUP_BYTES
        self._groups[key] = future = self._pool.submit(self._turns.run, load) if is_tiny else self._pool.submit(load)
        return future

    def _schedule(self, key: GroupKey, now: int) -> None:
        if key in self._next_visit:
            self._unschedule(key)
        self._next_visit[key] = visit = self._access_order.next_visit(key, now)
        self._by_next_visit.setdefault(visit, OrderedDict())[key] = None

    def _unschedule(self, key: GroupKey) -> None:
        visit = self._next_visit.pop(key)
        del self._by_next_visit[visit][key]
        if not self._by_next_visit[visit]:
            del self._by_next_visit[visit]

    def _evict(self, key: GroupKey) -> None:
        self._unschedule(key)
        del self._groups[key]
        self._visited.discard(key)
        self._counts["held_bytes"] -= self._sizes[key]

    def _load_and_keep(self, key: GroupKey) -> Value:
        """Load a group on a reader thread, then evict until the cache is within its limit, maybe that very group."""
        try:
            with forks.working():
                value, size = self._load(key)
        except BaseException:
            with self._lock:
                del self._groups[key]  # whoever needs it next tries again, and sees the error
            raise
        with self._lock:
            self._sizes[key] = size
            self._schedule(key, self._active_visits[0])
            self._counts.update(loaded_bytes=size, held_bytes=size)
            while self._counts["held_bytes"] > self._limit_bytes or len(self._next_visit) > self._most_groups:
                self.keeps_all = False
                self._evict(next(iter(self._by_next_visit[max(self._by_next_visit)])))
            self._counts["peak_bytes"] = max(self._counts["peak_bytes"], self._counts["held_bytes"])
        return value
