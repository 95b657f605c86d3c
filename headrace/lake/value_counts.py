"""Counts the values of one column in each row group of an index."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.lake.index import Index
from headrace.lake.source import Source
from headrace.lake.storage import Storage
from headrace.lake.streams import from_bytes, to_bytes
from headrace.lake.threads import joined_in_parallel

MOST_VALUES = 64
_VERSION = 1  # of what is cached; part of its key


def count_values(storage: Storage, index: Index, field: pa.Field) -> pa.Table:
    """Return the columns `group`, `value` and `rows`, without nulls. `field` need not be one of the index's.

    A row group with more than `MOST_VALUES` distinct values is summed up by that many, evenly spaced in their order.
    """
    index = replace(index, schema=pa.schema([field])).only([field.name])
    key = repr(("values", _VERSION, index.root, index.fingerprint()))
    if (cached := storage.cache.get(key)) is not None:
        return from_bytes(cached)
    reader = Source(index, storage)

    def count(group: int) -> pa.Table:
        counted = pc.value_counts(reader.read(group)[field.name].drop_null())
        counted = counted.take(pc.sort_indices(counted.field("values")))
        values, rows = counted.field("values"), counted.field("counts").to_numpy().astype(np.float64)
        if len(values) > MOST_VALUES:
            middles = (np.arange(MOST_VALUES) + 0.5) / MOST_VALUES * rows.sum()
            values = values.take(np.searchsorted(np.cumsum(rows), middles))
            rows = np.full(MOST_VALUES, rows.sum() / MOST_VALUES)
        return pa.table({"group": np.full(len(values), group), "value": values, "rows": rows})

    def join(tables: list[pa.Table]) -> pa.Table:
        return pa.concat_tables(tables).combine_chunks()

    result = joined_in_parallel(storage.threads, count, index.groups.num_rows, join)
    if all(file.version for file in index.files):
        storage.cache.put(key, to_bytes(result))
    return result
