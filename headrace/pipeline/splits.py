"""Builds a pipeline's splits from its indexed tables: the snapshot, the task and the order of each."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from headrace.batching import trial
from headrace.batching.batch_mix import BatchMix
from headrace.batching.batch_steps import BatchSteps
from headrace.batching.by_source import BySource
from headrace.batching.lane_advice import warn_of_overlap
from headrace.batching.split import Split
from headrace.config.pipeline_settings import PipelineSettings, SomeSettings
from headrace.config.targets import instantiate
from headrace.errors import HeadraceError, human_bytes
from headrace.kernel import library
from headrace.lake import cache_size
from headrace.lake.storage import Storage
from headrace.order.batcher import Batcher
from headrace.pipeline import idle_settings, window_size
from headrace.pipeline.functions import sample_map
from headrace.pipeline.lengths import with_lengths
from headrace.pipeline.orders import Table, training_batcher, validation_batcher
from headrace.pipeline.timeline import Phase
from headrace.samples.base import Context, OwnClasses, Samples
from headrace.samples.kept_columns import KeptColumns
from headrace.snapshot.build import snapshot_tables
from headrace.tables.field_classes import with_field_classes
from headrace.tables.indexed import Tables, each_source, join_sources, source_of
from headrace.tables.task_columns import columns_read, kept_fields, stored_classes, task_class
from headrace.text.sharing import loading_once

log = logging.getLogger("headrace")

_LARGE_GROUP_BYTES = 256 * 2**20
_LONG_GROUP_ROWS = 4_000_000


@loading_once()
def build_splits(
    settings: SomeSettings, storage: Storage, tables: Tables, phase: Phase | None = None
) -> tuple[SomeSettings, list[Split]]:
    """Builds the training split, then any validation split. If a snapshot is enabled and missing, it is built.

    The settings are returned with the shuffle window that was chosen. Tables that a run has saved get no new one.
    """
    library.say_if_missing()
    if task_class(settings).packs_rows and (settings.data.keep or settings.text.bucket):
        key = "data.keep" if settings.data.keep else "text.bucket"
        raise HeadraceError(f"task={settings.task.name} packs rows together, so {key} cannot act. Leave it out.")
    idle_settings.check(settings, has_validation=len(tables.indexes) > 1)
    tables = with_field_classes(settings, storage, tables)
    each, read = each_source(settings, tables), dict[str, tuple[Tables, list[Samples]]]()
    for key, (own, source) in reversed(each.items()):  # from each source's newest version to its oldest
        newest, tasks = read.get(source_of(key, settings.data.sources), (None, []))
        # A task judges its table by shares of its rows, and a version may hold only the few that were added.
        is_alike = newest and newest.indexes[0].schema == source.indexes[0].schema and not settings.snapshot.enabled
        read[key] = (source, tasks) if is_alike else _as_read(own, storage, source)
    for key, (own, _) in each.items() if tables.indexed_tables else ():
        own = own.model_copy(update={"shuffle": settings.shuffle})  # as far as earlier sources have enlarged it
        shuffle = window_size.shuffle_that_mixes(own, storage, read[key][0].indexed_tables[0])
        settings = settings.model_copy(update={"shuffle": shuffle})
    training, validation = dict[str, Table](), dict[str, Table]()
    for key, (own, _) in each_source(settings, tables).items():
        source, tasks = read[key]
        for split, index, task in zip((training, validation), source.indexes, tasks, strict=False):
            if index.is_prepared:
                classes = stored_classes(own, tables.classes, index)
                index = replace(index, prepare=replace(index.prepare, classes=classes))
            needs_lengths = task.packs_rows or (task.is_bucketed and split is training)
            index = with_lengths(own, storage, index, task) if needs_lengths else index
            split[key] = Table(own, index, task, is_outgoing=key not in (settings.data.sources or each))
    batcher = training_batcher(settings, storage, training, phase or Phase(tables.indexes[0]))
    splits = [_split(settings, training, batcher, training=True)]
    if validation:
        splits.append(_split(settings, validation, validation_batcher(settings, storage, validation), training=False))
    _check_sizes(settings, splits)
    return settings, [replace(splits[0], measured=trial.cost_of_a_sample(splits[0], storage)), *splits[1:]]


def _as_read(settings: PipelineSettings, storage: Storage, tables: Tables) -> tuple[Tables, list[Samples]]:
    """One source's tables, or their snapshots, with the task of each."""
    samples = build_samples(settings, storage, tables)
    if not settings.snapshot.enabled:
        return tables, samples
    stored = snapshot_tables(settings, storage, tables, samples)
    data = settings.data.model_copy(update={"image_shape": None})  # a snapshot's images record their own
    return stored, build_samples(settings.model_copy(update={"data": data}), storage, stored, tables)


def build_samples(
    settings: PipelineSettings, storage: Storage, tables: Tables, source: Tables | None = None
) -> list[Samples]:
    """Builds the task's data half for each split, training first. `source` is given if `tables` are its snapshot."""
    built, original = list[Samples](), source or tables
    for number, index in enumerate(tables.indexes):
        read, stored = original.indexes[number], original.stored_field_classes
        of_fields = {name: OwnClasses(own, stored[name][read]) for name, own in original.field_classes.items()}
        context = Context(
            settings=settings,
            index=index,
            storage=storage,
            classes=stored_classes(settings, tables.classes, read),
            field_classes=of_fields,
            training=built[0] if built else None,
            source=source.indexes[number] if source else None,
        )
        built.append(instantiate(settings.task.samples, "task.samples", context, factory=task_class(settings)))
    return built


def _split(settings: PipelineSettings, tables: Mapping[str, Table], batcher: Batcher, *, training: bool) -> Split:
    (index,) = join_sources(settings, {key: Tables([own.index], [], []) for key, own in tables.items()}).indexes
    samples = BySource({key: own.task for key, own in tables.items()}) if settings.data.sources else tables[""].task
    read = {name for own in settings.each_table() for name in [*own.data.columns.values(), *columns_read(own).values()]}
    if index.is_prepared:  # then a row store must leave every column as it is
        read.update(index.schema.names)
    kept = KeptColumns(kept_fields(settings, index), settings.data, read)
    return Split(
        index=index,
        batcher=batcher,
        samples=samples,
        kept=kept,
        sample_map=sample_map(settings, samples, kept, training=training),
        batch_steps=BatchSteps(settings.batch_steps),
        training=training,
        max_bad_rows=settings.data.max_bad_rows,
        seed=settings.seed,
        sources=tuple(settings.data.sources),
        mix=BatchMix(settings.batch_mix, settings.seed) if settings.batch_mix.is_on and training else None,
    )


def _check_sizes(settings: PipelineSettings, splits: list[Split]) -> None:
    """Refuses an epoch without steps or a cache that is too small, and warns of very large row groups."""
    orders = [split.order for split in splits]
    warn_of_overlap(orders[0])
    if not splits[0].batcher.steps_per_epoch:
        size = f"{orders[0].num_samples} rows"
        if orders[0].sequence_length:
            size = f"{orders[0].num_samples} sequences, which its {orders[0].num_rows:,} rows fill"
        raise HeadraceError(
            f"loader.batch_size={settings.loader.batch_size} is more than the table's {size}. "
            "Lower it, or set loader.drop_last=false."
        )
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
