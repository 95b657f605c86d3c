"""FFCV, from its own file. It encodes each image anew, here as a JPEG of quality 90 at the full size."""

import cv2
import numpy as np
from ffcv import fields, transforms
from ffcv.fields import decoders
from ffcv.loader import Loader, OrderOption
from ffcv.writer import DatasetWriter

from benchmarks.loaders.common import InMemory, epochs
from benchmarks.workloads import CUTOUT


class _Decoded(InMemory):
    def __getitem__(self, row):
        data, label = super().__getitem__(row).values()
        is_image = isinstance(data, bytes)
        return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB) if is_image else data, label


def convert(case):
    tokens = fields.NDArrayField(np.dtype(np.int32), (case.workload.size,))
    data = tokens if case.workload.kind == "tokens" else fields.RGBImageField("jpg", jpeg_quality=90)
    writer = DatasetWriter(
        f"{case.copy}/table.beton", {"data": data, "label": fields.IntField()}, num_workers=case.workers
    )
    writer.from_indexed_dataset(_Decoded(case))


def batches(case, rank):
    size, flip = case.workload.size, transforms.RandomHorizontalFlip()
    steps = {
        "tokens": [decoders.NDArrayDecoder()],
        "crop": [decoders.RandomResizedCropRGBImageDecoder((size, size)), flip],
        "cutout": [decoders.SimpleRGBImageDecoder(), flip, transforms.Cutout(CUTOUT)],
    }
    pipelines = {"data": steps[case.workload.kind], "label": [decoders.IntDecoder()]}
    loader = Loader(
        f"{case.copy}/table.beton", case.batch_size, case.workers, order=OrderOption.RANDOM, pipelines=pipelines
    )
    for data, label in epochs(loader):
        yield {"input_ids" if case.workload.kind == "tokens" else "image": data, "label": label}
