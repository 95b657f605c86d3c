"""Applies changed filters and added sources to the tables that a run has saved."""

from dataclasses import replace

import numpy as np

from headrace.config.pipeline_settings import PipelineSettings
from headrace.errors import HeadraceError
from headrace.lake.index import Index
from headrace.lake.overlap import shared_rows
from headrace.lake.storage import Storage
from headrace.pipeline.indexing import as_prepared
from headrace.pipeline.refresh import with_known_classes
from headrace.tables.field_classes import with_field_classes
from headrace.tables.indexed import (
    Splits,
    Tables,
    check_splits,
    held_out_of_dropped,
    index_splits,
    join_sources,
    source_of,
)


def with_new_selections(settings: PipelineSettings, storage: Storage, tables: Tables, step: int) -> Tables:
    """The tables without the rows that their filters now refuse, from a step on, and then any sources that they lack.

    They keep their files. A new source takes those that it has now.
    """
    each = tables.by_source()
    fresh = _indexed_again(settings, storage, each)
    for key, saved in each.items():
        if (name := source_of(key, settings.data.sources or each)) in fresh:
            setting, pairs = (
                settings.data.of_source(name) if name else settings.data,
                zip(saved.indexes, fresh[name], strict=False),
            )
            checked = setting.setting("filter") if key == name else None  # an outgoing version lacks rows anyway
            each[key] = replace(saved, indexes=[_narrowed(index, now.index, step, checked) for index, now in pairs])
    for name in [name for name in fresh if name not in each]:
        own = settings.changed({"data.sources": {name: settings.data.sources[name]}})
        for validation in fresh[name][1:]:
            _refuse_trained_rows(name, validation.index, tables)
        (splits,) = as_prepared(own, storage, [fresh[name]])
        check_splits(own, storage, [splits], trains=True)
        cause = f"data.sources.{name} has"
        indexes = [with_known_classes(table, settings.data, tables.classes, cause) for table in splits]
        each[name] = replace(tables, indexes=indexes)
    joined = join_sources(settings, each)
    with_field_classes(settings, storage, replace(joined, indexes=[own.readable() for own in joined.indexes]))
    return joined


def _refuse_trained_rows(name: str, validation: Index, saved: Tables) -> None:
    """Raises if a new source's validation rows are among those that the run may have trained on."""
    for key, own in saved.by_source().items():
        if shared := shared_rows(validation, own.indexes[:1]):
            raise HeadraceError(
                f"data.sources.{name} would be validated on {sum(map(len, shared.values())):,} training rows of "
                f"data.sources.{key}, so its scores would be too good. Give it a val_path with other rows. Under "
                "data.val_fraction, you can also give it that source's path, and choose its rows with a filter."
            )


def _indexed_again(settings: PipelineSettings, storage: Storage, each: dict[str, Tables]) -> dict[str, Splits]:
    """Indexes the tables under the present filters. A saved one keeps its version, unless that is vacuumed."""

    def version(name: str, given: int | None) -> int | None:
        saved = each[name].indexes[0] if name in each else None
        return saved.table_version if saved and not saved.vacuumed else given

    given = {name: source for name, source in settings.data.sources.items() if not source.is_dropped}
    pinned = {name: own.model_copy(update={"version": version(name, own.version)}) for name, own in given.items()}
    changes = {"data.sources": pinned} if given else {"data.version": version("", settings.data.version)}
    splits = index_splits(settings.changed(changes), storage, held_out_of_dropped(settings, each))
    return dict(zip(given or [""], splits, strict=True))


def _narrowed(saved: Index, now: Index, step: int, setting: str | None) -> Index:
    """Leaves out the rows that `now` lacks. Given the filter's `setting`, it raises if `now` has any further row."""
    places, refused, gone = _groups_by_place(now), [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    listed, deleted = {file.path for file in now.files} | set(now.other_files), saved.left_out.deleted()
    for place, group in _groups_by_place(saved).items():
        numbers, row_ids = saved.row_numbers(group), saved.row_ids(group)
        is_wanted = ~saved.left_out.has(row_ids)
        if place[0] not in listed and is_wanted.any():
            raise HeadraceError(
                f"The new filter cannot be applied to {place[0]}, since the version of the table that had it has been "
                "vacuumed in part. Restore the filter, or start a new run."
            )
        passing = now.row_numbers(places.pop(place)) if place in places else numbers[:0]
        if setting and len(further := np.setdiff1d(passing, numbers[is_wanted | deleted.has(row_ids)])):
            raise _wider(setting, place[0], further[0])
        refused.append(row_ids[~np.isin(numbers, passing) & (place[0] in listed)])
        gone.append(row_ids[~is_wanted])
    known = {file.path for file in saved.files} | set(saved.other_files)
    for (path, _), group in places.items():
        if setting and path in known:
            raise _wider(setting, path, now.row_numbers(group)[0])
    # A row that has only moved to a new file was taken for deleted if this filter refuses it. Going back restores it.
    left_out = saved.left_out.rewound(step, keeps_deleted=False).with_rows(np.concatenate(refused), step, deleted=False)
    return replace(saved, left_out=left_out.with_rows(np.concatenate(gone), step, deleted=True))


def _groups_by_place(index: Index) -> dict[tuple[str, int], int]:
    paths = [index.files[file].path for file in index.column("file").tolist()]
    return {place: group for group, place in enumerate(zip(paths, index.column("number").tolist(), strict=True))}


def _wider(setting: str, path: str, row: int) -> HeadraceError:
    return HeadraceError(
        f"{setting} can only become narrower in a run, but it now passes row {row} of {path}, which was left out. Join "
        "the earlier filter to it with AND, or start a new run."
    )
