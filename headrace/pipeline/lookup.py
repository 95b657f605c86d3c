"""Follows a row or an epoch through the phases of a timeline, each of which has a pipeline of its own."""

import os
from collections.abc import Iterator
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
    if pipe.split.max_bad_rows and not pipe.split.order.sequence_length:  # only making them shows which are replaced
        batch = pipe.batch(step)
        return np.asarray(batch["row_id"])[np.asarray(batch["valid"])]
    return pipe._step_rows(os.getpid()).rows(step)


def steps_of(pipe: Pipeline, row_id: int, epoch: int) -> list[int]:
    """See `Pipeline.steps_of`."""
    row_id, epoch = _from_zero("row_id", row_id), _from_zero("epoch", epoch)
    index, found = pipe.split.index, set[int]()
    index.locate(row_id)  # raises if there is no such row
    for own, steps in _phases_of(pipe, epoch):
        finder: StepRows = own._step_rows(os.getpid())
        for own_id in _same_row(index, row_id, own.split.index, pipe.sources):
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
    own = pipe.at_step(pipe.timeline.phase_of(epoch).first_step)
    yield own, range(*map(own.step_range().first_step_of, (epoch, epoch + 1)))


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
