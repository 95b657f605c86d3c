"""Counts the tokens in a table's rows, for the orders that pack or bucket them."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path

import numpy as np
import pyarrow as pa
from filelock import FileLock

from headrace.batching.engine import Engine
from headrace.config.pipeline_settings import PipelineSettings
from headrace.config.targets import code_digests
from headrace.lake.disk_cache import DiskCache
from headrace.lake.index import Index
from headrace.lake.row_lengths import LENGTHS, RowLengths
from headrace.lake.source import Source
from headrace.lake.storage import Storage
from headrace.progress_bar import bar
from headrace.samples.base import Samples
from headrace.samples.rows import Rows
from headrace.samples.task_columns import columns_read

_VERSION = 1  # of how lengths are counted; part of their key in the cache
_SLICE_ROWS = 1024
_QUIET_SECONDS = 1


def with_lengths(settings: PipelineSettings, index: Index, task: Samples) -> Index:
    """The index from which a reader gives each row's length too."""
    code = code_digests([settings.task.samples], "task.samples")
    recipe = json.dumps([_VERSION, settings.task.samples, code, columns_read(settings), task.recipe()], default=str)
    key = sha256(recipe.encode()).hexdigest()
    return replace(index, lengths=RowLengths(partial(_count, task), key, cache_of_lengths(settings)))


def cache_of_lengths(settings: PipelineSettings) -> DiskCache:
    """They have a cache of their own, so that a table's bytes cannot crowd them out."""
    return DiskCache(Path(settings.cache.dir, "lengths"), settings.cache.disk_bytes)


def _count(task: Samples, table: pa.Table) -> np.ndarray:
    starts = range(0, table.num_rows, _SLICE_ROWS)
    return np.concatenate([task.lengths(Rows.of(table.slice(start, _SLICE_ROWS))) for start in starts])


@dataclass(frozen=True)
class _GroupCount:
    """The work of the table job: returns a row group's number and its rows' lengths."""

    index: Index
    storage: Storage

    @cached_property
    def _reader(self) -> Source:
        return Source(self.index, self.storage)

    def __call__(self, group: int, isolate_crashes: bool) -> tuple[int, np.ndarray]:
        return group, self._reader.read(group)[LENGTHS].to_numpy()


@dataclass(frozen=True)
class LengthCounter:
    """The `CountLengths` of one table, whose row groups are numbered from `first_group` on in its split."""

    engine: Callable[[], Engine]  # which is made only if there is something to count
    storage: Storage
    index: Index
    first_group: int

    @cached_property
    def _lock_name(self) -> str:
        return f"{self.index.fingerprint()}.lock"

    def __call__(self, groups: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Takes each row group's lengths from the cache, or else counts them in parallel.

        Ranks that share a cache take turns, so the first counts and the others find its results.
        """
        index, missing = self.index, []
        assert index.lengths
        with ExitStack() as cleanup:
            with suppress(OSError):  # then there is no cache to share
                index.lengths.cache.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                cleanup.enter_context(FileLock(index.lengths.cache.folder / self._lock_name))
            for group in (groups - self.first_group).tolist():
                if (lengths := index.lengths.cached(index.group_identity(group))) is None:
                    missing.append(group)
                else:
                    yield self.first_group + group, lengths
            for group, lengths in self._counted(missing) if missing else ():
                index.lengths.keep(index.group_identity(group), lengths)  # a cluster's node has kept it only for itself
                yield self.first_group + group, lengths

    def _counted(self, groups: list[int]) -> Iterator[tuple[int, np.ndarray]]:
        work = _GroupCount(self.index, self.storage)
        rows = int(self.index.column("rows")[groups].sum())
        with bar(rows, unit="Counting tokens: row", quiet_seconds=_QUIET_SECONDS) as counted:
            for group, lengths in self.engine().run_table_job(work, groups, reads=[self.index]):
                counted.update(len(lengths))
                yield group, lengths
