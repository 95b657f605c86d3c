"""A tuned DataLoader: the table in memory, OpenCV and albumentations, uint8, a persistent worker for each core."""

from functools import partial

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from benchmarks.loaders.common import InMemory, make_tensors, worker_options


def shuffled(case, rank, make_loader):
    rows = InMemory(case)
    sampler = DistributedSampler(rows, case.ranks, rank)
    loader = make_loader(rows, BatchSampler(sampler, case.rank_batch_size, drop_last=True))
    while True:
        yield from loader
        sampler.set_epoch(sampler.epoch + 1)


def _named(batch):
    return {"input_ids": batch["text"], "label": batch["label"]}


def batches(case, rank):
    def make_loader(rows, sampler):
        if case.workload.kind == "tokens":  # one gather a batch, for which workers would be only a cost
            return DataLoader(rows, sampler=sampler, batch_size=None, collate_fn=_named)
        return DataLoader(rows, batch_sampler=sampler, collate_fn=partial(make_tensors, case), **worker_options(case))

    return shuffled(case, rank, make_loader)
