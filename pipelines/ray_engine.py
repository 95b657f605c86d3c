"""The engine of `engine=ray`: it places a Ray Data actor pool on the cluster, and gives it tickets or a table job."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import psutil
import ray

from headrace.batching import lane_advice, ticket_size
from headrace.batching.bad_rows import BadRowLog
from headrace.batching.cursor import Cursor
from headrace.batching.engine import Engine, Feed, Work
from headrace.batching.files_ahead import names_files
from headrace.batching.split import Split
from headrace.config.pipeline_settings import Loader, Ray
from headrace.errors import HeadraceError
from headrace.lake import cache_size
from headrace.lake.index import Index
from headrace.lake.storage import Storage
from headrace.local import launcher, machine
from headrace.order.tickets import StepRange
from headrace.urls import redact_url
from pipelines import table_jobs
from pipelines.cluster import nodes, preflight, session
from pipelines.cluster.placement import Demand, Placement, count_streams, plan_placement, unreserved_if_busy
from pipelines.store.stores import OBJECT_STORE_SHARE, Stores
from pipelines.stream.dispatcher import STREAM_THREADS, Dispatcher
from pipelines.stream.feed import RayFeed
from pipelines.stream.relay import Relay, RelayClient
from pipelines.stream.spec import StreamSpec


@dataclass(frozen=True, kw_only=True)
class RayEngine(Engine):
    cluster: Ray
    loader: Loader
    storage: Storage
    memory_bytes: int | Literal["auto"]  # of each node's row store
    modules: frozenset[str]  # the user's, which a cluster's workers are sent unless they are installed
    pool_modules: frozenset[str]  # those that the pool runs, which must be the same on all of its nodes

    def connect(self, splits: Sequence[Split]) -> None:
        """Connects to Ray. A private cluster gets a larger object store than the default if these splits need it."""
        orders = [split.order for split in splits]
        if self.memory_bytes == "auto":
            row_store_bytes = cache_size.bytes_for_two_windows(orders)
        else:
            row_store_bytes = min(self.memory_bytes, 2 * cache_size.table_bytes(orders))
        needed = int(1.1 * row_store_bytes / OBJECT_STORE_SHARE)
        available = min(psutil.virtual_memory().available, machine.memory_bytes())
        object_store_bytes = min(needed, available * 3 // 4) if needed > available / 4 else None
        session.join_or_start(self.cluster, self.modules, object_store_bytes)

    def open_feed(
        self,
        splits: Sequence[Split],
        step_range: StepRange,
        *,
        world_size: int,
        bad_row_log: BadRowLog,
        cursor: Cursor | None = None,
        demand: Demand | None = None,
        stores: Stores | None = None,
    ) -> RayFeed:
        """Connects to Ray, checks the nodes, and starts the feed's dispatcher.

        The row stores begin to read at once, while the pool starts only when asked for. If the given `stores` hold
        the same tables, they are used instead. Without a `demand`, the ranks are taken to be the user's own processes.
        """
        _refuse_launched_ranks()
        self.connect(splits)
        splits = splits if step_range.val_steps else splits[:1]
        main, indexes = splits[0], [split.index for split in splits]
        demand = demand or self._demand(ranks=world_size)
        placement, requirements = self._place(demand, indexes)
        if not (stores and stores.serve(indexes)):
            stores = self._plan_stores(splits, placement)
        room = stores.limit_bytes * len(placement.nodes)
        ticket_steps = ticket_size.steps(main, self.loader, world_size=world_size, actors=placement.actors, room=room)
        spec = StreamSpec(
            splits=ray.put(splits),
            names=[split.name for split in splits],
            narrow=main.narrow,
            step_range=step_range,
            world_size=world_size,
            ticket_steps=ticket_steps,
            block_bytes=ticket_size.block_bytes(main, steps=ticket_steps, world_size=world_size),
            prefetch_tickets=self.loader.prefetch_tickets,
            verbose=self.cluster.verbose,
            names_files=names_files(splits),
            streams=count_streams(placement, demand),
        )
        if main.training:
            lane_advice.advise(main.batcher, trainer_nodes=spec.streams)
        if demand.cpus_per_rank is not None:  # the pool may be planned again, but the ranks keep their CPUs
            demand = replace(demand, cpus_per_rank=placement.cpus_per_rank)
        actor = nodes.pinned(Dispatcher, concurrency_groups=STREAM_THREADS)
        dispatcher = actor.remote(bad_row_log, spec, demand, placement, stores, requirements)
        return RayFeed(spec, placement, demand, dispatcher, step_range=step_range, world_size=world_size, cursor=cursor)

    def one_at_a_time(
        self, phases: Sequence[tuple[Split, StepRange]], world_size: int, bad_row_log: BadRowLog
    ) -> Callable[[int, int], Feed]:
        _refuse_launched_ranks()
        self.connect([split for split, _ in phases[:1]])
        stored = [(ray.put(split), steps) for split, steps in phases]
        return RelayClient(nodes.pinned(Relay).remote(self.open_feed, stored, world_size, bad_row_log)).feed_of

    def start_shared_stores(self, splits: Sequence[Split], monitor: Any, *, wait_seconds: float) -> Stores:
        """Starts row stores for several feeds to use, on a connected cluster. They send their logs to `monitor`."""
        cluster_nodes = nodes.at_least_one(self.cluster, wait_seconds)
        placement = plan_placement(self._demand(ranks=0), cluster_nodes, shrink_to_fit=True)
        return replace(self._plan_stores(splits, placement), monitor=monitor).on(placement, visit=0)

    def _map(self, work: Work, items: Sequence[int], reads: Sequence[Index], snapshot_dir: str) -> Iterator[Any]:
        session.join_or_start(self.cluster, self.modules)
        demand = self._demand(ranks=0)
        placement, _ = self._place(demand, reads, snapshot_dir)
        return table_jobs.run(work, items, unreserved_if_busy(placement, demand), verbose=self.cluster.verbose)

    def _demand(self, *, ranks: int) -> Demand:
        return Demand(loader=self.loader, ranks=ranks, can_grow=nodes.can_grow(self.cluster))

    def _place(
        self, demand: Demand, reads: Sequence[Index], snapshot_dir: str = ""
    ) -> tuple[Placement, preflight.Requirements]:
        """Chooses the pool's nodes, and checks that they have the code and reach the files."""
        placement = plan_placement(demand, nodes.at_least_one(self.cluster, self.loader.timeout_seconds))
        requirements = preflight.pool_requirements(self.storage, reads, self.pool_modules)
        if not session.is_private(self.cluster):
            folders = {redact_url(f"snapshot.dir={snapshot_dir}"): snapshot_dir} if snapshot_dir else {}
            preflight.check(placement.nodes, requirements, folders)
        return placement, requirements

    def _plan_stores(self, splits: Sequence[Split], placement: Placement) -> Stores:
        return Stores.plan(splits, self.storage, placement.nodes, self.memory_bytes, self.loader.read_ahead)


def _refuse_launched_ranks() -> None:
    if (ranks := launcher.torch_world().size) > 1 and not ray.is_initialized():
        raise HeadraceError(
            f"This process is one of {ranks} ranks that a launcher such as torchrun started. With pipe.feed, each "
            "would start a Ray of its own and wait for ever. Use pipe.loader(), which needs no Ray."
        )
