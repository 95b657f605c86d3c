"""LitData, from its own chunks, which hold the images' bytes as they are."""

from functools import partial

import litdata
import torch

from benchmarks.loaders.common import epochs, files, make_tensors, read_columns, records, worker_options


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
    tokens = {"item_loader": litdata.TokensLoader(case.workload.size)} if case.workload.kind == "tokens" else {}
    rows = litdata.StreamingDataset(case.copy, shuffle=True, drop_last=True, **tokens)
    options = {"batch_size": case.batch_size, "collate_fn": _stack if tokens else partial(make_tensors, case)}
    return epochs(litdata.StreamingDataLoader(rows, **options, **worker_options(case)))
