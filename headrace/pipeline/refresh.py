"""Under `data.refresh`: finds the phase that begins with an epoch, from the tables as they are at its start.

A lone table simply changes there. A source has epochs of its own, and is usually in the middle of one. If rows were
only added, it finishes that epoch on the files that it began with, then gives the added rows, and then goes on with
all. So no row comes again before the others have come. Until then, the phase's index has several versions of it.
"""

import logging
from dataclasses import replace
from itertools import pairwise

from headrace.config.pipeline_settings import Data, PipelineSettings
from headrace.errors import HeadraceError
from headrace.lake.index import Index
from headrace.lake.indexing import IndexedTable
from headrace.lake.labels import Label
from headrace.lake.storage import Storage
from headrace.order.base import NEVER, Order, Progress, with_idle_lanes_settled
from headrace.order.lanes import FEWEST_LANE_SAMPLES
from headrace.pipeline.indexing import checked_splits
from headrace.pipeline.phase import Phase
from headrace.samples import classes
from headrace.tables.field_classes import with_field_classes
from headrace.tables.indexed import Tables, held_out_of_dropped, join_sources, newest, source_of

log = logging.getLogger("headrace")


def next_phase(
    settings: PipelineSettings, storage: Storage, tables: Tables, order: Order, epoch: int, step: int
) -> Phase | None:
    """The phase that begins at this epoch and step, or None if no table has changed since the last.

    `tables` and `order` are those of the last phase.
    """
    before, rows = newest(tables.indexes[0], settings.data), _newest_rows(settings, storage, tables)
    if all(map(_has_same_rows, before.tables, rows.tables)):
        return None
    log.info(f"The table has changed: from step {step:,}, {rows.num_rows:,} rows, not {before.num_rows:,}.")
    if not settings.data.sources:
        return Phase(rows, step, epoch)
    indexes, starts, read = dict[str, Index](), {}, {name: list[Index]() for name in rows.sources}
    for key, index in tables.indexes[0].sources.items():
        read[source_of(key, rows.sources)].append(index)
    for (name, index), lanes in zip(rows.sources.items(), zip(*order.progress(step), strict=True), strict=True):
        versions, places = _continued(
            dict(zip(lanes[0].first_epochs, read[name], strict=True)), with_idle_lanes_settled(lanes), index
        )
        indexes |= {name if first == max(versions) else f"{name}@{first}": own for first, own in versions.items()}
        starts[name] = [lane._replace(first_epochs=list(versions)) for lane in places]
    return Phase(Index.joined(indexes), step, epoch, starts)


def _continued(
    versions: dict[int, Index], lanes: list[Progress], rows: Index
) -> tuple[dict[int, Index], list[Progress]]:
    """Given a source's index from each of its epochs on, and where its lanes stand, returns both with the new rows."""
    last_epoch = max(versions)
    if not _has_same_rows(versions[last_epoch], rows):
        unbegun = max(lane.unbegun_epoch() for lane in lanes)
        is_between_epochs = unbegun >= last_epoch and all(lane.epoch == unbegun for lane in lanes)
        added = _added_rows(versions[last_epoch].narrowed(NEVER), rows)
        # Rows that have gone must not be read, and rows that are drawn by weight have no turn to wait for.
        if is_between_epochs or added is None or rows.weighting:
            return {unbegun: rows}, [lane._replace(epoch=unbegun, position=0, owed=()) for lane in lanes]
        fewest = FEWEST_LANE_SAMPLES * len(lanes) if len(lanes) > 1 else 1  # fewer wait for the next epoch
        following = [added, rows] if added.num_rows >= fewest else [rows]
        versions = versions | dict(enumerate(following, max(unbegun, last_epoch)))
    earliest = min(lane.epoch for lane in lanes)
    return {first: versions[first] for first, end in pairwise([*versions, NEVER]) if end > earliest}, lanes


def _identities(index: Index) -> list[object]:
    files = [index.files[file] for file in index.column("file")]
    return list(zip(files, index.column("number").tolist(), index.groups["mask"].to_pylist(), strict=True))


def _has_same_rows(before: Index, now: Index) -> bool:
    """A table that has only lost the rows that are left out anyway is unchanged, so its rows keep their ids."""
    if before.left_out and before is not now:
        return _identities(before.narrowed(NEVER)) == _identities(now)
    return before.fingerprint() == now.fingerprint()


def _added_rows(before: Index, now: Index) -> Index | None:
    """The row groups that have been added to a table, or None if it has changed in another way too."""
    old, new = set(_identities(before)), _identities(now)
    return replace(now, groups=now.groups.filter([group not in old for group in new])) if old <= set(new) else None


def _newest_rows(settings: PipelineSettings, storage: Storage, began_with: Tables) -> Index:
    """Indexes the training rows as they are now."""
    before, sources = began_with.by_source(), settings.data.sources
    given = settings.changed({"data.sources": {name: own for name, own in sources.items() if not own.is_dropped}})
    each = checked_splits(given, storage, trains=True, held_out=held_out_of_dropped(settings, before))
    tables = {name: Tables(before[name].indexes[:1], began_with.classes, []) for name in sources}
    for name, own, (training, *_) in zip(given.data.sources or [""], given.each_table(), each, strict=True):
        tables[name] = Tables([_checked(training, own.data, before[name])], began_with.classes, [])
    rows, classes = join_sources(settings, tables).indexes[0], began_with.field_classes
    with_field_classes(settings, storage, Tables([rows, *began_with.indexes[1:]], [], [], classes))  # refuses new ones
    return rows


def _checked(table: IndexedTable, data: Data, began_with: Tables) -> Index:
    """Raises if a table has a new class, or may hold validation rows."""
    if data.val_fraction and not data.val_key:
        held_out = began_with.indexes[1]
        if gone := {held_out.files[file] for file in held_out.column("file")} - set(table.listing.files):
            raise HeadraceError(
                f"data.refresh found that {min(gone).path} has been rewritten or removed. data.val_fraction chooses "
                "rows by their place in their file, so validation rows could now be trained on. Start a new run with "
                "data.val_key."
            )
    return with_known_classes(table, data, began_with.classes, "data.refresh found")


def with_known_classes(table: IndexedTable, data: Data, known: list[Label], cause: str) -> Index:
    """The index of a table that joins a run. Raises if it has a new class, for which a model has no output."""
    (table,) = classes.with_names([table], data.classes or known)
    if new := classes.unknown_labels(table, known):
        raise HeadraceError(f"{cause} the new label {new[0]}, but a run keeps its classes. Start a new run.")
    return table.index
