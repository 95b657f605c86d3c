"""Plain Ray Data: `read_parquet` with shuffled files, `map_batches` as tasks (actors are slower), a local shuffle."""

import os
from functools import partial

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import ray.data
from ray.data.expressions import col

from benchmarks.loaders import on_ray
from benchmarks.loaders.common import buffer_rows, collate, matrix, sample
from benchmarks.workloads import CORES
from headrace.config.compose import load_settings
from pipelines.cluster.session import join_or_start

_MOST_BOXES = 100


def start_ray():
    """With the settings that make Headrace's own Ray quick."""
    join_or_start(load_settings(["ray.address=null"]).ray)
    ray.data.DataContext.get_current().enable_progress_bars = False


def _samples(batch, case, classes):
    samples = [sample(case, dict(zip(batch, row, strict=True))) for row in zip(*batch.values(), strict=True)]
    for own in samples if classes else ():
        own["label"] = classes.index(own["label"])
    for own in samples if case.workload.kind == "boxes" else ():  # a column must have one shape in every block
        own["box_labels"], own["boxes"] = _padded(own["box_labels"], -1, ()), _padded(own["boxes"], 0, (4,))
    titles = {"text": [own.pop("text") for own in samples]} if case.workload.kind == "titles" else {}
    return collate(case, samples) | titles


def _padded(values, fill, shape):
    padded = np.full((_MOST_BOXES, *shape), fill, np.float32)
    padded[: len(values)] = np.reshape(values, (-1, *shape))
    return padded


def _arrows_s3():
    return pa.fs.S3FileSystem(endpoint_override=os.environ["AWS_ENDPOINT_URL"], region="us-east-1")


def dataset(case):
    filesystem, path = fsspec.url_to_fs(case.table)
    remote = {"filesystem": _arrows_s3()} if "://" in case.table else {}
    rows = ray.data.read_parquet(path, shuffle="files", file_extensions=["parquet"], **remote).select_columns(
        case.columns
    )
    if case.classes:
        rows = rows.filter(expr=col("label").is_in(list(case.classes)))
    if case.workload.kind == "tokens":
        return rows
    labels = pq.read_table(path, columns=["label"], filesystem=filesystem)["label"].to_pylist()
    classes = sorted(set(labels)) if isinstance(labels[0], str) else None
    if len(filesystem.glob(f"{path}/**/*.parquet")) < CORES:  # or one task would augment it all
        rows = rows.repartition(target_num_rows_per_block=2_000).materialize()
    return rows.map_batches(_samples, fn_args=[case, classes], batch_size=case.batch_size)


def _batches(case, shard):
    kind = case.workload.kind
    options = {"batch_size": case.rank_batch_size, "drop_last": True, "local_shuffle_buffer_size": buffer_rows(case)}
    while True:
        for batch in shard.iter_batches(batch_format="pyarrow" if kind == "tokens" else "numpy", **options):
            if kind == "tokens":
                yield {"input_ids": matrix(batch["text"]), "label": batch["label"].to_numpy()}
            elif kind == "titles":
                yield batch | collate(case, [{"text": text} for text in batch["text"]])
            else:
                yield batch


def run_ranks(case, consume):
    start_ray()
    shards = dataset(case).streaming_split(case.ranks, equal=True) if case.ranks > 1 else [dataset(case)]
    return on_ray.run_ranks(consume, [partial(_batches, case, shard) for shard in shards])
