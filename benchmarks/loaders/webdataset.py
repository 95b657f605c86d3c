"""WebDataset: shuffled shards, a shuffle buffer, and batches made in the workers."""

import fsspec
import webdataset

from benchmarks.loaders.common import buffer_rows, epochs, make_tensors, worker_options
from benchmarks.loaders.tars import convert, shards

__all__ = ["batches", "convert"]


def _address(shard):
    """WebDataset streams a signed URL through curl, which is its quickest way to S3."""
    if "://" not in shard:
        return shard
    return fsspec.filesystem("s3", config_kwargs={"signature_version": "s3v4"}).url(shard)


def batches(case, rank):
    def make(items):
        rows = [{case.columns[0]: item["data"], "label": int.from_bytes(item["label"], "little")} for item in items]
        return make_tensors(case, rows)

    rows = webdataset.WebDataset(list(map(_address, shards(case))), shardshuffle=100).shuffle(buffer_rows(case))
    made = rows.batched(case.batch_size, collation_fn=make, partial=False)
    return epochs(webdataset.WebLoader(made, batch_size=None, **worker_options(case)))
