"""Hugging Face `datasets`, streaming the parquet files into a DataLoader's workers."""

from functools import partial

from datasets import load_dataset
from torch.utils.data import DataLoader

from benchmarks.loaders.common import buffer_rows, epochs, files, make_tensors, worker_options


def batches(case, rank):
    rows = load_dataset("parquet", data_files=files(case), columns=case.columns, split="train", streaming=True)
    rows = rows.shuffle(seed=0, buffer_size=buffer_rows(case), max_buffer_input_shards=1)  # or one worker gets all
    collate = partial(make_tensors, case)
    return epochs(DataLoader(rows, case.batch_size, collate_fn=collate, drop_last=True, **worker_options(case)))
