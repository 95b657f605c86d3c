"""Follows a row or an epoch through the phases of a timeline, each of which has a pipeline of its own."""

import os
from collections.abc import Iterable, Iterator
from numbers import Integral
from typing import Any

import numpy as np

from headrace.errors import HeadraceError
from headrace.lake.index import Index
from headrace.pipeline.step_rows import StepRows
from headrace.tables.indexed import source_of
from headrace.urls import redact_url

Pipeline = Any  # whose module imports this one


def rows(pipe: Pipeline, step: int) -> np.ndarray:
    """See `Pipeline.rows`."""
    step = _from_zero("step", step)
    pipe = pipe.at_step(step)
    may_replace = pipe.split.max_bad_rows and not pipe.split.order.sequence_length
    if may_replace and not pipe.lacking:  # only making the samples shows which rows are bad
        batch = pipe.batch(step)
        return np.asarray(batch["row_id"])[np.asarray(batch["valid"])]
    return pipe._step_rows(os.getpid()).rows(step)


def steps_of(pipe: Pipeline, row_id: int, epoch: int) -> list[int]:
    """See `Pipeline.steps_of`."""
    row_id, epoch = _from_zero("row_id", row_id), _from_zero("epoch", epoch)
    pipe.locate(row_id)  # raises if there is no such row
    found = set[int]()
    for own, steps in _phases_of(pipe, epoch):
        finder: StepRows = own._step_rows(os.getpid())
        for own_id in _ids_in(own, pipe, row_id):
            found |= finder.steps_of(own_id, steps)
    return sorted(found)


def _from_zero(name: str, number: Any) -> int:
    if isinstance(number, np.ndarray) or hasattr(number, "__torch_function__"):  # as taken from a batch
        number = number.tolist()
    if not isinstance(number, Integral) or int(number) < 0:
        raise HeadraceError(f"{name}={number!r} must be a whole number, from 0 up.")
    return int(number)


def _phases_of(pipe: Pipeline, epoch: int) -> Iterator[tuple[Pipeline, range]]:
    """The pipeline of each phase that has a part of an epoch, with those steps."""
    step, end = pipe.first_step_of(epoch), pipe.first_step_of(epoch + 1)
    while step < end:
        own = pipe.at_step(step)
        yield own, range(step, min(end, own.end_of_phase))
        step = own.end_of_phase


def _ids_in(other: Pipeline, pipe: Pipeline, row_id: int) -> Iterable[int]:
    """The ids that a pipeline's row has in another phase. Only `data.refresh` numbers the rows anew."""
    if not pipe.refreshes:
        return [row_id] if row_id < other.split.index.num_rows else []  # or its source had yet to be added
    index, other_index, snapshot = pipe.tables.indexes[0], other.tables.indexes[0], pipe.settings.snapshot
    if snapshot.enabled and snapshot.spread:  # which stores the rows in another order than their tables
        if index.files != other_index.files:
            raise HeadraceError(
                "Under data.refresh, each version of a table has a snapshot of its own, and snapshot.spread keeps no "
                "record of where a row went. Take row_id from a step of that epoch, and ask pipe.at_step(step)."
            )
        return [row_id]
    return _same_row(index, row_id, other_index, pipe.sources)


def _same_row(index: Index, row_id: int, other: Index, sources: list[str]) -> Iterator[int]:
    """The ids that a stored row has in another index. A source that has grown may have it in two versions."""
    if other is index and len(index.tables) == max(1, len(sources)):
        yield row_id
        return
    url, row = index.locate(row_id)
    first_ids = np.cumsum([0, *(table.num_rows for table in index.tables)])
    source = source_of([*index.sources][first_ids.searchsorted(row_id, "right") - 1], sources) if sources else ""
    first_id = 0
    for key, table in (other.sources or {"": other}).items():
        if not sources or source_of(key, sources) == source:
            yield from (first_id + own for own in _ids_at(table, url, row))
        first_id += table.num_rows


def _ids_at(table: Index, url: str, row: int) -> list[int]:
    """The id of a file's row in one table, if it is kept there. It is the reverse of `Index.locate`."""
    name = url.rpartition("/")[2].partition("?")[0]
    files = [n for n, file in enumerate(table.files) if name in file.path and redact_url(table.url(n)) == url]
    groups = np.flatnonzero(np.isin(table.column("file"), files) & (table.column("first_row") <= row))
    if not len(groups):
        return []
    group = int(groups[table.column("first_row")[groups].argmax()])
    return (table.first_row_id(group) + np.flatnonzero(table.row_numbers(group) == row)).tolist()
