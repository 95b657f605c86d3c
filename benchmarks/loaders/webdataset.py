"""WebDataset: shuffled shards, a shuffle buffer, and batches made in the workers."""

import webdataset

from benchmarks.loaders.common import buffer_rows, epochs, make_tensors, worker_options
from benchmarks.loaders.tars import convert, shards

__all__ = ["batches", "convert"]


def batches(case, rank):
    def make(items):
        rows = [{case.columns[0]: item["data"], "label": int.from_bytes(item["label"], "little")} for item in items]
        return make_tensors(case, rows)

    rows = webdataset.WebDataset(shards(case), shardshuffle=100).shuffle(buffer_rows(case))
    made = rows.batched(case.batch_size, collation_fn=make, partial=False)
    return epochs(webdataset.WebLoader(made, batch_size=None, **worker_options(case)))
