"""Has a task tokenise a whole row group, after any `prepare`."""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace import forks
from headrace.errors import HeadraceError
from headrace.lake.disk_cache import DiskCache
from headrace.lake.index import Index
from headrace.lake.row_lengths import LENGTHS
from headrace.lake.row_tokens import RowTokens
from headrace.pipeline.prepare_inputs import PrepareInputs
from headrace.samples.base import RowFailure, Samples
from headrace.samples.child import ChildDied, result_in_child
from headrace.samples.opened_files import OpenedFiles
from headrace.samples.prepare import prepared_rows
from headrace.samples.rows import BAD, Rows
from headrace.samples.tokenised import FLAW

_SLICE_ROWS = 1024
_PREPARE_SECONDS = 3600  # for a row group


def row_tokens(task: Samples, index: Index, inputs: PrepareInputs, cache: DiskCache) -> RowTokens:
    """`index` is that of a single table. The ids are kept under the key of `inputs`."""
    tokenise = partial(_tokenise, task, index, inputs)
    is_cheap = task.reads_stored_ids and not index.is_prepared
    return RowTokens(tokenise, partial(tokenise, prepares_here=False), inputs.key, None if is_cheap else cache)


def _tokenise(
    task: Samples, index: Index, inputs: PrepareInputs, group: int, stored: pa.Table, *, prepares_here: bool = True
) -> pa.Table:
    if index.is_prepared:
        slices = (_prepared if prepares_here else _prepared_in_child)(index, inputs, group, stored)
    else:
        slices = [Rows.of(stored)] if task.reads_stored_ids else _slices(stored)
    return pa.concat_tables([_with_lengths(task, rows) for rows in slices]).combine_chunks()


def _with_lengths(task: Samples, rows: Rows) -> pa.Table:
    table = task.tokenise(rows)
    if rows.has(BAD):
        table = table.drop_columns(FLAW).append_column(FLAW, pc.coalesce(rows.column(BAD), table[FLAW]))
    return table.append_column(LENGTHS, pa.array(task.lengths(Rows.of(table)).astype(np.int32)))


def _slices(table: pa.Table) -> list[Rows]:
    return [Rows.of(table.slice(start, _SLICE_ROWS)) for start in range(0, table.num_rows, _SLICE_ROWS)]


def _prepared(index: Index, inputs: PrepareInputs, group: int, stored: pa.Table) -> list[Rows]:
    prepared, first = [], index.first_row_id(group)
    with OpenedFiles() as opened:
        for number, rows in enumerate(_slices(stored)):
            try:
                prepared.append(prepared_rows(index, rows))
            except RowFailure as error:
                raise error.located(index, first + number * _SLICE_ROWS + np.arange(len(rows))) from None
    inputs.add(opened.names())
    return prepared


def _prepared_in_child(index: Index, inputs: PrepareInputs, group: int, stored: pa.Table) -> list[Rows]:
    try:
        with forks.waiting():
            return result_in_child(partial(_prepared, index, inputs, group, stored), _PREPARE_SECONDS)
    except ChildDied as error:
        file, row = index.locate(index.first_row_id(group))
        raise HeadraceError(f"When prepare is run on the rows from row {row} of {file} on, {error}.") from None
