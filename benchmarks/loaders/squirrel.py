"""Squirrel, from its own MessagePack shards, which a DataLoader's workers share out."""

from functools import partial
from itertools import islice

from squirrel.driver import MessagepackDriver
from squirrel.iterstream.torch_composables import SplitByWorker, TorchIterable
from torch.utils.data import DataLoader

from benchmarks.loaders.common import buffer_rows, epochs, files, make_tensors, records, worker_options


def convert(case):
    store = MessagepackDriver(case.copy).store
    for file in files(case):
        rows = (dict(zip(case.columns, record, strict=True)) for record in records(case, file))
        while shard := list(islice(rows, 5 * case.workload.group_rows)):
            store.set(shard)


def batches(case, rank):
    shuffling = {"shuffle_key_buffer": 1000, "shuffle_item_buffer": buffer_rows(case)}
    rows = MessagepackDriver(case.copy).get_iter(key_hooks=[SplitByWorker], prefetch_buffer=2, **shuffling)
    made = rows.batched(case.batch_size, partial(make_tensors, case)).compose(TorchIterable, False, False)
    return epochs(DataLoader(made, batch_size=None, **worker_options(case)))
