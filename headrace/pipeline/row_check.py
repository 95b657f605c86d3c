"""Tries every row of a split, to find the bad ones before training does."""

from dataclasses import replace
from functools import partial

import numpy as np

from headrace.batching.bad_rows import BadRowRecord
from headrace.batching.crash_isolation import CRASHES, EveryRowCrashes, make_isolated
from headrace.batching.split import Split
from headrace.engine import make_engine
from headrace.lake.source import Source
from headrace.lake.storage import Storage
from headrace.order.draws import derive
from headrace.pipeline.pipeline import Pipeline
from headrace.samples.base import RowFailure
from headrace.samples.rows import Rows

_SLICE_ROWS = 256


def _check_group(groups: list[tuple[Split, int]], storage: Storage, number: int, isolate: bool) -> list[BadRowRecord]:
    """The work of the table job: makes a sample of every row in `groups[number]`, and returns the bad rows."""
    split, group = groups[number]
    split = replace(split, sample_map=split.sample_map and split.sample_map.careful())
    table, bad_rows = Source(split.index, storage).read_stored(group), []
    make = partial(make_isolated, split.make_stored, allowed=_SLICE_ROWS) if isolate else split.make_stored
    for start in range(0, table.num_rows, _SLICE_ROWS):
        rows = Rows.of(table.slice(start, _SLICE_ROWS))
        row_ids = split.order.table.starts[group] + start + np.arange(len(rows))
        try:
            bad = make(rows, derive("audit", row_ids)).bad
        except EveryRowCrashes:
            bad = dict.fromkeys(range(len(rows)), CRASHES)
        except RowFailure as error:
            raise error.located(split.index, row_ids) from None
        bad_rows += [split.bad_row(int(row_ids[place]), reason) for place, reason in bad.items()]
    return bad_rows


def find_bad_rows(pipe: Pipeline) -> list[BadRowRecord]:
    """Tries every training and validation row, in parallel. Returns the bad ones, sorted by split and row id."""
    groups = [(split, group) for split in pipe.splits for group in range(split.index.groups.num_rows)]
    work, indexes = partial(_check_group, groups, pipe.storage), [split.index for split in pipe.splits]
    engine = make_engine(pipe.settings, pipe.storage)
    results = engine.run_table_job(work, range(len(groups)), reads=indexes, heading="Row groups scanned")
    return sorted(bad_row for bad_rows in results for bad_row in bad_rows)
