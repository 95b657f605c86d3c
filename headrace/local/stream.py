"""Builds one rank's tickets ahead of it, and hands over their batches in order."""

import os
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from functools import partial
from itertools import chain, cycle, islice, repeat, tee
from typing import Any, Literal, NamedTuple

import cv2

from headrace.background import clean_up
from headrace.batching import lane_advice, stalls, ticket_size
from headrace.batching.bad_rows import BadRowRecord
from headrace.batching.builder import BatchBuilder, BuiltBatch
from headrace.batching.engine import Work
from headrace.batching.files_ahead import FilesAhead, names_files
from headrace.batching.split import Split
from headrace.batching.stage_times import StageTimes
from headrace.config.pipeline_settings import Loader
from headrace.local import machine
from headrace.local.launcher import World
from headrace.local.row_cache import PrivateStore, StoreOptions
from headrace.local.row_store import HostGone, RowStore
from headrace.local.tokenisers import Tokenisers
from headrace.local.workers import ProcessWorkers, SeparateWorkers, ThreadWorkers
from headrace.order.tickets import StepRange, Ticket
from headrace.samples import stage_clock
from headrace.samples.base import Batch, Cost, widened

_TICKET = Cost(seconds=0.15, bytes=16 * 2**20)  # less than on Ray, since a ticket costs far less to hand over here
_MOST_GIL_LOAD = 0.5  # threads are used only if together they would hold the GIL for less than this share of the time

_Pool = ThreadWorkers | SeparateWorkers | Tokenisers


class _Turn(NamedTuple):
    """A ticket, with the worker that gets it and that worker's next ticket, if those are settled in advance."""

    ticket: Ticket
    worker: int = 0
    following: Ticket | None = None


def _dealt(tickets: Iterator[Ticket], workers: int) -> Iterator[_Turn]:
    present, later = tee(tickets)
    return map(_Turn, present, cycle(range(workers)), chain(islice(later, workers, None), repeat(None)))


def _suits_threads(splits: Sequence[Split], workers: int) -> bool:
    return all(split.is_thread_safe and workers * split.gil_share < _MOST_GIL_LOAD for split in splits)


def _count_workers(loader: Loader, world: World) -> int:
    """One rank's share of `loader.actors`, or by default of the cores, less one for the rank if there are many."""
    ranks = world.ranks_sharing_cores()
    if loader.actors != "auto":
        return -(-loader.actors // ranks)
    cores = machine.cores()
    return max(1, (cores - ranks if cores > 4 else cores) // ranks)


def _make_work(splits: Sequence[Split], store: RowStore | PrivateStore, world_size: int, *, looks_ahead: bool) -> Work:
    """Returns one worker's function, which builds a ticket and returns its batches and its seconds by stage."""
    ahead = FilesAhead(splits, store.client(), store.client()) if looks_ahead else None
    builder = ahead or BatchBuilder(splits, store.client())

    def build(turn: _Turn, isolate_crashes: bool) -> tuple[list[BuiltBatch], dict[str, float]]:
        if ahead and turn.following:
            ahead.expect(turn.ticket, world_size)
            ahead.expect(turn.following, world_size)
        with stage_clock.timing("augment"):
            built = builder.build(turn.ticket, world_size, isolate_crashes=isolate_crashes)
        return built, stage_clock.collect()

    return build


def _shut_down(owner_pid: int, store: RowStore | PrivateStore, pools: Sequence[_Pool], counts: dict[str, int]) -> None:
    def close() -> None:
        counts.update(store.counts())
        for pool in pools:
            pool.close()
        store.close()

    if os.getpid() == owner_pid:  # a forked child has a copy of the stream, but its workers are not the child's
        clean_up(close)


class RankStream(Iterator[Batch]):
    """An iterator over one rank's batches of a step range. Its workers start at once, and run until it is closed.

    It closes itself when it is garbage-collected, and when Python exits. `count_bad_rows` is given the bad rows of each
    batch just before that batch is handed over, and may raise. `meanwhile` is called about once a second during a wait.
    """

    def __init__(
        self,
        loader: Loader,
        store: StoreOptions,
        splits: Sequence[Split],
        step_range: StepRange,
        world: World,
        *,
        count_bad_rows: Callable[[list[BadRowRecord]], object],
        workers: int | Literal["auto"] = "auto",
        meanwhile: Callable[[], object] = lambda: None,
    ) -> None:
        machine.require_linux()
        splits[0].batcher.check_rank(*world)
        self._timeout_seconds, self._splits, self.world = loader.timeout_seconds, splits, world
        self._count_bad_rows, self._meanwhile = count_bad_rows, meanwhile
        if world.rank == 0 and splits[0].training:
            lane_advice.advise(splits[0].batcher, trainer_nodes=world.nodes())
        self.workers = _count_workers(loader, world) if workers == "auto" else workers
        self.uses_threads = _suits_threads(splits, self.workers)
        looks_ahead = names_files(splits)
        clients = self.workers * world.ranks_sharing_cores()
        pools: list[_Pool] = []
        if splits[0].index.is_prepared and splits[0].index.is_tokenised:
            pools.append(tokenisers := Tokenisers(splits, store.storage, min(self.workers, store.storage.threads)))
            store = store._replace(read=tokenisers.read)
        kind = PrivateStore if self.uses_threads and world.size == 1 else RowStore
        self._store: RowStore | PrivateStore = kind(store, splits, world, clients=clients)
        actors, room = self.workers * world.size, self._store.room_bytes
        self.ticket_steps = ticket_size.steps(
            splits[0], loader, world_size=world.size, actors=actors, room=room, target=_TICKET
        )
        if self.uses_threads:
            cv2.setNumThreads(0)  # each worker would otherwise split every resize among all the cores
        make_work = partial(_make_work, splits, self._store, world.size, looks_ahead=looks_ahead)
        pool = ThreadWorkers if self.uses_threads else ProcessWorkers
        self._pool = SeparateWorkers(pool, make_work, self.workers) if looks_ahead else pool(make_work, self.workers)
        pools.insert(0, self._pool)
        self._final_counts: dict[str, int] = {}
        self._shut_down = weakref.finalize(self, _shut_down, os.getpid(), self._store, pools, self._final_counts)
        # `atexit` would be too late: Python first waits for every read and ticket that an executor has queued.
        threading._register_atexit(self._shut_down)  # type: ignore[attr-defined]
        self._store.ensure_hosted()  # after the fork, so that no worker inherits a reader's half-done work

        own = range(world.rank, world.rank + 1)
        tickets = step_range.tickets(ticket_steps=self.ticket_steps, world_size=world.size, ranks=own)
        tickets = ticket_size.with_early_start(iter(tickets), splits[0], world_size=world.size)
        self._turns = _dealt(tickets, self.workers) if looks_ahead else map(_Turn, tickets)
        self._under_way: deque[tuple[_Turn, Future[Any]]] = deque()
        self._built: deque[BuiltBatch] = deque()
        self._seconds: Counter[str] = Counter()
        self._submit(self.workers * loader.prefetch_tickets)

    def __next__(self) -> Batch:
        if not self._built:
            if not self._under_way:
                raise StopIteration
            self._built.extend(self._take_ticket())
        batch, bad_rows = self._built.popleft()
        if bad_rows:
            self._count_bad_rows(bad_rows)
        return widened(batch, self._splits[0].narrow)

    def upcoming(self) -> Callable[[], Batch | None]:
        """Returns a function with which another thread can wait for the next batch and look at it, but not take it."""
        if self._built or not self._under_way:
            batch = self._built[0].batch if self._built else None
            return lambda: batch
        _, building = self._under_way[0]
        return lambda: None if building.exception() else building.result()[0][0].batch

    def _name(self, ticket: Ticket) -> str:
        return f"{self._splits[ticket.split].name} step {ticket.step}"

    def _start(self, turn: _Turn) -> Future[Any]:
        return self._pool.submit(turn, self._name(turn.ticket).capitalize())

    def _submit(self, count: int) -> None:
        self._under_way.extend((turn, self._start(turn)) for turn in islice(self._turns, count))

    def _take_ticket(self) -> list[BuiltBatch]:
        turn, building = self._under_way.popleft()
        ticket, began = turn.ticket, time.monotonic()
        while True:
            try:
                built, seconds = stalls.wait_for(
                    building,
                    f"Rank {self.world.rank}",
                    self._name(ticket),
                    timeout_seconds=self._timeout_seconds,
                    cause=self._cause_of_wait,
                    meanwhile=self._while_waiting,
                )
                break
            except HostGone as error:
                if time.monotonic() > began + self._timeout_seconds:
                    raise
                error.__traceback__ = None  # a cycle, which would keep the workers of a dropped stream running
                self._store.ensure_hosted()
                building = self._start(turn._replace(following=None))  # which may have been built by now
        self._submit(1)
        self._seconds.update(seconds, steps=ticket.steps)
        return built

    def _while_waiting(self) -> None:
        if not self._shut_down.alive:  # a thread that fetches ahead may still be waiting
            raise CancelledError
        self._meanwhile()

    def _cause_of_wait(self) -> str:
        if not (counts := self._store.counts()):
            return "the rank that holds this machine's row store does not answer"
        if counts["reading"]:
            return "the row store is still reading from storage"
        return f"storage is idle, so its {self.workers} worker(s) are slow, stuck or short of CPUs"

    def store_counts(self) -> dict[str, int]:
        return self._store.counts() if self._shut_down.alive else self._final_counts

    def stage_times(self) -> StageTimes:
        """Where this rank's workers have spent their time so far, scaled up to all ranks."""
        return StageTimes.from_counts(
            self._seconds,
            self.store_counts(),
            orders=self._store.access_order.orders,
            world_size=self.world.size,
            nodes=1,
            actors=self.workers * self.world.ranks_sharing_cores(),
            ticket_steps=self.ticket_steps,
        )

    def close(self) -> None:
        """Ends the workers and frees the memory. The stream's figures can still be read."""
        self._shut_down()
        self._under_way.clear()
        self._built.clear()
