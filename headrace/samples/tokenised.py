"""The columns of tokenised rows, and the excerpts of them that a ticket uses."""

import numpy as np
import pyarrow as pa

# No stored column has such a name.
IDS = "\0ids"  # lists of integers
HAS_LABEL = "\0has label"  # lists of flags as long as those, unless every id is its own label
FLAW = "\0flaw"  # why a row is bad, or null
IS_EXCERPT = "\0excerpt"  # is there if a row store has sent only the part of each list that was asked for


def excerpts(lists: pa.Array, rows: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> pa.Array:
    """Copies up to `counts` items from `starts` on, of some rows of a `large_list` array. A null list stays null."""
    offsets = lists.offsets.to_numpy()
    firsts = offsets[rows] + starts
    counts = np.clip(offsets[rows + 1] - firsts, 0, counts)
    ends = np.cumsum(counts)
    items = lists.values.take(np.arange(ends[-1]) + np.repeat(firsts - (ends - counts), counts))
    return pa.LargeListArray.from_arrays(np.append(0, ends), items, mask=lists.is_null().take(rows))


def excerpts_of_rows(table: pa.Table, rows: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> pa.Table:
    """As `table.take(rows)` for tokenised rows, but with only those tokens."""
    columns = {
        name: excerpts(column.chunk(0), rows, starts, counts) if name in (IDS, HAS_LABEL) else column.take(rows)
        for name, column in zip(table.column_names, table.columns, strict=True)
    }
    return pa.table(columns | {IS_EXCERPT: pa.nulls(len(rows))})
