"""Counts the tokens in a table's rows, for the orders that pack or bucket them, and keeps those that are packed."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from hashlib import sha256
from pathlib import Path

import numpy as np
import pyarrow as pa
from filelock import FileLock

from headrace.config.pipeline_settings import PipelineSettings
from headrace.lake.disk_cache import DiskCache
from headrace.lake.index import Index
from headrace.lake.row_lengths import RowLengths
from headrace.lake.storage import Storage
from headrace.pipeline.prepare_inputs import PrepareInputs
from headrace.pipeline.recipe import fingerprints, recorded
from headrace.pipeline.tokens import row_tokens
from headrace.samples.base import RowFailure, Samples
from headrace.samples.rows import Rows
from headrace.tables.task_columns import columns_read

_VERSION = 2  # of how rows are tokenised and counted; part of their key in the cache
_SLICE_ROWS = 1024


def with_lengths(settings: PipelineSettings, storage: Storage, index: Index, task: Samples) -> Index:
    """The index from which a reader gives each row's length too, and if the task `tokenises`, its ids."""
    own = task.recipe()
    if task.tokenises:
        own.pop("text.max_length", None)
    code = fingerprints(recorded({"task.samples": settings.task.samples} | own))
    columns = [
        sorted(columns_read(settings).items()),
        [(field.name, field.type, field.metadata) for field in index.schema],
    ]
    recipe = repr([_VERSION, json.dumps([settings.task.samples, code, own], default=str), columns])
    if index.is_prepared:
        recipe += json.dumps(index.prepare.recipe(index))
    inputs = PrepareInputs(cache_of_lengths(settings), sha256(recipe.encode()).hexdigest())
    if index.is_prepared:
        inputs = inputs.current()
    count = partial(_count_prepared, task, index) if index.is_prepared else partial(_count, task)
    tokens = row_tokens(task, index, inputs, storage.cache) if task.tokenises else None
    return replace(index, lengths=RowLengths(count, inputs.key, inputs.cache, tokens))


def cache_of_lengths(settings: PipelineSettings) -> DiskCache:
    """They have a cache of their own, so that a table's bytes cannot crowd them out."""
    return DiskCache(Path(settings.cache.dir, "lengths"), settings.cache.disk_bytes)


def _count(task: Samples, table: pa.Table) -> np.ndarray:
    starts = range(0, table.num_rows, _SLICE_ROWS)
    return np.concatenate([task.lengths(Rows.of(table.slice(start, _SLICE_ROWS))) for start in starts])


def _count_prepared(task: Samples, index: Index, stored: pa.Table) -> np.ndarray:
    lengths = []
    for start in range(0, stored.num_rows, _SLICE_ROWS):
        try:
            lengths.append(_count(task, index.prepare.table(index, Rows.of(stored.slice(start, _SLICE_ROWS)))))
        except RowFailure as error:
            raise RowFailure(start + error.place, error.setting, str(error)) from error
    return np.concatenate(lengths)


@contextmanager
def in_turn(cache: DiskCache, fingerprint: str) -> Iterator[None]:
    """Has the ranks that share a cache take turns at a table, so that the others find the results of the first."""
    with ExitStack() as cleanup:
        with suppress(OSError):  # then there is no cache to share
            cache.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            cleanup.enter_context(FileLock(cache.folder / f"{fingerprint}.lock"))
        yield
