"""Settles the classes of the label fields that have their own, by the rules that hold for the role `label`."""

import json
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.config.pipeline_settings import PipelineSettings
from headrace.errors import HeadraceError, reworded
from headrace.fields import Field, FieldSamples
from headrace.fields.added import task_class
from headrace.fields.base import CLASSES
from headrace.lake.footers import Footers
from headrace.lake.index import Index
from headrace.lake.labels import Label, class_names, read_labels, with_class_names
from headrace.lake.parquet import ParquetFile
from headrace.lake.schema import CLASS_NAMES
from headrace.lake.source import Source
from headrace.lake.storage import Storage
from headrace.lake.streams import from_bytes, to_bytes
from headrace.lake.threads import in_parallel, joined_in_parallel
from headrace.samples import classes as class_lists
from headrace.samples.classes import LabelColumn
from headrace.tables.indexed import Tables, each_source

_VERSION = 1  # of what is cached; part of its key


def with_field_classes(settings: PipelineSettings, storage: Storage, tables: Tables) -> Tables:
    """The tables with their `field_classes`. Any that they have already, those of a run or a model, are kept to."""
    task, classes, stored = task_class(settings), {}, {}
    if tables.stored_field_classes or not issubclass(task, FieldSamples):
        return tables
    for name in task.with_own_classes:
        field, setting = task.fields[name], f"fields.{name}.classes"
        if not (listed := field.listed_classes) and name == task.main_field:
            listed, setting = settings.data.classes, CLASSES
        with reworded({CLASSES: setting}):
            classes[name], stored[name] = _settled(settings, storage, tables, field, listed)
    return replace(tables, field_classes=classes, stored_field_classes=stored)


def _settled(
    settings: PipelineSettings, storage: Storage, tables: Tables, field: Field, listed: tuple[Label, ...] | None
) -> tuple[list[Label], dict[Index, list[Label]]]:
    """The field's classes, and what each split of each table holds for them."""
    setting, kept = f"fields.{field.name}.{field.labels_in}", tables.field_classes.get(field.name)
    indexes, columns, is_training = [], [], []
    for own, source in each_source(settings, tables).values():
        column = getattr(field.with_columns(own.data.columns), field.labels_in)
        for number, index in enumerate(source.indexes):
            indexes.append(index)
            is_training.append(number == 0)
            columns.append(_label_column(storage, index, column, setting, listed or kept))
    columns = class_lists.with_names(columns, listed)
    classes = kept or class_lists.list_classes(columns, listed)
    if not kept:
        if not listed and not field.labels_may_be_flags:
            class_lists.refuse_missing_numbers(classes)
        training = [column for column, trains in zip(columns, is_training, strict=True) if trains]
        validation = [column for column, trains in zip(columns, is_training, strict=True) if not trains]
        class_lists.check(settings.data.changed({"classes": listed}), training, validation, classes, setting)
    elif not getattr(field, "flags", None):  # a model's flags have classes that are not their values
        _refuse_new_labels(columns, classes, setting)
    stored = [class_lists.as_stored(classes, column.index.schema[0]) for column in columns]
    return classes, dict(zip(indexes, stored, strict=True))


def _refuse_new_labels(columns: list[LabelColumn], classes: list[Label], setting: str) -> None:
    for column in columns:
        if new := class_lists.unknown_labels(column, classes):
            are_unnamed = isinstance(new[0], int) and isinstance(classes[0], str)
            hint = f" If the labels are numbers, give their names as {CLASSES}." if are_unnamed else ""
            raise HeadraceError(
                f"{setting}={column.label_column} has the new label {new[0]!r}, but a run and its model keep their "
                f"classes. Leave its rows out with a filter, or start a new run.{hint}"
            )


def _label_column(
    storage: Storage, index: Index, column: str, setting: str, listed: Sequence[Label] | None
) -> LabelColumn:
    index = index.only([column])
    try:
        distinct = _distinct(storage, index)
        is_class_label = CLASS_NAMES in (distinct.schema[0].metadata or {})
        values = distinct[0].combine_chunks()
        labels = read_labels(values, None if is_class_label else listed, minus_one_is_null=is_class_label)
    except (ValueError, TypeError, OverflowError, pa.ArrowNotImplementedError) as error:
        raise HeadraceError(
            f"{setting}={column} does not hold classes ({error}). Name a column of integers or text."
        ) from None
    schema = with_class_names(index.schema, column, class_names(distinct.schema[0]))
    return LabelColumn(replace(index, schema=schema), column, labels)


def _distinct(storage: Storage, index: Index) -> pa.Table:
    """The distinct values in an index's one column. If that is a Hugging Face ClassLabel, its field has the names."""
    key, column = repr(("labels", _VERSION, index.root, index.fingerprint())), index.schema[0].name
    if index.is_prepared:
        key += repr(index.prepare.recipe(index))
    if (cached := storage.cache.get(key)) is not None:
        return from_bytes(cached)
    reader, footers = Source(index, storage), Footers(column)

    def of_group(group: int) -> pa.Array:
        values = reader.read(group)[0]
        return (pc.list_flatten(values, recursive=True) if pa.types.is_nested(values.type) else values).unique()

    def add_footer(file: int) -> bool:
        return footers.add(ParquetFile(storage, index.root, index.files[file], index.column_mapping))

    values = joined_in_parallel(
        storage.threads, of_group, len(index.groups), lambda own: pa.chunked_array(own).unique()
    )
    list(in_parallel(lambda: footers.most_threads(storage.threads), add_footer, np.unique(index.column("file"))))
    field = pa.field(column, values.type)
    if (names := footers.class_names()) is not None:
        field = field.with_metadata({CLASS_NAMES: json.dumps(names)})
    distinct = pa.table([values], schema=pa.schema([field]))
    if all(file.version for file in index.files):
        storage.cache.put(key, to_bytes(distinct))
    return distinct
