"""Gives a task that packs or buckets its rows the plan for that, and counts the tokens that such a plan needs."""

import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from filelock import FileLock

from headrace import engine
from headrace.config.pipeline_settings import PipelineSettings
from headrace.config.targets import code_digests
from headrace.errors import HeadraceError
from headrace.lake.disk_cache import DiskCache
from headrace.lake.index import Index
from headrace.lake.reader import Reader
from headrace.lake.row_lengths import LENGTHS, RowLengths
from headrace.lake.storage import Storage
from headrace.order import bin_packing
from headrace.order.by_length import Bucketed, JoinedDocuments, Packed, WholeExamples
from headrace.order.plan import Plan
from headrace.progress_bar import bar
from headrace.samples.base import Samples
from headrace.samples.packed import PackedSamples
from headrace.samples.rows import Rows
from headrace.samples.task_columns import columns_read
from headrace.text import cut_rows

log = logging.getLogger("headrace")

_VERSION = 1  # of how lengths are counted; part of their key in the cache
_SLICE_ROWS = 1024
_QUIET_SECONDS = 1


def arranged(
    settings: PipelineSettings, storage: Storage, index: Index, plan: Plan, task: Samples, *, training: bool
) -> tuple[Index, Plan]:
    """Returns the index and plan to read with. They are those given, unless the task goes by its rows' lengths."""
    if not isinstance(task, PackedSamples) and not (task.is_bucketed and training):
        return index, plan
    code = code_digests([settings.task.samples], "task.samples")
    recipe = json.dumps([_VERSION, settings.task.samples, code, columns_read(settings), task.recipe()], default=str)
    # A cache of their own, so that a table's bytes cannot crowd them out.
    cache = cache_of_lengths(settings)
    index = replace(index, lengths=RowLengths(partial(_count, task), sha256(recipe.encode()).hexdigest(), cache))
    order = {field.name: getattr(plan, field.name) for field in fields(plan)}
    if not isinstance(task, PackedSamples):
        return index, Bucketed(**order)
    order["sequence_length"] = settings.text.max_length
    counted = _lengths_by_group(settings, storage, index)
    if task.keeps_rows_whole:
        packed: Packed = WholeExamples(**order, **_count_sequences(settings, plan, task, counted, training=training))
    else:
        packed = JoinedDocuments(**order, **_count_tokens(settings, plan, counted))
    if not packed.num_samples:
        raise HeadraceError(f"No row of {index.root} gives a token to pack. Check data.columns and text.max_length.")
    if training and packed.group_tokens.sum() <= plan.num_rows - packed.rows_too_long:
        _refuse_rows_without_text(storage, index, task)
    return index, packed


def _refuse_rows_without_text(storage: Storage, index: Index, task: Samples) -> None:
    """For rows that give one token each, as bad and empty ones do."""
    problem = f"No row of {index.root} gives more than one token"
    first_row = Rows.of(Reader(index, storage).read(0).slice(0, 1))
    if reason := task.make(first_row, np.zeros(1, np.uint64)).bad.get(0):
        raise HeadraceError(f"{problem}, and its first is a bad row: {reason}.")
    if task.facts().get("eos_id") is not None:  # which is then that one token
        raise HeadraceError(f"{problem}. Are its texts empty? Check data.columns.")


def _count(task: Samples, table: pa.Table) -> np.ndarray:
    starts = range(0, table.num_rows, _SLICE_ROWS)
    return np.concatenate([task.lengths(Rows.of(table.slice(start, _SLICE_ROWS))) for start in starts])


def _count_tokens(settings: PipelineSettings, plan: Plan, counted: Iterator[tuple[int, np.ndarray]]) -> dict[str, Any]:
    """The arguments of `JoinedDocuments`. `auto` shuffles the sequences if most batches would hold one document."""
    group_tokens, in_long_documents = np.zeros(len(plan.group_rows), np.int64), 0
    for group, lengths in counted:
        group_tokens[group] = lengths.sum(dtype=np.int64)
        in_long_documents += lengths[lengths > plan.batch_size * settings.text.max_length].sum(dtype=np.int64)
    wanted = settings.shuffle.sequences
    shuffles = 2 * in_long_documents > group_tokens.sum() if wanted == "auto" else wanted
    return {"group_tokens": group_tokens, "shuffles_sequences": bool(shuffles)}


def _count_sequences(
    settings: PipelineSettings, plan: Plan, task: Samples, counted: Iterator[tuple[int, np.ndarray]], *, training: bool
) -> dict[str, Any]:
    """The arguments of `WholeExamples`. Tells of examples that fit in no sequence."""
    width, window_of = settings.text.max_length, plan.layout(0).window_of
    histograms = np.zeros((plan.num_windows, width + 1), np.int32)
    group_tokens, too_long, longest = np.zeros(len(window_of), np.int64), 0, 0
    for group, lengths in counted:
        histograms[window_of[group]] += bin_packing.histogram(lengths, width)
        group_tokens[group] = lengths[lengths <= width].sum(dtype=np.int64)
        too_long, longest = too_long + int((lengths > width).sum()), max(longest, int(lengths.max()))
    if settings.text.is_auto("max_length") and too_long > cut_rows.MOST_SHARE * plan.num_rows:
        most = task.vocabulary.most_tokens if hasattr(task, "vocabulary") else None
        raise cut_rows.too_short(width, too_long / plan.num_rows, longest, "left out", most)
    if too_long:
        log.warning(
            f"{too_long:,} of {plan.num_rows:,} {'training' if training else 'validation'} examples of "
            f"{settings.data.setting('path')} are longer than text.max_length={width}, and are left out. The longest "
            f"has {longest:,} tokens."
        )
    sequences = np.array([bin_packing.count_sequences(counts) for counts in histograms])
    return {"group_tokens": group_tokens, "window_sequences": sequences, "rows_too_long": too_long}


@dataclass(frozen=True)
class _GroupCount:
    """The work of the table job: returns a row group's number and its rows' lengths."""

    index: Index
    storage: Storage

    @cached_property
    def _reader(self) -> Reader:
        return Reader(self.index, self.storage)

    def __call__(self, group: int, isolate_crashes: bool) -> tuple[int, np.ndarray]:
        return group, self._reader.read(group)[LENGTHS].to_numpy()


def _lengths_by_group(settings: PipelineSettings, storage: Storage, index: Index) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each row group's lengths, in any order: from the cache, or else counted in parallel.

    Ranks that share a cache take turns, so the first counts and the others find its results.
    """
    assert index.lengths
    cache, missing = index.lengths.cache, []
    with ExitStack() as cleanup:
        with suppress(OSError):  # then there is no cache to share
            cache.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            cleanup.enter_context(FileLock(cache.folder / f"{index.fingerprint()}.lock"))
        for group in range(index.groups.num_rows):
            if (lengths := index.lengths.cached(index.group_identity(group))) is None:
                missing.append(group)
            else:
                yield group, lengths
        if not missing:
            return
        if not settings.ray.address:  # a private Ray has only this machine's cores too, and a loader needs none
            settings = settings.model_copy(update={"engine": "local"})
        rows = int(index.column("rows")[missing].sum())
        with bar(rows, unit="Counting tokens: row", quiet_seconds=_QUIET_SECONDS) as counted:
            for group, lengths in engine.run_table_job(
                settings, _GroupCount(index, storage), missing, "", indexes=[index]
            ):
                index.lengths.keep(index.group_identity(group), lengths)  # a cluster's node has kept it only for itself
                counted.update(len(lengths))
                yield group, lengths


def cache_of_lengths(settings: PipelineSettings) -> DiskCache:
    return DiskCache(Path(settings.cache.dir, "lengths"), settings.cache.disk_bytes)
