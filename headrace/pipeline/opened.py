"""Opens a pipeline's indexed tables for reading: finds any snapshot, builds the task, and chooses the window."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from hashlib import sha256
from typing import Any, Generic

import numpy as np
import pyarrow as pa

from headrace.config.pipeline_settings import PipelineSettings, SomeSettings
from headrace.config.targets import instantiate
from headrace.errors import HeadraceError
from headrace.fields.added import task_class
from headrace.kernel import library
from headrace.lake.index import Index
from headrace.lake.source import Source
from headrace.lake.storage import Storage
from headrace.order.batcher import Batcher
from headrace.pipeline import idle_settings, window_size
from headrace.pipeline.lengths import with_lengths
from headrace.pipeline.row_buckets import RowKeys, bucket_numbers, row_keys, with_values
from headrace.pipeline.table_orders import Table, TableOrders
from headrace.samples.base import Context, OwnClasses, Samples
from headrace.snapshot.build import snapshot_tables
from headrace.snapshot.parts import SOURCE_ROW
from headrace.tables.bucket_keys import bucket_measure, has_buckets
from headrace.tables.field_classes import with_field_classes
from headrace.tables.indexed import Tables, each_source, source_of
from headrace.tables.task_columns import stored_classes

Read = dict[str, tuple[Tables, list[Samples]]]  # by key: a table's splits as they are read, with the task of each


class Opened(Generic[SomeSettings]):
    """The tables of one or more phases. Those may differ in `image_size` and `text.max_length`, and so in their tasks.

    `settings` has what was chosen for the shuffle's window. Tables that a run has saved get no new one.
    """

    def __init__(self, settings: SomeSettings, storage: Storage, tables: Tables) -> None:
        library.say_if_missing()
        for key in ("data.keep", "text.bucket", "buckets.by"):
            if task_class(settings).packs_rows and settings.value_of(key):
                raise HeadraceError(
                    f"task={settings.task.name} packs rows together, so {key} cannot act. Leave it out."
                )
        idle_settings.check(settings, has_validation=len(tables.indexes) > 1)
        # A task looks at some rows as it opens. A snapshot is named by all of them.
        self._whole = tables if settings.snapshot.enabled else _readable(tables)
        self._whole = with_field_classes(settings, storage, self._whole)
        self.storage, self.tables, self.settings = storage, tables, settings
        self._splits: dict[object, list[TableOrders]] = {}
        has_sizes = "image_size" in settings.plans or settings.buckets.image_size
        if settings.snapshot.enabled and settings.snapshot.is_auto("size") and has_sizes:
            snapshot = settings.snapshot.with_chosen(size=self.snapshot_size_for(settings))
            self.settings = settings = settings.model_copy(update={"snapshot": snapshot})
        read = self._read(settings)
        for key, (own, _) in each_source(settings, tables).items() if tables.indexed_tables else ():
            own = own.model_copy(update={"shuffle": settings.shuffle})  # as far as earlier sources have enlarged it
            shuffle = window_size.shuffle_that_mixes(own, storage, read[key][0].indexed_tables[0])
            self.settings = settings = settings.model_copy(update={"shuffle": shuffle})
        self._buckets: dict[tuple[str, int], np.ndarray] = {}  # of each row, by table and split
        if has_buckets(settings):
            keys = self._row_keys(settings, read)
            self.settings = settings = with_values(settings, list(keys.values()))
            self._buckets = {
                name: bucket_numbers(settings, own, read[name[0]][0].indexes[0].root) for name, own in keys.items()
            }
        self._roots = {key: own.indexes[0].root for key, (own, _) in read.items()}
        self._splits[_sizes(settings)] = self._as_splits(settings, read)

    def splits(self, now: PipelineSettings) -> list[TableOrders]:
        """The training tables, then any validation tables, with the tasks for the sizes in `now`."""
        if _sizes(now) not in self._splits:
            settings = now.changed({"data": self.settings.data, "buckets.values": self.settings.buckets.values})
            read = self._read(settings)
            if any(own.indexes[0].root != self._roots[key] for key, (own, _) in read.items()):
                raise HeadraceError(
                    "text.max_length cannot change with snapshot.enabled=true, since this task's snapshot holds its "
                    "texts cut to one length. Keep that, or start a run without the snapshot."
                )
            self._splits[_sizes(now)] = self._as_splits(settings, read)
        return self._splits[_sizes(now)]

    def orders(self, now: PipelineSettings) -> TableOrders:
        return self.splits(now)[0]

    def task_recipe(self, now: PipelineSettings) -> dict[str, Any]:
        """The first source's, and the entries that only another has."""
        tables = reversed(list(self.orders(now).tables.values()))
        return {key: value for table in tables for key, value in table.task.recipe().items()}

    def values_of(self, key: str, now: PipelineSettings) -> list[Any]:
        """What each of the task's fields has made of a setting."""
        return [value for name, value in self.task_recipe(now).items() if name.partition(" of ")[0] == key]

    def snapshot_size_for(self, settings: PipelineSettings) -> int | None:
        """What `snapshot.size=auto` would be for the largest of the planned images, since one snapshot serves all."""
        plan = settings.plans.get("image_size") or {0: settings.image_size}
        largest = settings.at(max(plan, key=lambda step: np.max(plan[step])))
        own, tables = next(iter(each_source(largest, self._whole).values()))
        each = [build_samples(own, self.storage, tables, image_size=size) for size in (None, *own.buckets.image_sides)]
        return max(filter(None, (samples[0].recipe().get("snapshot.size") for samples in each)), default=None)

    def _read(self, settings: PipelineSettings) -> Read:
        read: Read = {}
        for key, (own, source) in reversed(each_source(settings, self._whole).items()):  # from the newest versions
            newest, tasks = read.get(source_of(key, settings.data.sources), (None, []))
            # A task judges its table by shares of its rows, and a version may hold only the few that were added.
            is_alike = newest and newest.indexes[0].schema == source.indexes[0].schema and not settings.snapshot.enabled
            read[key] = (source, tasks) if is_alike else _as_read(own, self.storage, source)
        return read

    def _row_keys(self, settings: PipelineSettings, read: Read) -> dict[tuple[str, int], RowKeys]:
        """By table and split. They come from the user's own rows, since a snapshot has resized or cut those."""
        plain = settings.changed({"snapshot.enabled": False})
        unstored = self._read(plain) if settings.snapshot.enabled else read
        keys = {}
        for key, own, split, index, task in self._each_split(plain, unstored):
            found = row_keys(own, self.storage, index, task)
            if settings.snapshot.enabled:
                found = found._replace(of_rows=found.of_rows[_former_ids(read[key][0].indexes[split], self.storage)])
            keys[key, split] = found
        return keys

    @cached_property
    def bucket_digests(self) -> dict[str, str]:
        """By table, a hash of its training rows' buckets, if a field measures those, as it may of files outside it."""
        tables = each_source(self.settings, self.tables) if self._buckets and bucket_measure(self.settings) else {}
        keys = [key for key, (_, own) in tables.items() if not own.indexes[0].vacuumed]
        return {key: sha256(self._buckets[key, 0].data).hexdigest()[:16] for key in keys}

    def _each_split(
        self, settings: PipelineSettings, read: Read
    ) -> Iterator[tuple[str, PipelineSettings, int, Index, Samples]]:
        """Yields each table's key and settings, and of each split its number, the index to read and the task."""
        for key, (own, source) in each_source(settings, self.tables).items():
            stored, tasks = read[key]
            indexes = stored.indexes if settings.snapshot.enabled else source.indexes
            for split, (index, task) in enumerate(zip(indexes, tasks, strict=False)):
                if index.is_prepared:
                    classes = stored_classes(own, self.tables.classes, index)
                    index = replace(index, prepare=replace(index.prepare, classes=classes))
                yield key, own, split, index, task

    def _as_splits(self, settings: PipelineSettings, read: Read) -> list[TableOrders]:
        splits, bucket_tasks = (dict[str, Table](), dict[str, Table]()), self._bucket_tasks(settings, read)
        for key, own, split, index, task in self._each_split(settings, read):
            needs_lengths = task.packs_rows or (task.is_bucketed and not split)
            splits[split][key] = Table(
                own,
                with_lengths(own, self.storage, index, task) if needs_lengths else index,
                task,
                is_outgoing=key not in (settings.data.sources or read),
                buckets=self._buckets.get((key, split)),
                bucket_tasks=[tasks[split] for tasks in bucket_tasks[key]],
            )
        return [TableOrders(self.storage, own, training=own is splits[0]) for own in splits if own]

    def _bucket_tasks(self, settings: PipelineSettings, read: Read) -> dict[str, list[list[Samples]]]:
        """By table, for each of `buckets.image_size`, the task of each split."""
        tasks, sizes = {}, settings.buckets.image_sides
        for key, (own, source) in each_source(settings, self._whole).items():
            stored = (_for_snapshot(own), self.storage, read[key][0], source)
            given = stored if settings.snapshot.enabled else (own, self.storage, source, None)
            by_size = {size: build_samples(*given, image_size=size) for size in dict.fromkeys(sizes)}
            if any(not samples[0].normalizations() for samples in by_size.values()):
                raise HeadraceError(
                    f"buckets.image_size cannot act, since task={own.task.name} decodes no images here."
                )
            tasks[key] = [by_size[size] for size in sizes]
        return tasks


def _sizes(settings: PipelineSettings) -> object:
    of_fields = (getattr(field, "max_length", None) for field in task_class(settings).fields.values())
    return settings.image_size, settings.text.max_length, *of_fields, *settings.buckets.image_sides


def _readable(tables: Tables) -> Tables:
    indexes = [index.readable() for index in tables.indexes]
    return tables if indexes == tables.indexes else replace(tables, indexes=indexes, stored_field_classes={})


def _as_read(settings: PipelineSettings, storage: Storage, tables: Tables) -> tuple[Tables, list[Samples]]:
    """One source's tables, or their snapshots, with the task of each."""
    samples = build_samples(settings, storage, tables)
    if not settings.snapshot.enabled:
        return tables, samples
    stored = snapshot_tables(settings, storage, tables, samples)
    samples = build_samples(_for_snapshot(settings), storage, stored, tables)
    indexes = [_without_rows_of(*pair, storage) for pair in zip(tables.indexes, stored.indexes, strict=True)]
    return replace(stored, indexes=indexes), samples


def _for_snapshot(settings: PipelineSettings) -> PipelineSettings:
    return settings.changed({"data.image_shape": None})  # a snapshot's images record their own


def _without_rows_of(source: Index, snapshot: Index, storage: Storage) -> Index:
    """The snapshot, leaving out what its source does. It may hold the rows in another order."""
    if not source.left_out:
        return snapshot
    return replace(snapshot, left_out=source.left_out.moved(_former_ids(snapshot, storage)))


def _former_ids(snapshot: Index, storage: Storage) -> np.ndarray:
    """The id that each row of a snapshot has in its source."""
    reader = Source(replace(snapshot, schema=pa.schema({SOURCE_ROW: pa.int64()})), storage)
    return np.concatenate([reader.read(group)[SOURCE_ROW].to_numpy() for group in range(len(snapshot.groups))])


def check_steps(batcher: Batcher, *, is_rest: bool = False) -> None:
    """Refuses an epoch without steps, and a bucket whose rows would never come."""
    for number, own in enumerate(() if is_rest else batcher.buckets):
        if own.num_samples and not own.steps_per_epoch:
            raise HeadraceError(
                f"Bucket {number} has {own.num_samples} row(s), which fill no batch of {own.batch_size}, so "
                "loader.drop_last=true would drop them in every epoch. Leave that out, or use fewer buckets."
            )
    if not batcher.steps_per_epoch:
        order = batcher.order
        size = f"{order.num_samples} rows"
        if order.sequence_length:
            size = f"{order.num_samples} sequences, which its {order.num_rows:,} rows fill"
        raise HeadraceError(
            f"loader.batch_size={batcher.batch_size} is more than the table's {size}. "
            "Lower it, or set loader.drop_last=false."
        )


def build_samples(
    settings: PipelineSettings,
    storage: Storage,
    tables: Tables,
    source: Tables | None = None,
    *,
    image_size: tuple[int, int] | None = None,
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
            image_size=image_size,
        )
        built.append(instantiate(settings.task.samples, "task.samples", context, factory=task_class(settings)))
    return built
