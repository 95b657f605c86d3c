"""Describes one step in words: the files that its rows come from, and their numbers there."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from headrace.errors import printable
from headrace.pipeline.pipeline import Pipeline


def describe_step(pipe: Pipeline, step: int) -> Iterator[str]:
    """The file that gives the most rows comes first."""
    pipe, by_file = pipe.at_step(step), defaultdict[str, list[int]](list)
    row_ids = pipe.rows(step)
    for row_id in row_ids.tolist():
        file, row = pipe.locate(row_id)
        by_file[file].append(row)
    epoch = pipe.split.batcher.place_of(step)[0]
    yield f"Step {step:,}, in epoch {epoch:,}: {len(row_ids):,} row(s) of {len(by_file):,} file(s)"
    for file, rows in sorted(by_file.items(), key=lambda item: (-len(item[1]), item[0])):
        yield printable(f"  {len(rows):,} of {file}: {_as_runs(rows)}")


def _as_runs(rows: list[int]) -> str:
    """Such as "0-3, 7"."""
    distinct = np.unique(rows)
    runs = np.split(distinct, np.flatnonzero(np.diff(distinct) > 1) + 1)
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
