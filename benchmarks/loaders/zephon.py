"""Zephon, on the parquet files, with its cache of decoded row groups. It needs them in one flat folder."""

import tempfile
from functools import partial
from pathlib import Path

from zephon import Pipeline
from zephon.io import Dataset
from zephon.work import MixtureSpec, StaticMixtureWorkSource

from benchmarks.loaders.common import collate, files, sample


def convert(case):
    for number, file in enumerate(files(case)):
        Path(case.copy, f"{number}.parquet").hardlink_to(file)


def batches(case, rank):
    dataset = Dataset.from_path("train", case.copy, fmt="parquet")
    source = StaticMixtureWorkSource(
        [dataset],
        MixtureSpec({"train": 1.0}),
        chunk_size=min(2**14, dataset.total()),
        shuffle_within_shard=True,
        stop_after_passes=case.workload.epochs,
    )
    runner = "process" if case.workload.kind == "cutout" else "threads"
    cache = {"parquet": {"rg_cache": {"root": tempfile.mkdtemp(dir=Path(case.copy).parent)}}}
    pipeline = Pipeline(source).map_transform(partial(sample, case), parallelism=case.workers).batch(case.batch_size)
    for batch in pipeline.options(runner=runner, io_options=cache):
        yield collate(case, [record.payload for record in batch.records])
