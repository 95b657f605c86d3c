"""Builds the splits of one phase from its opened tables: the rows, the order and the task of each."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from headrace.batching import trial
from headrace.batching.batch_mix import BatchMix
from headrace.batching.batch_steps import BatchSteps
from headrace.batching.by_source import BySource
from headrace.batching.lane_advice import warn_of_overlap
from headrace.batching.split import Split
from headrace.config.pipeline_settings import PipelineSettings
from headrace.errors import human_bytes
from headrace.lake import cache_size
from headrace.order.batcher import Batcher
from headrace.order.draws import derive
from headrace.pipeline import window_size
from headrace.pipeline.functions import sample_map
from headrace.pipeline.opened import Opened, check_steps
from headrace.pipeline.orders import training_batcher, validation_batcher
from headrace.pipeline.phase import Phase
from headrace.pipeline.table_orders import TableOrders
from headrace.samples.base import Samples
from headrace.samples.kept_columns import KeptColumns
from headrace.tables.indexed import Tables, join_sources
from headrace.tables.task_columns import columns_read, kept_fields

log = logging.getLogger("headrace")

_LARGE_GROUP_BYTES = 256 * 2**20
_LONG_GROUP_ROWS = 4_000_000


def build_splits(settings: PipelineSettings, opened: Opened, phase: Phase) -> list[Split]:
    """Builds the training split, then any validation split, under the settings that are in force in a phase."""
    (training, *validation), step = opened.splits(settings), phase.first_step
    # The rest of an epoch counts its positions from 0 again, and must not repeat what was drawn for those.
    seed = int(derive(settings.seed, "rest", step)[0]) >> 1 if phase.is_rest else settings.seed
    batcher = training_batcher(settings, training, phase, step)
    check_steps(batcher, is_rest=phase.is_rest)
    splits = [_split(settings, training, batcher, step, seed, training=True)]
    for own in validation:
        splits.append(
            _split(settings, own, validation_batcher(settings, own, step), step, settings.seed, training=False)
        )
    _check_sizes(settings, splits)
    return [replace(splits[0], measured=trial.cost_of_a_sample(splits[0], opened.storage)), *splits[1:]]


def _split(
    settings: PipelineSettings, each: TableOrders, batcher: Batcher, step: int, seed: int, *, training: bool
) -> Split:
    tables = each.tables
    (index,) = join_sources(settings, {key: Tables([own.index], [], []) for key, own in tables.items()}).indexes

    def joined(tasks: Sequence[Samples]) -> Samples:
        return BySource(dict(zip(tables, tasks, strict=True))) if settings.data.sources else tasks[0]

    samples = joined([own.task for own in tables.values()])
    read = {name for own in settings.each_table() for name in [*own.data.columns.values(), *columns_read(own).values()]}
    if index.is_prepared:  # then a row store must leave every column as it is
        read.update(index.schema.names)
    kept = KeptColumns(kept_fields(settings, index), settings.data, read)
    return Split(
        index=index,
        batcher=batcher,
        samples=samples,
        bucket_tasks=tuple(map(joined, zip(*(own.bucket_tasks for own in tables.values()), strict=True))),
        kept=kept,
        sample_map=sample_map(settings, samples, kept, training=training),
        batch_steps=BatchSteps(settings.batch_steps),
        training=training,
        max_bad_rows=settings.data.max_bad_rows,
        seed=seed,
        first_step=step,
        sources=tuple(settings.data.sources),
        mix=BatchMix(settings.batch_mix, seed) if settings.batch_mix.is_on and training else None,
    )


def _check_sizes(settings: PipelineSettings, splits: list[Split]) -> None:
    """Refuses a cache that is too small, and warns of very large row groups."""
    orders = [split.order for split in splits]
    warn_of_overlap(orders[0])
    if (limit := settings.cache.memory_bytes) != "auto" and not settings.ray.address:
        cache_size.check_limit(orders, limit, nodes=settings.shuffle.lanes)  # each may have a node of its own
    window_rows = settings.shuffle.window_rows or 0
    if (largest := max(order.group_bytes.max() for order in orders)) > _LARGE_GROUP_BYTES:
        log.warning(
            f"The largest row group holds {human_bytes(largest)} and is read whole, which takes about "
            f"{human_bytes(3 * largest)} of memory for a moment. Row groups of 16 to 128MiB read and mix better."
        )
    elif (longest := max(order.table.rows.max() for order in orders)) > max(_LONG_GROUP_ROWS, window_rows):
        log.warning(
            f"The longest row group has {longest:,} rows, more than shuffle.window_rows, and is shuffled whole. That "
            f"takes each worker about {human_bytes(window_size.ORDER_BYTES * longest)}. Write groups of a million "
            "rows or fewer."
        )
