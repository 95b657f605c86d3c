"""DALI with its CPU operators, which decode only a crop's region."""

from nvidia.dali import fn, pipeline_def, types

from benchmarks.loaders.common import buffer_rows
from benchmarks.loaders.tars import convert, shards
from benchmarks.workloads import CUTOUT

__all__ = ["batches", "convert"]


@pipeline_def
def _graph(case):
    kind, size = case.workload.kind, case.workload.size
    data, label = fn.readers.webdataset(
        paths=shards(case),
        ext=["data", "label"],
        dtypes=[types.INT32 if kind == "tokens" else types.UINT8, types.INT64],
        random_shuffle=True,
        initial_fill=buffer_rows(case),
    )
    if kind == "tokens":
        return data, label
    if kind == "crop":
        image = fn.decoders.image_random_crop(data, device="cpu", random_area=[0.08, 1])
        image = fn.resize(image, size=[size, size], antialias=False)
    else:
        corner = fn.random.uniform(range=[0, size - CUTOUT], shape=[2])
        image = fn.erase(fn.decoders.image(data, device="cpu"), anchor=corner, shape=[CUTOUT] * 2, axis_names="HW")
    return fn.flip(image, horizontal=fn.random.coin_flip()), label


def batches(case, rank):
    graph = _graph(case, batch_size=case.batch_size, num_threads=case.workers, device_id=None)
    name = "input_ids" if case.workload.kind == "tokens" else "image"
    while True:
        data, label = graph.run()
        yield {name: data.as_array(), "label": label.as_array()}
