"""Builds a pipeline's splits from its indexed tables: snapshot, plan, task."""

import logging
from dataclasses import dataclass, replace
from typing import cast

from headrace.batching import trial
from headrace.batching.batch_mix import BatchMix
from headrace.batching.batch_steps import BatchSteps
from headrace.batching.by_source import BySource
from headrace.batching.lane_advice import warn_of_overlap
from headrace.batching.split import Split
from headrace.config.pipeline_settings import PipelineSettings, Shuffle, SomeSettings
from headrace.config.targets import instantiate
from headrace.errors import HeadraceError, human_bytes
from headrace.kernel import library
from headrace.lake import cache_size
from headrace.lake.index import Index
from headrace.lake.indexing import IndexedTable
from headrace.lake.storage import Storage
from headrace.order.base import BasePlan
from headrace.order.draws import derive
from headrace.order.interleave import Interleave
from headrace.order.lanes import Lanes
from headrace.order.plan import Plan
from headrace.order.sources import Chain, Mixture
from headrace.order.tickets import TRAINING
from headrace.pipeline import idle_settings, lengths, window_size
from headrace.samples.base import Context, Samples
from headrace.samples.kept_columns import KeptColumns
from headrace.samples.tables import Tables, join_sources
from headrace.samples.task_columns import kept_fields, stored_classes
from headrace.snapshot.build import snapshot_tables

log = logging.getLogger("headrace")

_LARGE_GROUP_BYTES = 256 * 2**20
_LONG_GROUP_ROWS = 4_000_000


@dataclass(frozen=True)
class _Part:
    """One split of one table."""

    index: Index
    plan: BasePlan
    samples: Samples


def build_splits(settings: SomeSettings, storage: Storage, tables: Tables) -> tuple[SomeSettings, list[Split]]:
    """Builds the training split, then any validation split. If a snapshot is enabled and missing, it is built.

    The settings are returned with the shuffle window that was chosen. Tables that a run has saved get no new one.
    """
    library.say_if_missing()
    idle_settings.check(settings, has_validation=len(tables.indexes) > 1)
    sources = [tables.of_source(name) for name in settings.data.sources] or [tables]
    read = [_as_read(own, storage, source) for own, source in zip(settings.each_table(), sources, strict=True)]
    for number, (own_tables, _) in enumerate(read if tables.indexed_tables else ()):
        shuffle = _mixing_shuffle(settings.each_table()[number], storage, own_tables.indexed_tables[0])
        settings = settings.model_copy(update={"shuffle": shuffle})
    each = [_parts(own, storage, *table) for own, table in zip(settings.each_table(), read, strict=True)]
    parts = _join_sources(settings, each) if settings.data.sources else each[0]
    splits = [
        Split(
            index=part.index,
            plan=part.plan,
            samples=part.samples,
            kept=KeptColumns(kept_fields(settings, part.index), settings.data),
            batch_steps=BatchSteps(settings.batch_steps),
            training=number == TRAINING,
            max_bad_rows=settings.data.max_bad_rows,
            seed=settings.seed,
            sources=tuple(settings.data.sources),
            mix=BatchMix(settings.batch_mix, settings.seed)
            if settings.batch_mix.is_on and number == TRAINING
            else None,
        )
        for number, part in enumerate(parts)
    ]
    _check_plans(settings, [split.plan for split in splits])
    return settings, [replace(splits[0], measured_bytes=trial.bytes_of_a_sample(splits[0], storage)), *splits[1:]]


def _as_read(settings: PipelineSettings, storage: Storage, tables: Tables) -> tuple[Tables, list[Samples]]:
    """One source's tables, or their snapshots, with the task of each."""
    samples = build_samples(settings, storage, tables)
    if not settings.snapshot.enabled:
        return tables, samples
    stored = snapshot_tables(settings, storage, tables, samples)
    return stored, build_samples(settings.as_stored_in_snapshot(), storage, stored, tables)


def _mixing_shuffle(settings: PipelineSettings, storage: Storage, table: IndexedTable) -> Shuffle:
    """The shuffle settings, with a window that mixes this training table."""
    plan = make_plan(settings, table.index, training=True)
    count_lanes(settings, plan)
    if not plan.shuffle or plan.num_windows == 1:
        return settings.shuffle
    window = window_size.choose(settings, plan, window_size.label_counts(settings, storage, table))
    if window.is_refused:
        raise HeadraceError(window.advice)
    if window.advice:
        log.warning(window.advice)
    return window.shuffle


def _parts(settings: PipelineSettings, storage: Storage, tables: Tables, samples: list[Samples]) -> list[_Part]:
    parts = []
    for number, (index, task) in enumerate(zip(tables.indexes, samples, strict=True)):
        plan = make_plan(settings, index, training=number == TRAINING)
        lanes = count_lanes(settings, plan) if number == TRAINING else 1
        if lanes > 1:
            warn_of_overlap(plan, cut := Lanes.of(plan, lanes))
            parts.append(_Part(index, cut, task))
        else:
            arranged = lengths.arranged(settings, storage, index, plan, task, training=number == TRAINING)
            parts.append(_Part(*arranged, task))
    return parts


def _join_sources(settings: PipelineSettings, parts: list[list[_Part]]) -> list[_Part]:
    """Training mixes the sources by weight, or else by size. Validation takes one after another."""
    each = dict(zip(settings.data.sources, parts, strict=True))
    read = join_sources(settings, [Tables([part.index for part in own], [], []) for own in each.values()])
    joined = []
    for number, index in enumerate(read.indexes):
        plans = [cast(Plan, each[name][number].plan) for name in index.sources]
        if number == TRAINING:
            sources = zip(settings.data.sources.values(), plans, strict=True)
            weights = [source.schedule or {0: plan.num_samples} for source, plan in sources]
            plan: BasePlan = Mixture.of(plans, interleave=Interleave(weights, settings.loader.batch_size))
        else:
            plan = Chain.of(plans)
        joined.append(_Part(index, plan, BySource({name: each[name][number].samples for name in index.sources})))
    return joined


def build_samples(
    settings: PipelineSettings, storage: Storage, tables: Tables, source: Tables | None = None
) -> list[Samples]:
    """Builds the task's data half for each split, training first. `source` is given if `tables` are its snapshot."""
    built: list[Samples] = []
    for number, index in enumerate(tables.indexes):
        context = Context(
            settings=settings,
            index=index,
            storage=storage,
            classes=stored_classes(settings, tables.classes, (source or tables).indexes[number]),
            training=built[0] if built else None,
            source=source.indexes[number] if source else None,
        )
        built.append(instantiate(settings.task.samples, "task.samples", context))
    return built


def make_plan(settings: PipelineSettings, index: Index, *, training: bool) -> Plan:
    """Builds a split's plan. Validation is read in order, keeps its last partial batch, and has fixed keys."""
    data, seed = settings.data, settings.seed
    if data.is_a_source:  # so that sources of one size do not share their order and their draws
        seed = int(derive(seed, data.setting("seed"))[0]) >> 1
    return Plan(
        group_rows=index.column("rows"),
        group_bytes=index.column("bytes"),
        group_strata=index.column("stratum"),
        seed=seed,
        shuffle=training and settings.shuffle.enabled,
        window_bytes=settings.shuffle.window_bytes,
        window_rows=settings.shuffle.window_rows,
        batch_size=settings.loader.batch_size,
        drop_last=training and settings.loader.drop_last,
        same_every_epoch=not training,
        weights=index.weights,
    )


def count_lanes(settings: PipelineSettings, plan: Plan) -> int:
    """`shuffle.lanes`. Raises unless the batch and the table can be cut into that many."""
    lanes = settings.shuffle.lanes
    if plan.batch_size % lanes:
        raise HeadraceError(f"loader.batch_size={plan.batch_size} does not divide into shuffle.lanes={lanes}.")
    if lanes > len(plan.group_rows):
        raise HeadraceError(f"shuffle.lanes={lanes} is more than the table's {len(plan.group_rows)} row group(s).")
    return lanes


def _check_plans(settings: PipelineSettings, plans: list[BasePlan]) -> None:
    """Refuses an epoch without steps or a cache that is too small, and warns of very large row groups."""
    if not plans[0].steps_per_epoch:
        size = f"{plans[0].num_samples} rows"
        if plans[0].sequence_length:
            size = f"{plans[0].num_samples} sequences, which its {plans[0].num_rows:,} rows fill"
        raise HeadraceError(
            f"loader.batch_size={settings.loader.batch_size} is more than the table's {size}. "
            "Lower it, or set loader.drop_last=false."
        )
    if (limit := settings.cache.memory_bytes) != "auto" and not settings.ray.address:
        cache_size.check_limit(plans, limit, nodes=settings.shuffle.lanes)  # each may have a node of its own
    window_rows = settings.shuffle.window_rows or 0
    if (largest := max(plan.group_bytes.max() for plan in plans)) > _LARGE_GROUP_BYTES:
        log.warning(
            f"The largest row group holds {human_bytes(largest)} and is read whole, which takes about "
            f"{human_bytes(3 * largest)} of memory for a moment. Row groups of 16 to 128MiB read and mix better."
        )
    elif (longest := max(plan.group_rows.max() for plan in plans)) > max(_LONG_GROUP_ROWS, window_rows):
        log.warning(
            f"The longest row group has {longest:,} rows, more than shuffle.window_rows, and is shuffled whole. That "
            f"takes each worker about {human_bytes(window_size.ORDER_BYTES * longest)}. Write groups of a million "
            "rows or fewer."
        )
