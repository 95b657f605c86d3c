"""Indexes the training and validation tables that the settings name."""

from dataclasses import dataclass, replace

import pyarrow as pa

from headrace.config.pipeline_settings import PipelineSettings
from headrace.config.targets import resolve
from headrace.errors import HeadraceError
from headrace.imports.aliases import formerly
from headrace.lake.changes import check_unchanged
from headrace.lake.filters import Filter
from headrace.lake.index import Index
from headrace.lake.indexing import IndexedTable, index_table
from headrace.lake.labels import Label
from headrace.lake.overlap import shared_rows
from headrace.lake.schema import expand_patterns, unify
from headrace.lake.selection import Selection
from headrace.lake.storage import Storage
from headrace.samples import classes as class_lists
from headrace.samples.base import Samples
from headrace.samples.held_out import refuse_mixed_splits, without_validation_rows
from headrace.samples.packed import PackedSamples


@formerly(surveys="indexed_tables")
@dataclass(frozen=True)
class Tables:
    """The indexed splits: training, then validation if there is any. A run saves the indexes and the classes."""

    indexes: list[Index]
    classes: list[Label]
    # All that indexing learned of each split, source by source. It is empty when loaded from a run.
    indexed_tables: list[IndexedTable]

    def of_source(self, name: str) -> "Tables":
        counts = {source: sum(source in index.sources for index in self.indexes) for source in self.indexes[0].sources}
        first = sum(list(counts.values())[: list(counts).index(name)])
        indexes = [index.sources[name] for index in self.indexes if name in index.sources]
        return Tables(indexes, self.classes, self.indexed_tables[first : first + len(indexes)])


def task_class(settings: PipelineSettings) -> type[Samples]:
    return resolve(settings.task.samples, "task.samples")


def joins_documents(settings: PipelineSettings) -> bool:
    """Whether the task lays its rows end to end, and cuts sequences from them."""
    task = task_class(settings)
    return issubclass(task, PackedSamples) and not task.keeps_rows_whole


def columns_read(settings: PipelineSettings) -> dict[str, str]:
    """The column of each role that the task or `sampling.balance` reads, in the order of the roles' names."""
    columns = task_class(settings).columns_read(settings.data.columns)
    if unnamed := [role for role, column in columns.items() if column is None]:
        raise HeadraceError(f"task={settings.task.name} needs +data.columns.{unnamed[0]}, the name of a column.")
    if settings.sampling.balance:
        columns["label"] = settings.data.columns["label"]
    return {role: str(columns[role]) for role in sorted(columns)}


def _own_arrays(settings: PipelineSettings) -> frozenset[str]:
    has_source = settings.data.is_a_source or bool(settings.data.sources)
    mixed = ["mix_label", "mix_weight"] * settings.batch_mix.is_on
    return frozenset({"row_id", "valid", *task_class(settings).padding, *["source"] * has_source, *mixed})


def kept_fields(settings: PipelineSettings, index: Index) -> list[pa.Field]:
    """The columns of `data.keep`, with its patterns expanded."""
    fields = {field.name: field for field in index.schema}
    return [fields[name] for name in expand_patterns(settings.data.keep, list(fields), _own_arrays(settings))]


def stored_classes(settings: PipelineSettings, classes: list[Label], index: Index) -> list[Label]:
    """What one table's label column holds for each class number."""
    column = columns_read(settings).get("label")
    return class_lists.as_stored(classes, index.schema.field(column)) if classes and column else classes


def selections(settings: PipelineSettings) -> list[Selection]:
    """Which rows and columns of one table to index: those of the training split, then of any validation split."""
    data, sampling, columns = settings.data, settings.sampling, columns_read(settings)
    assert data.path
    if taken := [name for name in data.keep if name in _own_arrays(settings)]:
        raise HeadraceError(f"data.keep names {taken[0]}, but a batch has a {taken[0]} of its own. Leave it out.")
    required = {column: data.setting(f"columns.{role}") for role, column in columns.items()}
    if sampling.balance and not task_class(settings).labels_are_classes:
        raise HeadraceError(f"task={settings.task.name} has no classes for sampling.balance. Use sampling.weight.")
    if sampling.balance and "label" not in task_class(settings).roles:
        required[columns["label"]] = "sampling.balance needs data.columns.label"
    common = Selection(
        path=data.path,
        path_setting=data.setting("path"),
        version=data.version,
        filter=Filter(data.filter, data.setting("filter")) if data.filter else None,
        required=required,
        optional=data.keep,
        if_present=task_class(settings).columns_if_present(data.columns),
        never_matched=_own_arrays(settings),
        label=columns.get("label") if task_class(settings).labels_are_classes else None,
        classes=data.classes,
        share_key=data.val_key,
        in_reading_order=not settings.shuffle.enabled,
    )
    training = replace(
        common,
        share=(data.val_fraction, 1),
        required={sampling.weight: "sampling.weight", **required} if sampling.weight else required,
        weight=sampling.weight,
        balance=sampling.balance,
    )
    if data.val_fraction:
        return [training, replace(common, share=(0, data.val_fraction))]
    if not data.val_path and not data.val_filter:
        return [training]
    validation = replace(
        common, filter=Filter(data.val_filter, data.setting("val_filter")) if data.val_filter else None
    )
    if data.val_path:
        validation = replace(validation, path=data.val_path, path_setting=data.setting("val_path"), version=None)
    return [training, validation]


def index_tables(settings: PipelineSettings, storage: Storage, *, trains: bool = False) -> Tables:
    """Indexes each split of each table, and checks them.

    A pipeline that shuffles is taken to be for training. One that does not may be for scoring, unless `trains` is set.
    """
    each = index_splits(settings, storage)
    check_splits(settings, storage, each, trains=trains)
    return tables_of(settings, each)


def index_splits(settings: PipelineSettings, storage: Storage) -> list[list[IndexedTable]]:
    """Indexes the splits of each table, training first."""
    each = [[index_table(storage, selection) for selection in selections(own)] for own in settings.each_table()]
    return kept_apart(settings, storage, each)


def kept_apart(
    settings: PipelineSettings, storage: Storage, each: list[list[IndexedTable]]
) -> list[list[IndexedTable]]:
    """Takes the validation rows of every table out of the training rows of every table."""
    result = []
    for own, (training, *validation) in zip(settings.each_table(), each, strict=True):
        # A table's own share of `data.val_fraction` is apart already, and may be too large to compare.
        others = [
            splits[1].index
            for splits in each
            if len(splits) > 1 and not (splits[0] is training and own.data.val_fraction)
        ]
        result.append([without_validation_rows(storage, training, selections(own)[0], others), *validation])
    return result


def check_splits(settings: PipelineSettings, storage: Storage, each: list[list[IndexedTable]], *, trains: bool) -> None:
    for own, splits in zip(settings.each_table(), each, strict=True):
        kept = [{field.name for field in kept_fields(own, table.index)} for table in splits]
        if uneven := sorted(kept[0] ^ kept[-1]):
            raise HeadraceError(
                f"data.keep matches {uneven[0]} in only one of data.path and data.val_path. Narrow its patterns."
            )
        if trains or settings.shuffle.enabled:
            refuse_mixed_splits(storage, splits[0], own.data)


def tables_of(settings: PipelineSettings, each: list[list[IndexedTable]]) -> Tables:
    """Settles the classes of all the indexed splits, and joins the tables if they are sources."""
    named = iter(class_lists.with_names([table for splits in each for table in splits], settings.data.classes))
    each = [[next(named) for _ in splits] for splits in each]
    training, validation = [splits[0] for splits in each], [splits[1] for splits in each if len(splits) > 1]
    classes = class_lists.list_classes(training + validation, settings.data.classes)
    if not settings.data.classes and not task_class(settings).labels_may_be_flags:
        class_lists.refuse_missing_numbers(classes)
    class_lists.check(settings.data, training, validation, classes)
    tables = [Tables([table.index for table in splits], classes, splits) for splits in each]
    return join_sources(settings, tables) if settings.data.sources else tables[0]


def join_sources(settings: PipelineSettings, each: list[Tables]) -> Tables:
    """Joins the tables of `data.sources`, split by split. It is the reverse of `Tables.of_source`."""
    sources = dict(zip(settings.data.sources, each, strict=True))
    splits = [{name: own.indexes[n] for name, own in sources.items() if len(own.indexes) > n} for n in range(2)]
    indexes = [Index.joined(_with_like_kept_columns(settings, split)) for split in splits if split]
    return Tables(indexes, each[0].classes, [table for own in each for table in own.indexed_tables])


def _with_like_kept_columns(settings: PipelineSettings, sources: dict[str, Index]) -> dict[str, Index]:
    """Gives each column of `data.keep` one type in all sources, since a batch has one array for it."""
    kept = {f"data.sources.{name}": pa.schema(kept_fields(settings, index)) for name, index in sources.items()}
    fields = {}
    for name in dict.fromkeys(name for schema in kept.values() for name in schema.names):
        if lacking := [source for source, schema in kept.items() if name not in schema.names]:
            raise HeadraceError(f"data.keep matches {name}, which {lacking[0]} lacks. Narrow its patterns.")
        own = [schema.field(name) for schema in kept.values()]
        field = own[0] if all(field.type == own[0].type for field in own) else unify(name, kept)
        assert field
        fields[name] = field.with_nullable(any(field.nullable for field in own))

    def retyped(index: Index) -> Index:
        schema = pa.schema([fields.get(field.name, field) for field in index.schema])
        partitions = {key: values.cast(schema.field(key).type) for key, values in index.partitions.items()}
        return replace(index, schema=schema, partitions=partitions)

    return {name: retyped(index) for name, index in sources.items()}


def still_valid(saved: Tables, settings: PipelineSettings, storage: Storage) -> Tables:
    """Returns a run's saved tables for a resume, after checking that their files are unchanged."""
    if settings.data.sources:
        each = [still_valid(saved.of_source(name), own, storage) for name, own in settings.by_source().items()]
        return join_sources(settings, each)
    indexes, checked_paths = list[Index](), set()
    for index, selection in zip(saved.indexes, selections(settings), strict=True):
        tell = selection.path not in checked_paths and not settings.data.refresh  # both splits may be one table's
        trains = not indexes and not settings.data.refresh  # which drops deleted rows at the next epoch
        indexes.append(check_unchanged(storage, index, selection, tell_of_new_files=tell, is_trained_on=trains))
        checked_paths.add(selection.path)
    if not settings.data.val_fraction and (shared := shared_rows(indexes[0], indexes[1:])):
        raise HeadraceError(
            f"Cannot resume: it trains on {sum(map(len, shared.values())):,} of its validation rows, so its scores are "
            "too good. Start a new run, which leaves them out."
        )
    return replace(saved, indexes=indexes)
