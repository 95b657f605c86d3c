"""Describes a table in words, from its footers and its label column."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from headrace.batching.lane_advice import tables_read
from headrace.config.pipeline_settings import PipelineSettings, Snapshot
from headrace.config.shipped import defaults
from headrace.config.training_settings import RunSettings
from headrace.errors import HeadraceError, human_bytes, printable
from headrace.fields.added import task_class
from headrace.lake.column_mapping import DROPPED
from headrace.lake.index import Index
from headrace.lake.indexing import IndexedTable, index_table
from headrace.lake.labels import Label
from headrace.lake.schema import find_field, plain_type, type_name
from headrace.lake.selection import Selection
from headrace.lake.source import Source
from headrace.lake.storage import Storage
from headrace.order import mixing
from headrace.order.batcher import Batcher
from headrace.order.group_counts import NO_COUNTS
from headrace.pipeline import (
    accounts,
    describe_buckets,
    idle_settings,
    marked_sample,
    run_length,
    transform_costs,
    window_size,
)
from headrace.pipeline.indexing import as_prepared
from headrace.pipeline.opened import build_samples
from headrace.pipeline.orders import estimated_arrangement
from headrace.pipeline.pipeline import Pipeline, build_pipeline
from headrace.samples import classes as class_lists
from headrace.tables.field_classes import with_field_classes
from headrace.tables.indexed import Tables, check_splits, kept_apart, tables_of
from headrace.tables.prepared import stored_selections
from headrace.urls import redact_url

_LISTED_PARTITION_VALUES = 12
_LISTED_CLASSES = 30


def describe(settings: RunSettings) -> Iterator[str]:
    """Yields the lines of a report on the tables' files, columns, classes and shuffle.

    Sources are reported as the run would read them. A table that lacks the task's columns is described too,
    and the last lines say why it is not ready.
    """
    return map(printable, _report(settings))


def _report(settings: RunSettings) -> Iterator[str]:
    storage, each, problems = Storage(settings.storage, settings.cache), [], []
    for own in settings.each_table():
        results = [_index_present_columns(storage, selection) for selection in stored_selections(own)]
        each.append([table for table, _ in results])
        problems += [f"{key} is not a column. Name one of those above." for _, absent in results for key in absent]
    try:
        each = (
            each if problems else as_prepared(settings, storage, kept_apart(settings, storage, each), counts_all=True)
        )
    except HeadraceError as error:
        problems = [str(error)]
    for name, own, splits in zip(settings.data.sources or [""], settings.each_table(), each, strict=True):
        yield from _one_table(own, storage, splits, f" of source {name}" if name else "")
    if not problems:
        try:
            check_splits(settings, storage, each, trains=False)
            tables = tables_of(settings, each)
            if task_class(settings).packs_rows or settings.data.sources:
                yield from _run(settings, storage, tables)
            else:
                yield from _task(settings, storage, tables)
                if settings.plans or _sorts_rows(settings):
                    pipe = _without_snapshot(settings, tables)
                    yield from _steps(pipe) if _sorts_rows(settings) else ()
                    yield from _plan(pipe, settings)
        except HeadraceError as error:
            problems = [str(error)]
    for problem in dict.fromkeys(problems):
        yield from f"\nNot ready for task={settings.task.name}: {problem}".split("\n")


def _one_table(settings: PipelineSettings, storage: Storage, tables: list[IndexedTable], of: str) -> Iterator[str]:
    tables = class_lists.with_names(tables, settings.data.classes)
    classes = class_lists.list_classes(tables, settings.data.classes)
    if any(class_lists.unknown_labels(table, classes) for table in tables):  # the last lines say so
        classes = []
    for title, table in zip(("Training", "Validation"), tables, strict=False):
        yield f"{title} table{of}: {redact_url(table.index.root)}"
        yield from _files_and_rows(table)
        yield from _partitions(table)
        yield from _ignored_files(table)
        if table is tables[0]:
            yield from ["", "Columns:", *_columns(table)]
            if table.index.is_prepared:
                yield from ["", "Columns that are read after prepare:", *_prepared_columns(table.index)]
        yield ""
    if classes:
        yield from [*_classes(tables, classes), ""]
    if not task_class(settings).packs_rows and not of and not _sorts_rows(settings):
        order, size = estimated_arrangement(settings, tables[0].index).shuffled, settings.loader.batch_size
        batcher = Batcher(order, size, settings.loader.drop_last)
        yield f"Epoch: {batcher.steps_per_epoch:,} steps of {size:,}, {batcher.dropped_rows:,} tail rows dropped"
    yield from _shuffle(settings, storage, tables[0])
    yield from [""] if of else []


def _task(settings: PipelineSettings, storage: Storage, tables: Tables) -> Iterator[str]:
    """Raises what training would, and yields what the task's transforms cost."""
    idle_settings.check(settings, has_validation=len(tables.indexes) > 1)
    samples = build_samples(settings, storage, with_field_classes(settings, storage, tables))[0]
    facts = samples.facts()
    titled = {f"Classes of {name}": own for name, own in facts.get("field_classes", {}).items()}
    if not tables.classes and facts.get("classes") and facts["classes"] not in titled.values():
        titled = {"Classes": facts["classes"]} | titled
    for title, classes in titled.items():
        listed = _join_with_ellipsis(list(map(str, classes[:_LISTED_CLASSES])), len(classes))
        yield f"{title}: {len(classes):,} ({listed})"
    yield from transform_costs.lines(samples, Source(tables.indexes[0], storage), fast_path=settings.loader.fast_path)


def _without_snapshot(settings: RunSettings, tables: Tables) -> Pipeline:
    """The pipeline that training would have. Tokens may be counted, but no snapshot is built."""
    settings = settings.model_copy(update={"snapshot": Snapshot.model_validate(defaults()["snapshot"])})
    return build_pipeline(settings, epochs=settings.train.epochs, tables=replace(tables, indexed_tables=[]))


def _sorts_rows(settings: PipelineSettings) -> bool:
    return bool(settings.buckets.by or settings.text.bucket)


def _steps(pipe: Pipeline) -> Iterator[str]:
    batcher, width = pipe.split.batcher, pipe.split.order.sequence_length
    length = f" sequences of {width:,} tokens" if width else " on average" if pipe.settings.buckets.batch_size else ""
    dropped = "" if width or pipe.sources else f", {batcher.dropped_rows:,} tail rows dropped"
    yield f"Epoch: {batcher.steps_per_epoch:,} steps of {batcher.mean_batch_size:,}{length}{dropped}"
    yield from describe_buckets.lines(pipe.settings, pipe.storage, pipe.split)


def _plan(pipe: Pipeline, settings: RunSettings) -> Iterator[str]:
    total = run_length.total_steps(pipe.timeline, settings.train)
    for phase in pipe.timeline.phases:
        when = f"in epoch {phase.first_epoch:,}" if phase.first_step < total else f"after the run's {total:,} steps"
        yield from (f"From step {phase.first_step:,}, {when}: {change}" for change in phase.changes)


def _run(settings: RunSettings, storage: Storage, tables: Tables) -> Iterator[str]:
    """Raises what training would, and yields what its steps read."""
    pipe = _without_snapshot(settings, tables)
    split = pipe.split
    yield from _steps(pipe)
    if packing := accounts.of_packing(split):
        yield accounts.packing_line(packing)
    yield from _plan(pipe, settings)
    if settings.train.max_tokens:
        total = run_length.total_steps(pipe.timeline, settings.train)
        tokens, last = pipe.timeline.tokens_before(total), pipe.epoch_of(total)
        epochs = last + (total - pipe.first_step_of(last)) / pipe.steps_in(last)
        yield f"Run: {total:,} steps, {tokens:,} tokens, {epochs:,.3g} epochs"
    if split.sources:
        for step, shares in split.order.source_shares().items():
            named = zip(split.sources, shares, strict=True)
            yield f"Shares from step {step:,}: {', '.join(f'{name} {100 * share:.4g}%' for name, share in named)}"
        steps = run_length.stop_step(pipe.timeline, settings.train)
        yield f"In the {steps:,} steps of a run:"
        yield from (
            f"  {accounts.source_line(*source)}"
            for source in accounts.of_sources(pipe.at_step(steps).split, steps).items()
        )
    if split.index.is_tokenised:
        yield from marked_sample.lines(split, storage)


def _index_present_columns(storage: Storage, selection: Selection) -> tuple[IndexedTable, list[str]]:
    """Indexes a table without the required columns that it lacks. Those are returned too, as `setting=column`."""
    bare = index_table(storage, replace(selection, required={}, optional=(), label=None, weight=None, balance=False))
    present = {
        name: setting
        for name, setting in selection.required.items()
        if name in bare.listing.partitions or any(find_field(schema, name) for schema in bare.schemas.values())
    }
    absent = [f"{setting}={name}" for name, setting in selection.required.items() if name not in present]
    if absent:
        selection = replace(selection, weight=None, balance=False)
    label = selection.label if selection.label in present else None
    return index_table(storage, replace(selection, required=present, label=label)), absent


def _join_with_ellipsis(values: list[str], total: int) -> str:
    return ", ".join(values) + (", …" if total > len(values) else "")


def _files_and_rows(table: IndexedTable) -> Iterator[str]:
    index = table.index
    if index.table_version is not None:
        yield f"  Version: {index.table_version}"
    how = "deleted or filtered" if table.listing.log.deleted_rows else "filtered"
    left_out = f"{index.found_rows - index.num_rows:,} {how}"
    found = f" ({index.found_rows:,} found, {left_out})" if index.found_rows > index.num_rows else ""
    yield f"  Rows: {index.num_rows:,}{found}"
    pruned = f"; {index.pruned_files:,} more ruled out by their partition" if index.pruned_files else ""
    yield f"  Files: {len(index.files):,}, {human_bytes(sum(file.size for file in index.files))}{pruned}"
    rows, sizes = (np.percentile(index.column(name), [0, 50, 100], method="lower") for name in ("rows", "bytes"))
    row_counts = ", ".join(f"{count:,}" for count in rows)
    byte_counts = f"; {', '.join(map(human_bytes, sizes))} of the task's columns" if sizes[2] else ""
    yield f"  Row groups: {index.groups.num_rows:,}; least, median, most: {row_counts} rows{byte_counts}"


def _partitions(table: IndexedTable) -> Iterator[str]:
    is_data = [file.path not in table.listing.ignored for file in table.listing.files]
    for key, values in table.listing.partitions.items():
        distinct = values.filter(is_data).unique().sort()
        first = ["null" if value is None else str(value) for value in distinct[:_LISTED_PARTITION_VALUES].to_pylist()]
        listed = _join_with_ellipsis(first, len(distinct))
        yield f"  Partition {key} ({type_name(values.type)}), {len(distinct):,} value(s): {listed}"


def _ignored_files(table: IndexedTable) -> Iterator[str]:
    by_reason = defaultdict(list)
    for path, reason in sorted(table.listing.ignored.items()):
        by_reason[reason].append(path)
    for reason, paths in by_reason.items():
        yield f"  Ignored, {reason}: {len(paths):,} ({_join_with_ellipsis(paths[:3], len(paths))})"


def _columns(table: IndexedTable) -> Iterator[str]:
    types: dict[str, Counter[str]] = defaultdict(Counter)
    for schema in table.schemas.values():
        for field in (field for field in schema if not field.name.startswith(DROPPED)):
            types[field.name][type_name(plain_type(field.type))] += 1
    for name, kinds in types.items():
        partly = " (missing from some files)" if kinds.total() < len(table.schemas) else ""
        yield f"  {name}: {' or '.join(kinds)}{partly}"


def _prepared_columns(index: Index) -> Iterator[str]:
    for field in index.schema:
        yield f"  {field.name}: {type_name(field.type) if index.prepare.needs_column(field.name) else 'as it is made'}"


def _classes(tables: list[IndexedTable], classes: list[Label]) -> Iterator[str]:
    """Yields each class's row counts. Of many classes, only the largest and the smallest are listed."""
    counts = [_rows_by_class(table, classes) for table in tables]
    yield f"Classes: {len(classes):,} (rows in {' / '.join(['training', 'validation'][: len(counts)])})"
    listed = list(range(len(classes)))
    if len(classes) > _LISTED_CLASSES:
        by_size = np.argsort(-counts[0], kind="stable").tolist()
        listed = [*by_size[: _LISTED_CLASSES // 2], -1, *by_size[-_LISTED_CLASSES // 2 :]]  # -1 is the gap
    for number in listed:
        yield "  …" if number < 0 else f"  {classes[number]}: {' / '.join(f'{count[number]:,}' for count in counts)}"
    for table in tables:
        is_null = np.array([label is None for label in table.labels], bool)
        if nulls := int(table.label_counts.totals()[is_null].sum()):
            yield f"  {nulls:,} rows have no label: see data.max_bad_rows."


def _rows_by_class(table: IndexedTable, classes: list[Label]) -> np.ndarray:
    numbers = class_lists.ClassNumbers(class_lists.as_stored(classes, table.index.schema.field(table.label_column)))
    shifted = 1 + np.fromiter(map(numbers.of, table.labels), np.int64)  # rows without a label count at 0
    return np.bincount(shifted, table.label_counts.totals(), 1 + len(classes))[1:].astype(np.int64)


def _shuffle(settings: PipelineSettings, storage: Storage, table: IndexedTable) -> Iterator[str]:
    rows = estimated_arrangement(settings, table.index)
    counts = window_size.label_counts(settings, storage, table) if rows.shuffled.enabled else NO_COUNTS
    shuffle, advice = window_size.choose(settings, rows, counts)
    rows = estimated_arrangement(settings.model_copy(update={"shuffle": shuffle}), table.index)
    own, lanes = (orders := rows.rows())[0], rows.lanes
    if lanes > 1:
        read = tables_read(orders)
        yield f"Lanes: {lanes:,} of {own.num_samples:,} rows each, which together read {read:.2f}× the table"
    if not own.is_shuffled:
        yield "Shuffle: off"
        return
    whole = " in each lane" if lanes > 1 else " (a full shuffle)" if own.num_windows == 1 else ""
    yield f"Shuffle: {own.num_windows:,} window(s) of about {own.num_samples // own.num_windows:,} rows{whole}"
    if counts:
        mixed = mixing.measure(rows, counts)
        yield (
            f"Mixing: about {mixed.mean:.1f} distinct labels a batch ({mixed.last_window:.1f} at the epoch's end), "
            f"against {mixed.full_shuffle:.1f} under a full shuffle: {mixed.share:.0%}"
        )
        if lanes > 1:
            yield f"  One lane's part, which is what a rank's batch norm sees: {mixed.part_share:.0%}"
        if advice:
            yield f"  {advice}"
