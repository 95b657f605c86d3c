"""`torchdata.nodes`, over the table in memory."""

from torch.utils.data import RandomSampler
from torchdata import nodes

from benchmarks.loaders.common import InMemory, collate, epochs, make_tensors, sample


def batches(case, rank):
    rows, kind = InMemory(case), case.workload.kind
    node = nodes.Batcher(nodes.SamplerWrapper(RandomSampler(rows)), case.batch_size)
    if kind == "tokens":
        node = nodes.Mapper(
            node, lambda ids: {"input_ids": rows.columns["text"][ids], "label": rows.columns["label"][ids]}
        )
    elif kind == "crop":  # OpenCV frees the GIL for most of the time
        node = nodes.ParallelMapper(node, lambda ids: collate(case, [sample(case, rows[i]) for i in ids]), case.workers)
    else:
        options = {"method": "process", "multiprocessing_context": "fork"}
        node = nodes.ParallelMapper(
            node, lambda ids: make_tensors(case, [rows[i] for i in ids]), case.workers, **options
        )
    return epochs(nodes.Loader(node))
