"""LitData, from its own chunks, which hold the images' bytes as they are."""

import os
from functools import partial

import litdata
import torch
from litdata.streaming import downloader

from benchmarks.loaders.common import epochs, files, make_tensors, read_columns, records, worker_options
from benchmarks.workloads import LAKE_CACHE_BYTES


def _items(case, file):
    if case.workload.kind == "tokens":  # its loader of tokens has no room for a label
        yield from torch.tensor(read_columns(case, file)["text"])
    else:
        yield from ({"image": data, "label": label} for data, label in records(case, file))


def convert(case):
    tokens = {"item_loader": litdata.TokensLoader()} if case.workload.kind == "tokens" else {}
    size = {"chunk_size": case.workload.size * 2**16} if tokens else {"chunk_bytes": "64MB"}
    litdata.optimize(
        partial(_items, case), files(case), output_dir=case.copy, num_workers=case.workers, **size, **tokens
    )


def _stack(rows):
    return {"input_ids": torch.stack(rows)}


def batches(case, rank):
    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = (
        True  # its fastest client has no setting for a server without TLS
    )
    tokens = {"item_loader": litdata.TokensLoader(case.workload.size)} if case.workload.kind == "tokens" else {}
    cache = (
        {"cache_dir": os.environ["XDG_CACHE_HOME"], "max_cache_size": LAKE_CACHE_BYTES} if "://" in case.copy else {}
    )
    rows = litdata.StreamingDataset(case.copy, shuffle=True, drop_last=True, **tokens, **cache)
    options = {"batch_size": case.batch_size, "collate_fn": _stack if tokens else partial(make_tensors, case)}
    return epochs(litdata.StreamingDataLoader(rows, **options, **worker_options(case)))
