"""Measures a table's rows, for the orders that pack or bucket them, and keeps the tokens of those that are packed."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from filelock import FileLock

from headrace.config.pipeline_settings import PipelineSettings
from headrace.fields.base import Measure
from headrace.lake.disk_cache import DiskCache
from headrace.lake.index import Index
from headrace.lake.row_lengths import RowLengths
from headrace.lake.storage import Storage
from headrace.pipeline.prepare_inputs import PrepareInputs
from headrace.pipeline.recipe import fingerprints, recorded
from headrace.pipeline.resume import is_changeable
from headrace.pipeline.tokens import row_tokens
from headrace.samples.base import RowFailure, Samples
from headrace.samples.rows import Rows
from headrace.tables.task_columns import columns_read

Count = Callable[[Rows], np.ndarray]

_VERSION = 2  # of how rows are tokenised and counted; part of their key in the cache
_SLICE_ROWS = 1024


def with_lengths(settings: PipelineSettings, storage: Storage, index: Index, task: Samples) -> Index:
    """The index from which a reader gives each row's length too, and if the task `tokenises`, its ids."""
    own = task.recipe() | ({"buckets.by": settings.buckets.by} if settings.buckets.by else {})
    own |= _measured_files(settings, index, task)
    if task.tokenises:
        own.pop("text.max_length", None)
    inputs = _inputs(settings, index, own)
    tokens = row_tokens(task, index, inputs, storage.cache) if task.tokenises else None
    return replace(index, lengths=RowLengths(_counter(task.lengths, index), inputs.key, inputs.cache, tokens))


def with_measures(settings: PipelineSettings, index: Index, task: Samples, measure: Measure) -> Index:
    """The index whose lengths are the measure of `buckets.by`. No setting that a run may change alters those."""
    own = {key: value for key, value in task.recipe().items() if not is_changeable(key)}
    inputs = _inputs(
        settings, index, own | {"the measure": settings.buckets.by} | _measured_files(settings, index, task)
    )
    return replace(index, lengths=RowLengths(_counter(measure.of_rows, index), inputs.key, inputs.cache))


def _measured_files(settings: PipelineSettings, index: Index, task: Samples) -> dict[str, str]:
    """The state of the measured files that cells name, which can change though the table does not."""
    field = next((own for own in task.fields.values() if settings.buckets.by in own.measures()), None)
    each = (cells.file_versions(index.readable()) for cells in (field.file_cells if field else ()))
    return {f"files {number}": versions.digest for number, versions in enumerate(each) if versions}


def _inputs(settings: PipelineSettings, index: Index, own: dict[str, Any]) -> PrepareInputs:
    """All that the lengths depend on besides the rows, given the task's part of it."""
    code = fingerprints(recorded({"task.samples": settings.task.samples} | own))
    columns = [
        sorted(columns_read(settings).items()),
        [(field.name, field.type, field.metadata) for field in index.schema],
    ]
    recipe = repr([_VERSION, json.dumps([settings.task.samples, code, own], default=str), columns])
    if index.is_prepared:
        recipe += json.dumps(index.prepare.recipe(index))
    inputs = PrepareInputs(cache_of_lengths(settings), sha256(recipe.encode()).hexdigest())
    return inputs.current() if index.is_prepared else inputs


def cache_of_lengths(settings: PipelineSettings) -> DiskCache:
    """They have a cache of their own, so that a table's bytes cannot crowd them out."""
    return DiskCache(Path(settings.cache.dir, "lengths"), settings.cache.disk_bytes)


def _counter(count: Count, index: Index) -> Callable[[pa.Table], np.ndarray]:
    return partial(_count_prepared, count, index) if index.is_prepared else partial(_count, count)


def _count(count: Count, table: pa.Table) -> np.ndarray:
    starts = range(0, table.num_rows, _SLICE_ROWS)
    return np.concatenate([count(Rows.of(table.slice(start, _SLICE_ROWS))) for start in starts])


def _count_prepared(count: Count, index: Index, stored: pa.Table) -> np.ndarray:
    lengths = []
    for start in range(0, stored.num_rows, _SLICE_ROWS):
        try:
            lengths.append(_count(count, index.prepare.table(index, Rows.of(stored.slice(start, _SLICE_ROWS)))))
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
