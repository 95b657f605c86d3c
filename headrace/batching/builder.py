"""Builds a ticket's batches. The same code runs in the workers and, for `pipe.batch`, in the caller's process."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from headrace.batching.bad_rows import BadRowRecord
from headrace.batching.finishing import finished
from headrace.batching.lengths import FetchedLengths
from headrace.batching.repeats import finished_with_repeats
from headrace.batching.row_samples import RowSamples
from headrace.batching.sample_map import BadRowInCollate
from headrace.batching.sequences import PackedSequences
from headrace.batching.split import Split
from headrace.batching.ticket_samples import SampleMaker
from headrace.errors import HeadraceError
from headrace.lake.cache_size import bytes_for_two_windows
from headrace.lake.group_cache import GroupCache
from headrace.lake.source import Source
from headrace.order.access_order import AccessOrder, GroupKey
from headrace.order.batcher import BucketSteps
from headrace.order.tickets import Ticket
from headrace.samples.base import Batch
from headrace.samples.rows import WHOLE, Fetch, Needed, Part, Rows, gather

_LEAST_AUTO_CACHE_BYTES = 2**30


class BuiltBatch(NamedTuple):
    """One rank's batch of one step."""

    batch: Batch
    bad_rows: list[BadRowRecord]  # those met in building it; they count towards the cap once it is consumed


class BatchBuilder:
    """Turns tickets into batches: picks the rows, gets them through `fetch`, and has the task make the samples."""

    def __init__(self, splits: Sequence[Split], fetch: Fetch) -> None:
        self._splits, self._access_order = splits, AccessOrder([split.batcher for split in splits])
        self._lengths = [FetchedLengths(fetch, number, split) for number, split in enumerate(splits)]
        self._fetch = fetch
        self._makers: dict[tuple[int, int | None], tuple[Split, SampleMaker]] = {}  # by split and bucket

    def _maker(self, number: int, bucket: int | None) -> tuple[Split, SampleMaker]:
        """The part of a split that has a bucket's steps, and what makes its samples."""

        def gather_own(row_ids: np.ndarray, positions: np.ndarray, *, epoch: int, **options: Any) -> Rows:
            positions = batcher.positions_of(bucket, epoch, positions)
            return gather(access_order, fetch, row_ids, positions, split=number, epoch=epoch, **options)

        access_order, fetch, batcher = self._access_order, self._fetch, self._splits[number].batcher
        if (number, bucket) not in self._makers:
            split = self._splits[number].of_bucket(bucket)
            kind = PackedSequences if split.order.sequence_length else RowSamples
            order = split.order.reading_lengths(self._lengths[number])
            self._makers[number, bucket] = split, kind(split, order, gather_own)
        return self._makers[number, bucket]

    def _build(self, ticket: Ticket, own: BucketSteps, world_size: int, isolate_crashes: bool) -> Iterator[BuiltBatch]:
        (split, maker), steps, rank = self._maker(ticket.split, own.bucket), len(own.places), ticket.rank
        epoch, positions = own.batcher.positions(step=own.step, steps=steps, rank=rank, world_size=world_size)
        make = partial(maker.make, epoch, isolate_crashes=isolate_crashes)
        samples = make(positions, steps=steps, size=own.batcher.rank_batch_size(world_size))
        if len(again := own.batcher.repeats(step=own.step + steps - 1, rank=rank, world_size=world_size)):
            batches = finished_with_repeats(split, samples, make(again, steps=1, size=len(again)), len(positions))
        else:
            batches = finished(split, samples)
        return map(BuiltBatch, batches, samples.bad_rows)

    def build(self, ticket: Ticket, world_size: int, *, isolate_crashes: bool = False) -> list[BuiltBatch]:
        """Builds a batch for each of the ticket's steps.

        A bad row is replaced in training, and becomes padding in validation. If `isolate_crashes` is set, the rows are
        first tried in a child process, and one that kills it is a bad row.
        """
        split = self._splits[ticket.split]
        split.batcher.check_step(ticket.step, ticket.rank, world_size)
        if any(table.lengths for table in split.index.tables):
            self._lengths[ticket.split].visit = self._access_order.visit_at(split=ticket.split, step=ticket.step)
        try:
            built: dict[int, BuiltBatch] = {}
            for own in split.batcher.by_bucket(ticket.step, ticket.steps):
                built.update(zip(own.places, self._build(ticket, own, world_size, isolate_crashes), strict=True))
            return [built[place] for place in range(ticket.steps)]
        except BadRowInCollate:
            if not split.sample_map or not split.sample_map.functions.collate or split.sample_map.tries_collate:
                raise
            splits = list(self._splits)
            splits[ticket.split] = replace(split, sample_map=split.sample_map.careful())
            return BatchBuilder(splits, self._fetch).build(ticket, world_size, isolate_crashes=isolate_crashes)
        except MemoryError:
            raise HeadraceError(
                f"Memory ran out in building step {ticket.step}. Lower data.max_pixels, loader.actors or "
                "cache.memory_bytes, or allow the process more."
            ) from None

    def stored_rows(self, ticket: Ticket, world_size: int) -> Iterator[Rows]:
        """Yields the rows that a ticket's samples are made of, if each is one row, in the order in which it builds."""
        self._lengths[ticket.split].visit = self._access_order.visit_at(split=ticket.split, step=ticket.step)
        for bucket, batcher, step, places in self._splits[ticket.split].batcher.by_bucket(ticket.step, ticket.steps):
            epoch, at = batcher.positions(step=step, steps=len(places), rank=ticket.rank, world_size=world_size)
            if len(at):
                yield self._maker(ticket.split, bucket)[1].stored_rows(epoch, at)


def builder_on_demand(split: Split, source: Source, cache_bytes: int | Literal["auto"]) -> BatchBuilder:
    """The builder behind `pipe.batch`, which reads in the caller's process, and only what it is asked for."""

    def load(key: GroupKey) -> tuple[pa.Table, int]:
        table = source.read_compact(key[1])
        return table, table.nbytes

    def fetch(wanted: Mapping[GroupKey, np.ndarray], visit: int, only: Needed = WHOLE) -> list[Part]:
        return list(zip(cache.get(list(wanted), visit=visit), wanted.values(), strict=True))

    limit = max(_LEAST_AUTO_CACHE_BYTES, bytes_for_two_windows([split.order])) if cache_bytes == "auto" else cache_bytes
    access_order = AccessOrder([split.batcher])
    cache = GroupCache(access_order, load, limit_bytes=limit, threads=source.storage.threads, read_ahead=0)
    return BatchBuilder([split], fetch)
