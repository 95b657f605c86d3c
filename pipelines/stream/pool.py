"""The actors of the pool: a ticket comes in, a block goes out."""

import gc
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import ray

from headrace.batching.builder import BatchBuilder, BuiltBatch
from headrace.batching.collation import is_array
from headrace.batching.files_ahead import FilesAhead
from headrace.batching.padding import grown
from headrace.batching.values import tensor_as_array
from headrace.errors import HeadraceError
from headrace.order.tickets import Ticket
from headrace.samples import stage_clock
from headrace.samples.base import Batch, widened
from headrace.samples.kept_columns import objects
from headrace.samples.threads import limit_library_threads
from pipelines.cluster.actor_pool import Retries
from pipelines.cluster.monitor import MonitorClient, forward_logs
from pipelines.cluster.remote_errors import unwrapped
from pipelines.store.row_store import ClusterClient
from pipelines.store.stores import Stores
from pipelines.stream import blocks
from pipelines.stream.spec import StreamSpec


class _Actor:
    """The common part of the pool's actors: a batch builder that fetches its rows from the row stores.

    If cells are paths, Ray calls it with the next ticket while it builds one. That ticket's files are then fetched, and
    it waits for its turn on the one thread that builds.
    """

    def __init__(self, spec: StreamSpec, stores: Stores, monitor: Any) -> None:
        forward_logs(monitor)
        limit_library_threads(max(1, int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1))))
        self._splits, self._monitor, self._world_size = ray.get(spec.splits), monitor, spec.world_size
        client = partial(
            ClusterClient,
            self._splits,
            stores.by_node,
            stores.owners,
            splits_name=spec.splits.hex(),
            store_bytes=stores.limit_bytes,
        )
        self._ahead = FilesAhead(self._splits, client(), client()) if spec.names_files else None
        self._builder = self._ahead or BatchBuilder(self._splits, client())
        self._building, self._arrival = ThreadPoolExecutor(1), threading.Lock()
        self._retries = Retries(monitor, in_flight=spec.prefetch_tickets)
        gc.freeze()  # or the collector walks all of Ray and pandas several times a ticket
        monitor.note_pool.remote(ready=True)

    def __call__(self, block: pa.Table) -> Any:
        ticket = _read_ticket(block)
        if not self._ahead:
            return self._answer(ticket)
        with self._arrival:
            self._ahead.expect(ticket, self._world_size)
            answer = self._building.submit(self._answer, ticket)
        return answer.result()

    def _answer(self, ticket: Ticket) -> Any:
        raise NotImplementedError

    def _build(self, ticket: Ticket) -> list[BuiltBatch]:
        name = f"{self._splits[ticket.split].name.capitalize()} step {ticket.step}"
        with self._retries.attempt(ticket, name) as isolate_crashes:
            return self._builder.build(ticket, self._world_size, isolate_crashes=isolate_crashes)


def _read_ticket(block: pa.Table) -> Ticket:
    (fields,) = block.to_pylist()
    return Ticket(**fields)


def _as_column(value: Any) -> np.ndarray:
    """An entry of a batch as Ray Data takes it. A mapping, or a list of arrays, has no rows, and becomes a scalar."""
    if isinstance(value, list) and not any(map(is_array, value)):
        return objects(value)
    return array if isinstance(array := tensor_as_array(value), np.ndarray) else np.array(None)


class BuildTicket(_Actor):
    """The actor that feeds ranks: it packs each built ticket, or the error that building it raised, into one row."""

    # This process's CPU time when it last returned a block. What it spends until the next call is Ray storing that
    # block, and counts as the "transfer" stage.
    _returned_at: float | None = None

    def _answer(self, ticket: Ticket) -> pa.Table:
        began = time.process_time()
        result: list[BuiltBatch] | Exception
        try:
            with stage_clock.timing("augment"):
                result = self._build(ticket)
        except HeadraceError as error:
            result = unwrapped(error)
        except ray.exceptions.RayError:  # a store is gone, which a new stream will mend
            raise
        except Exception:
            result = RuntimeError(f"An actor failed on {ticket}:\n{traceback.format_exc()}")
        stage_seconds = stage_clock.collect() | {"transfer": began - (self._returned_at or began)}
        self._returned_at = time.process_time()
        return blocks.pack(ticket, result, stage_seconds)


class BuildSamples(_Actor):
    """The actor behind `pipe.dataset`: it returns a row for each sample, with a ticket's arrays padded to one shape."""

    def _answer(self, ticket: Ticket) -> Batch:
        steps = self._build(ticket)
        MonitorClient(self._monitor).count_bad_rows([bad_row for step in steps for bad_row in step.bad_rows])
        split, samples = self._splits[ticket.split], {}
        batch_size = len(steps[0].batch["valid"])
        for name in steps[0].batch:
            arrays = [_as_column(step.batch.get(name)) for step in steps]
            if any(array.shape[:1] != (batch_size,) for array in arrays):
                raise HeadraceError(
                    f"pipe.dataset needs a row of {name} for each sample. "
                    "Check map, collate, batch_steps and data.lists."
                )
            shape = np.max([array.shape for array in arrays], axis=0).tolist()
            flat = blocks.joined([grown(array, shape, name, split.padding) for array in arrays])
            samples[name] = flat.reshape(len(arrays) * shape[0], *shape[1:])
        return widened(samples, split.narrow)
