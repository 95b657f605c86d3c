"""Indexes the training and validation tables that the settings name."""

import dataclasses
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import pyarrow as pa

from headrace.config.pipeline_settings import Data, PipelineSettings, SomeSettings
from headrace.errors import HeadraceError
from headrace.fields import added
from headrace.fields.added import task_class
from headrace.lake.changes import check_unchanged
from headrace.lake.filters import Filter
from headrace.lake.index import Index
from headrace.lake.indexing import IndexedTable, index_table
from headrace.lake.labels import Label
from headrace.lake.listing import Listings
from headrace.lake.marks import marked_as
from headrace.lake.overlap import KeptRows, shared_rows
from headrace.lake.schema import unify
from headrace.lake.storage import Storage
from headrace.lake.threads import in_parallel
from headrace.samples import classes as class_lists
from headrace.tables.held_out import refuse_mixed_splits, without_validation_rows
from headrace.tables.prepared import prepared_as_saved, stored_selections, witnessed
from headrace.tables.task_columns import kept_fields, selections
from headrace.urls import scheme

Splits = list[IndexedTable]  # of one table: training, then validation if there is any
Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Tables:
    """The indexed splits: training, then validation if there is any. A run saves the indexes and the classes."""

    indexes: list[Index]
    classes: list[Label]
    # All that indexing learned of the training rows, source by source. It is empty when loaded from a run.
    indexed_tables: list[IndexedTable]
    # The classes of the fields that have their own, by name, and what each index holds for them. A run saves the first.
    field_classes: Mapping[str, list[Label]] = dataclasses.field(default_factory=dict)
    stored_field_classes: Mapping[str, Mapping[Index, list[Label]]] = dataclasses.field(default_factory=dict)

    def fingerprints(self) -> list[str]:
        return [index.fingerprint() for index in self.indexes]

    def by_source(self) -> dict[str, "Tables"]:
        """The splits of each source. A lone table has the name ""."""
        return {
            name: replace(
                self,
                indexes=[index.sources[name] for index in self.indexes if name in index.sources],
                indexed_tables=self.indexed_tables[offset : offset + 1],
            )
            for offset, name in enumerate(self.indexes[0].sources)
        } or {"": self}


def source_of(key: str, names: Container[str]) -> str:
    """The source behind a key of a joined index. `data.refresh` keeps older versions of `web` as `web@0`, and so on."""
    return key if key in names else key.rpartition("@")[0]


def newest(index: Index, data: Data) -> Index:
    """The index without the older versions of its sources."""
    sources = {key: own for key, own in index.sources.items() if key in data.sources}
    return index if len(sources) == len(index.sources) else Index.joined(sources)


def each_source(settings: SomeSettings, tables: Tables) -> dict[str, tuple[SomeSettings, Tables]]:
    """The settings and splits of each table in a joined index, by its key. A lone table has the key ""."""
    own = settings.by_source() or {"": settings}
    return {key: (own[source_of(key, own)], splits) for key, splits in tables.by_source().items()}


def held_out_of_dropped(settings: PipelineSettings, each: Mapping[str, Tables]) -> list[Index]:
    """The validation rows of the sources that a run has dropped. It still scores them, so none may be trained on."""
    return [index for name, own in settings.data.sources.items() if own.is_dropped for index in each[name].indexes[1:]]


def index_splits(settings: PipelineSettings, storage: Storage, held_out: Sequence[Index] = ()) -> list[Splits]:
    """Indexes each split of each table as it is stored. `held_out` has further validation rows."""
    listings, wanted = Listings(storage), list(map(stored_selections, settings.each_table()))
    each = _for_each_source(settings, lambda splits: [index_table(storage, own, listings) for own in splits], wanted)
    return kept_apart(settings, storage, each, held_out)


def _for_each_source(
    settings: PipelineSettings, function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Small sources on an object store spend their time waiting for a few requests each, so they take threads.

    Fewer sources are taken in turn, since each may be large, and has threads of its own for its files.
    """
    paths = [own.path if isinstance(own.path, str) else own.path[0] for own in settings.data.sources.values()]
    if sum(scheme(path) != "file" for path in paths) <= (threads := settings.storage.threads_to_feed()):
        return list(map(function, items))
    return in_parallel(threads, function, items)


def kept_apart(
    settings: PipelineSettings, storage: Storage, each: list[Splits], further: Sequence[Index] = ()
) -> list[Splits]:
    """Takes the validation rows of every table, and any `further` ones, out of the training rows of every table."""
    result, held_out = [], KeptRows([*(table.index for splits in each for table in splits[1:]), *further])
    for own, (training, *validation) in zip(settings.each_table(), each, strict=True):
        # A table's own share of `data.val_fraction` is apart already, and may be too large to compare.
        apart = validation[0].index if own.data.val_fraction and validation else None
        shared = held_out.shared_with(training.index, apart)
        result.append([without_validation_rows(storage, training, shared), *validation])
    return result


def check_splits(settings: PipelineSettings, storage: Storage, each: list[Splits], *, trains: bool) -> None:
    for own, splits in zip(settings.each_table(), each, strict=True):
        kept = [{field.name for field in kept_fields(own, table.index)} for table in splits]
        if uneven := sorted(kept[0] ^ kept[-1]):
            raise HeadraceError(
                f"data.keep matches {uneven[0]} in only one of data.path and data.val_path. Narrow its patterns."
            )
        if trains or settings.shuffle.enabled:
            refuse_mixed_splits(storage, splits[0], own.data)


def tables_of(settings: PipelineSettings, each: list[Splits]) -> Tables:
    """Settles the classes of all the indexed splits, and joins the tables if they are sources."""
    named = iter(class_lists.with_names([table for splits in each for table in splits], settings.data.classes))
    each = [[next(named) for _ in splits] for splits in each]
    training, validation = [splits[0] for splits in each], [splits[1] for splits in each if len(splits) > 1]
    classes = class_lists.list_classes(training + validation, settings.data.classes)
    if not settings.data.classes and not task_class(settings).labels_may_be_flags:
        class_lists.refuse_missing_numbers(classes)
    setting = added.column_settings(task_class(settings), settings.data).get("label", "data.columns.label")
    class_lists.check(settings.data, training, validation, classes, setting)
    tables = [Tables([table.index for table in splits], classes, splits[:1]) for splits in each]
    return join_sources(settings, dict(zip(settings.data.sources or [""], tables, strict=True)))


def join_sources(settings: PipelineSettings, sources: Mapping[str, Tables]) -> Tables:
    """Joins the tables of `data.sources`, split by split. It is the reverse of `Tables.by_source`."""
    if "" in sources:  # a lone table
        return sources[""]
    each = list(sources.values())
    splits = [{name: own.indexes[n] for name, own in sources.items() if len(own.indexes) > n} for n in range(2)]
    indexes = [Index.joined(_with_like_kept_columns(settings, split)) for split in splits if split]
    indexed = [table for own in each for table in own.indexed_tables]
    return Tables(indexes, each[0].classes, indexed, each[0].field_classes)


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
        field = marked_as(field, dict(zip(kept, own, strict=True)))
        fields[name] = field.with_nullable(any(field.nullable for field in own))

    def retyped(index: Index) -> Index:
        schema = pa.schema([fields.get(field.name, field) for field in index.schema])
        if index.is_prepared:
            return replace(index, schema=schema)
        partitions = {key: values.cast(schema.field(key).type) for key, values in index.partitions.items()}
        return replace(index, schema=schema, partitions=partitions)

    return {name: retyped(index) for name, index in sources.items()}


def still_valid(saved: Tables, settings: PipelineSettings, storage: Storage, *, step: int | None = None) -> Tables:
    """Returns a run's saved tables, after checking that their files are unchanged.

    Given the `step` from which training goes on, it leaves out the training rows that a table has deleted since.
    """
    listings, each = Listings(storage), each_source(settings, saved)
    stored = _for_each_source(settings, lambda own: _unchanged(*own, storage, listings, step), list(each.values()))
    checked = {key: _as_saved(*each[key], storage, own) for key, own in zip(each, stored, strict=True)}
    return join_sources(settings, checked)


def _unchanged(
    settings: PipelineSettings, saved: Tables, storage: Storage, listings: Listings, step: int | None
) -> list[Index]:
    """One table's splits as they are stored."""
    indexes, checked_paths = list[Index](), set()
    for index, selection in zip(saved.indexes, selections(settings), strict=False):
        tell = selection.path not in checked_paths and not settings.data.refresh  # both splits may be one table's
        trained_from = None if indexes else step
        if not indexes:
            selection = replace(selection, filter=_training_filter(settings.data) or selection.filter)
        indexes.append(
            check_unchanged(
                storage,
                index.as_stored,
                selection,
                tell_of_new_files=tell,
                trained_from=trained_from,
                listings=listings,
            )
        )
        checked_paths.add(selection.path)
    return indexes


def _training_filter(data: Data) -> Filter | None:
    """The one condition that a training row meets, if `val_filter` takes rows from the same table."""
    if not data.val_filter or data.val_path not in (None, data.path):
        return None
    return Filter(f"({data.filter or 'TRUE'}) AND (({data.val_filter}) IS NOT TRUE)", data.setting("val_filter"))


def _as_saved(settings: PipelineSettings, saved: Tables, storage: Storage, stored: list[Index]) -> Tables:
    """Those splits with their `prepare`, which is tried in a forked child."""
    prepared = zip(stored, saved.indexes, selections(settings), strict=False)
    indexes = [prepared_as_saved(own, index, settings, selection) for own, index, selection in prepared]
    indexes = [
        replace(own, prepare=witnessed(own.prepare, own.readable(), storage)) if own.is_prepared else own
        for own in indexes
    ]
    if not settings.data.val_fraction and (shared := shared_rows(indexes[0], indexes[1:])):
        raise HeadraceError(
            f"Cannot resume: it trains on {sum(map(len, shared.values())):,} of its validation rows, so its scores are "
            "too good. Start a new run, which leaves them out."
        )
    return replace(saved, indexes=indexes)
