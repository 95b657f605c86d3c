"""Counts the tokens in a table's rows, for the orders that pack or bucket them, and keeps those that are packed."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from hashlib import sha256
from pathlib import Path

import numpy as np
import pyarrow as pa
from filelock import FileLock

from headrace.batching.engine import Engine
from headrace.batching.lengths import prepared_lengths
from headrace.config.pipeline_settings import PipelineSettings
from headrace.lake.disk_cache import DiskCache
from headrace.lake.index import Index
from headrace.lake.row_lengths import LENGTHS, RowLengths
from headrace.lake.source import Source
from headrace.lake.storage import Storage
from headrace.order.packed import CountLengths
from headrace.pipeline.recipe import fingerprints, recorded
from headrace.pipeline.tokens import row_tokens
from headrace.progress_bar import bar
from headrace.samples.base import RowFailure, Samples
from headrace.samples.rows import Rows
from headrace.tables.task_columns import columns_read

_VERSION = 2  # of how rows are tokenised and counted; part of their key in the cache
_SLICE_ROWS = 1024
_QUIET_SECONDS = 1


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
    key = sha256(recipe.encode()).hexdigest()
    count = partial(_count_prepared, task, index) if index.is_prepared else partial(_count, task)
    tokens = row_tokens(task, index, key, storage.cache) if task.tokenises else None
    return replace(index, lengths=RowLengths(count, key, cache_of_lengths(settings), tokens))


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
def in_turn(cache: DiskCache, index: Index) -> Iterator[None]:
    """Has the ranks that share a cache take turns at a table, so that the others find the results of the first."""
    with ExitStack() as cleanup:
        with suppress(OSError):  # then there is no cache to share
            cache.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            cleanup.enter_context(FileLock(cache.folder / f"{index.fingerprint()}.lock"))
        yield


def _count_group(source: Source, group: int, isolate_crashes: bool) -> tuple[int, np.ndarray]:
    if source.index.is_tokenised:
        return group, source.read_tokens(group)[LENGTHS].to_numpy()
    if source.index.is_prepared:
        return group, prepared_lengths(source.index, group, partial(source.read_stored, group))
    return group, source.read(group)[LENGTHS].to_numpy()


def length_counter(engine: Callable[[], Engine], source: Source, first_group: int) -> CountLengths:
    """Takes each row group's lengths from the cache, or else counts them in parallel, on an engine made only then.

    The table's row groups are numbered from `first_group` on.
    """
    index, kept = source.index, source.index.lengths
    assert kept

    def count(groups: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        with ExitStack() as cleanup:
            cleanup.enter_context(in_turn(kept.cache, index))
            missing = []
            for group in (groups - first_group).tolist():
                if (lengths := kept.cached(index.group_identity(group))) is None:
                    missing.append(group)
                else:
                    yield first_group + group, lengths
            if not missing:
                return
            rows = int(index.column("rows")[missing].sum())
            counted = cleanup.enter_context(bar(rows, unit="Counting tokens: row", quiet_seconds=_QUIET_SECONDS))
            for group, lengths in engine().run_table_job(partial(_count_group, source), missing, reads=[index]):
                counted.update(len(lengths))
                kept.keep(index.group_identity(group), lengths)  # a cluster's node has kept it only for itself
                yield first_group + group, lengths

    return count
