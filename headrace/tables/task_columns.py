"""Which rows and columns of a table the task reads."""

from dataclasses import replace

import pyarrow as pa

from headrace.config.pipeline_settings import PipelineSettings
from headrace.errors import HeadraceError
from headrace.fields import added
from headrace.fields.added import task_class
from headrace.lake.filters import Filter
from headrace.lake.index import Index
from headrace.lake.labels import Label
from headrace.lake.schema import EVERY_COLUMN, expand_patterns
from headrace.lake.selection import Selection
from headrace.samples import classes as class_lists
from headrace.samples.rows import BAD
from headrace.tables.bucket_keys import bucket_columns, has_buckets


def joins_documents(settings: PipelineSettings) -> bool:
    """Whether the task lays its rows end to end, and cuts sequences from them."""
    task = task_class(settings)
    return task.packs_rows and not task.keeps_rows_whole


def columns_read(settings: PipelineSettings) -> dict[str, str]:
    """The column of each role that the task or `sampling.balance` reads, in the order of the roles' names."""
    columns = task_class(settings).columns_read(settings.data.columns)
    if unnamed := [role for role, column in columns.items() if column is None]:
        raise HeadraceError(f"task={settings.task.name} needs +data.columns.{unnamed[0]}, the name of a column.")
    if settings.sampling.balance:
        columns["label"] = columns.get("label") or settings.data.columns["label"]
    return {role: str(columns[role]) for role in sorted(columns)}


def roles_found(settings: PipelineSettings) -> set[str]:
    """The roles whose columns a field finds in the table unless they are named. The field's recipe has those."""
    fields = [field for field in task_class(settings).fields.values() if field.finds_columns]
    return {role for field in fields for role in field.roles(optional=True).values()}


def _maps_samples(settings: PipelineSettings) -> bool:
    """Whether the kept columns go to a function of the user's, and not straight into the batch."""
    return bool(settings.map or settings.val_map or settings.collate)


def _kept_patterns(settings: PipelineSettings) -> tuple[str, ...]:
    return tuple(EVERY_COLUMN if own == "*" and _maps_samples(settings) else own for own in settings.data.keep)


def _own_arrays(settings: PipelineSettings) -> frozenset[str]:
    names = set(task_class(settings).padding)
    if not _maps_samples(settings):  # these join the batch after the functions have run
        names |= {"row_id", "valid", *(["source"] if settings.data.is_a_source or settings.data.sources else [])}
        names |= {"bucket"} if has_buckets(settings) else set()
    if settings.batch_mix.is_on:
        names |= {"mix_label", "mix_weight"}
    return frozenset(names)


def kept_fields(settings: PipelineSettings, index: Index) -> list[pa.Field]:
    """The columns of `data.keep`, with its patterns expanded."""
    fields = {field.name: field for field in index.schema if field.name != BAD}
    return [fields[name] for name in expand_patterns(_kept_patterns(settings), list(fields), _own_arrays(settings))]


def stored_classes(settings: PipelineSettings, classes: list[Label], index: Index) -> list[Label]:
    """What one table's label column holds for each class number."""
    column = columns_read(settings).get("label")
    return class_lists.as_stored(classes, index.schema.field(column)) if classes and column else classes


def selections(settings: PipelineSettings) -> list[Selection]:
    """Which rows and columns of one table to index: those of the training split, then of any validation split."""
    data, sampling, task, columns = settings.data, settings.sampling, task_class(settings), columns_read(settings)
    assert data.path
    if taken := [name for name in data.keep if name in _own_arrays(settings)]:
        raise HeadraceError(f"data.keep names {taken[0]}, but a batch has a {taken[0]} of its own. Leave it out.")
    if "bucket" in task.padding and has_buckets(settings):
        raise HeadraceError("A field makes an array named bucket, but with buckets.by a batch has its own. Rename it.")
    added.check(task, settings)
    of_fields = added.column_settings(task, data)
    required = {column: of_fields.get(role) or data.setting(f"columns.{role}") for role, column in columns.items()}
    required = bucket_columns(settings) | required
    if sampling.balance and not task.labels_are_classes:
        raise HeadraceError(f"task={settings.task.name} has no classes for sampling.balance. Use sampling.weight.")
    if sampling.balance and "label" not in task.roles:
        required[columns["label"]] = "sampling.balance needs data.columns.label"
    common = Selection(
        path=data.path,
        path_setting=data.setting("path"),
        version=data.version,
        filter=Filter(data.filter, data.setting("filter")) if data.filter else None,
        required=required,
        optional=_kept_patterns(settings),
        if_present=task.columns_if_present(data.columns),
        never_matched=_own_arrays(settings),
        label=columns.get("label") if task.labels_are_classes else None,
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
    val_filter = Filter(data.val_filter, data.setting("val_filter")) if data.val_filter else None
    validation = replace(common, filter=val_filter)
    if data.val_path:
        validation = replace(validation, path=data.val_path, path_setting=data.setting("val_path"), version=None)
    return [training, validation]
