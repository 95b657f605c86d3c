"""The actors of the pool: a ticket comes in, a block goes out."""

import gc
import os
from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np
import pyarrow as pa
import ray

from pipelines.core.errors import HeadraceError
from pipelines.core.tickets import Ticket
from pipelines.core.tour import Tour
from pipelines.fill import Filler, Split, grown
from pipelines.streaming import blocks
from pipelines.streaming.monitor import count_faults, forward_logs
from pipelines.streaming.row_store import StoreClient
from pipelines.tasks.base import Batch


class _Actor:
    def __init__(self, splits: Sequence[Split], stores: Mapping[str, Any], monitor: Any, world_size: int) -> None:
        forward_logs(monitor)
        threads = max(1, int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1)))
        os.environ["OMP_NUM_THREADS"] = str(threads)  # for Torch, should a user's step import it
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        cv2.setNumThreads(threads if threads > 1 else 0)
        self._splits, self._monitor, self._world_size = splits, monitor, world_size
        self._filler = Filler(splits, StoreClient(Tour([split.plan for split in splits]), stores))
        gc.freeze()  # or the collector walks all of Ray and pandas several times a ticket


def _ticket(block: pa.Table) -> Ticket:
    (fields,) = block.to_pylist()
    return Ticket(**fields)


def _plain(error: HeadraceError) -> HeadraceError:
    """Without the tracebacks that Ray wraps around an error of a store."""
    return _plain(error.cause) if isinstance(error, ray.exceptions.RayTaskError) else error


class FillTicket(_Actor):
    """For ranks: a block is a packed ticket."""

    def __call__(self, block: pa.Table) -> pa.Table:
        ticket = _ticket(block)
        try:
            return blocks.pack(ticket, self._filler.fill(ticket, self._world_size))
        except HeadraceError as error:
            return blocks.pack(ticket, _plain(error))


class FillSamples(_Actor):
    """For `pipe.dataset`: a block has a row for each sample."""

    def __call__(self, block: pa.Table) -> Batch:
        ticket = _ticket(block)
        steps = self._filler.fill(ticket, self._world_size)
        count_faults(self._monitor, [fault for step in steps for fault in step.faults])
        padding, samples = self._splits[ticket.split].padding, {}
        for name in steps[0].batch:
            arrays = [step.batch[name] for step in steps]
            if any(len(array) != len(steps[0].batch["valid"]) for array in map(np.atleast_1d, arrays)):
                raise HeadraceError(f"pipe.dataset needs a row of {name} for each sample. Check task.samples.collate.")
            shape = np.max([array.shape for array in arrays], axis=0).tolist()
            flat = blocks.joined([grown(array, shape, name, padding) for array in arrays])
            samples[name] = flat.reshape(len(arrays) * shape[0], *shape[1:])
        return samples
