"""Indexes the training and validation tables that the settings name."""

import logging
from dataclasses import dataclass, replace

from pipelines.core.errors import HeadraceError
from pipelines.core.labels import Label, list_classes
from pipelines.lake.changes import check_unchanged
from pipelines.lake.filters import Filter
from pipelines.lake.index import Index
from pipelines.lake.storage import Storage
from pipelines.lake.survey import Selection, Survey, survey
from pipelines.settings import PipelineSettings
from pipelines.targets import resolve
from pipelines.tasks.base import Samples

log = logging.getLogger("headrace")


@dataclass(frozen=True)
class Tables:
    """The training split, then any validation split. A run saves the indexes and the classes."""

    indexes: list[Index]
    classes: list[Label]
    surveys: list[Survey]  # none when loaded from a run


def task_class(settings: PipelineSettings) -> type[Samples]:
    return resolve(settings.task.samples, "task.samples")


def selections(settings: PipelineSettings) -> list[Selection]:
    data, task = settings.data, task_class(settings)
    if unnamed := [role for role in task.roles if role not in data.columns]:
        raise HeadraceError(f"task={settings.task.name} needs +data.columns.{unnamed[0]}, the name of a column.")
    if taken := [name for name in data.keep if name in {"row_id", "valid", *task.padding}]:
        raise HeadraceError(f"data.keep names {taken[0]}, but a batch has a {taken[0]} of its own. Leave it out.")
    sampling = settings.sampling
    roles = {*task.roles, "label"} if sampling.balance else set(task.roles)
    required = {data.columns[role]: f"data.columns.{role}" for role in sorted(roles)}
    if "label" in roles - set(task.roles):
        required[data.columns["label"]] = "sampling.balance needs data.columns.label"
    rows = Selection(
        path=data.path,
        filter=Filter(data.filter, "data.filter") if data.filter else None,
        required=required,
        optional=data.keep,
        label=data.columns["label"] if "label" in roles else None,
    )
    training = replace(
        rows,
        share=(data.val_fraction, 1),
        required={sampling.weight: "sampling.weight", **required} if sampling.weight else required,
        weight=sampling.weight,
        balance=sampling.balance,
    )
    if data.val_fraction:
        return [training, replace(rows, share=(0, data.val_fraction))]
    if not data.val_path and not data.val_filter:
        return [training]
    rows = replace(rows, filter=Filter(data.val_filter, "data.val_filter") if data.val_filter else None)
    return [training, replace(rows, path=data.val_path, path_setting="data.val_path") if data.val_path else rows]


def index_tables(settings: PipelineSettings, storage: Storage) -> Tables:
    surveys = [survey(storage, selection) for selection in selections(settings)]
    indexes = [found.index for found in surveys]
    if len(indexes) > 1 and (shared := indexes[0].rows_shared_with(indexes[1])):
        log.warning(f"{shared:,} validation rows are also training rows. Keep them out with data.filter.")
    classes = list_classes(label for found in surveys for label in found.labels if label is not None)
    check_labels(settings, surveys, classes)
    return Tables(indexes, classes, surveys)


def check_labels(settings: PipelineSettings, surveys: list[Survey], classes: list[Label]) -> None:
    if surveys[0].labels and not classes:
        raise HeadraceError(f"data.columns.label={settings.data.columns['label']} is null in every row. Name another.")
    trained, *validated = ({str(label) for label in found.labels if label is not None} for found in surveys)
    if validated and (unseen := sorted(validated[0] - trained)):
        log.warning(
            f"{len(unseen):,} of {len(validated[0]):,} validation labels have no training row, such as {unseen[0]}."
        )


def still_valid(saved: Tables, settings: PipelineSettings, storage: Storage) -> Tables:
    """A run's saved tables, once their files are seen to be unchanged."""
    pairs = zip(saved.indexes, selections(settings), strict=True)
    return replace(saved, indexes=[check_unchanged(storage, index, s.path, s.path_setting) for index, s in pairs])
