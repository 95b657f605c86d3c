"""Builds a pipeline's splits from its indexed tables: snapshot, plan, task."""

import logging
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from headrace.batching import trial
from headrace.batching.batch_mix import BatchMix
from headrace.batching.batch_steps import BatchSteps
from headrace.batching.by_source import BySource
from headrace.batching.lane_advice import warn_of_overlap
from headrace.batching.split import Split
from headrace.config.pipeline_settings import PipelineSettings
from headrace.config.targets import instantiate
from headrace.errors import HeadraceError, human_bytes
from headrace.kernel import library
from headrace.lake import cache_size
from headrace.lake.index import Index
from headrace.lake.indexing import IndexedTable
from headrace.lake.labels import Label
from headrace.lake.storage import Storage
from headrace.order import mixing
from headrace.order.base import BasePlan
from headrace.order.draws import derive
from headrace.order.interleave import Interleave
from headrace.order.lanes import Lanes
from headrace.order.plan import Plan
from headrace.order.sources import Chain, Mixture
from headrace.order.tickets import TRAINING
from headrace.pipeline import idle_settings, lengths
from headrace.samples.base import Context, Samples
from headrace.samples.classes import as_stored
from headrace.samples.kept_columns import KeptColumns
from headrace.samples.label_column import ClassNumbers
from headrace.samples.tables import Tables, join_sources, kept_fields, stored_classes
from headrace.snapshot.build import snapshot_tables

log = logging.getLogger("headrace")

_LARGE_GROUP_BYTES = 256 * 2**20
_LONG_GROUP_ROWS = 4_000_000
_ORDER_BYTES = 40  # for each row of a window, while it is being shuffled


@dataclass(frozen=True)
class _Part:
    """One split of one table."""

    index: Index
    plan: BasePlan
    samples: Samples


def build_splits(settings: PipelineSettings, storage: Storage, tables: Tables) -> list[Split]:
    """Builds the training split, then any validation split. If a snapshot is enabled and missing, it is built."""
    library.say_if_missing()
    idle_settings.check(settings, has_validation=len(tables.indexes) > 1)
    parts = _join_sources(settings, storage, tables) if settings.data.sources else _parts(settings, storage, tables)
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
    return [replace(splits[0], measured_bytes=trial.bytes_of_a_sample(splits[0], storage)), *splits[1:]]


def _parts(settings: PipelineSettings, storage: Storage, tables: Tables) -> list[_Part]:
    samples = build_samples(settings, storage, tables)
    if settings.snapshot.enabled:
        source, tables = tables, snapshot_tables(settings, storage, tables, samples)
        samples = build_samples(settings.as_stored_in_snapshot(), storage, tables, source)
    parts = []
    for number, (index, task) in enumerate(zip(tables.indexes, samples, strict=True)):
        plan = make_plan(settings, index, training=number == TRAINING)
        lanes = count_lanes(settings, plan) if number == TRAINING else 1
        can_judge = number == TRAINING and tables.indexed_tables
        if can_judge and (advice := mixing_advice(plan, tables.indexed_tables[0], tables.classes, lanes)):
            log.warning(advice)
        if lanes > 1:
            warn_of_overlap(plan, cut := Lanes.of(plan, lanes))
            parts.append(_Part(index, cut, task))
        else:
            arranged = lengths.arranged(settings, storage, index, plan, task, training=number == TRAINING)
            parts.append(_Part(*arranged, task))
    return parts


def _join_sources(settings: PipelineSettings, storage: Storage, tables: Tables) -> list[_Part]:
    """Training mixes the sources by weight, or else by size. Validation takes one after another."""
    each = {name: _parts(own, storage, tables.of_source(name)) for name, own in settings.by_source().items()}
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
            f"takes each worker about {human_bytes(_ORDER_BYTES * longest)}. Write groups of a million rows or fewer."
        )


def counts_by_class(found: IndexedTable, classes: list[Label]) -> mixing.GroupCounts:
    """Each row group's class numbers and their counts. Null labels are left out."""
    classes = as_stored(classes, found.index.schema.field(found.label_column))
    class_of_label = np.fromiter(map(ClassNumbers(classes).of, found.labels), np.int64)
    by_group = [(class_of_label[labels], counts) for labels, counts in found.label_counts]
    return [(numbers[numbers >= 0], counts[numbers >= 0]) for numbers, counts in by_group]


def mixing_advice(plan: Plan, found: IndexedTable, classes: list[Label], lanes: int = 1) -> str | None:
    """A warning that names better shuffle settings, if the plan's batches will hold too few distinct labels."""
    if not classes or not plan.shuffle or plan.num_windows == 1:
        return None
    counts = counts_by_class(found, classes)
    if (share := mixing.measure(plan, counts, lanes).share) >= mixing.GOOD:
        return None
    better = mixing.window_that_mixes(plan, counts, lanes)
    changes = []
    if better.window_rows != plan.window_rows:
        changes.append(f"shuffle.window_rows={better.window_rows}")
    if better.window_bytes != plan.window_bytes:
        changes.append(f"shuffle.window_bytes={human_bytes(better.window_bytes)}")
    return (
        f"Batches will mix poorly: they hold {share:.0%} as many distinct labels as under a full shuffle. "
        f"Set {' '.join(changes)}, or spread the rows once with snapshot.enabled=true snapshot.spread=true."
    )
