"""Petastorm's reader of plain parquet, transforming a row group at a time in a pool of processes."""

from functools import partial

import numpy as np
from petastorm import TransformSpec, make_batch_reader
from petastorm.pytorch import BatchedDataLoader

from benchmarks.loaders.common import buffer_rows, files, sample


def _augment(case, frame):
    frame["image"] = [sample(case, {"image": data})["image"] for data in frame["image"]]
    return frame


def batches(case, rank):
    size, options = case.workload.size, {"reader_pool_type": "thread"}
    if case.workload.kind != "tokens":
        spec = TransformSpec(partial(_augment, case), edit_fields=[("image", np.uint8, (size, size, 3), False)])
        options = {"reader_pool_type": "process", "transform_spec": spec}
    urls = [f"file://{file}" for file in files(case)]
    reader = make_batch_reader(urls, case.columns, workers_count=case.workers, num_epochs=None, **options)
    for batch in BatchedDataLoader(reader, case.batch_size, shuffling_queue_capacity=buffer_rows(case)):
        yield {"input_ids" if name == "text" else name: values for name, values in batch.items()}
