"""Indexes a pipeline's tables as its task reads them, which under `prepare` takes an engine."""

from collections.abc import Sequence

from headrace.config.pipeline_settings import PipelineSettings
from headrace.lake.index import Index
from headrace.lake.storage import Storage
from headrace.pipeline.survey import surveyed
from headrace.tables.indexed import Splits, Tables, check_splits, index_splits, tables_of
from headrace.tables.task_columns import selections


def index_tables(settings: PipelineSettings, storage: Storage, *, trains: bool = False) -> Tables:
    """Indexes each split of each table, and checks them.

    A pipeline that shuffles is taken to be for training. One that does not may be for scoring, unless `trains` is set.
    """
    return tables_of(settings, checked_splits(settings, storage, trains=trains))


def checked_splits(
    settings: PipelineSettings, storage: Storage, *, trains: bool, held_out: Sequence[Index] = ()
) -> list[Splits]:
    each = as_prepared(settings, storage, index_splits(settings, storage, held_out))
    check_splits(settings, storage, each, trains=trains)
    return each


def as_prepared(
    settings: PipelineSettings, storage: Storage, each: list[Splits], *, counts_all: bool = False
) -> list[Splits]:
    """Each stored split of each table, as `surveyed` gives it."""
    return [
        [surveyed(own, storage, *pair, counts_all=counts_all) for pair in zip(splits, selections(own), strict=True)]
        for own, splits in zip(settings.each_table(), each, strict=True)
    ]
