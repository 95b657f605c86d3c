"""The DataLoader of the tutorials: PIL, torchvision, float32, a worker for each core. The table is in memory."""

import io

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from benchmarks.loaders.common import MEAN, STD, collate_tensors, corners, sample, transforms
from benchmarks.loaders.tuned import shuffled
from benchmarks.workloads import CUTOUT


def _steps(workload):
    floats = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    if workload.kind == "cutout":
        share = (CUTOUT / workload.size) ** 2
        return v2.Compose([v2.RandomHorizontalFlip(), *floats, v2.RandomErasing(1, (share, share), (1, 1))])
    crop = [] if workload.kind == "boxes" else [v2.RandomResizedCrop(workload.size), v2.RandomHorizontalFlip()]
    return v2.Compose([*crop, *floats])


def batches(case, rank):
    steps = _steps(case.workload)

    def prepare(row):
        if case.workload.kind == "tokens":
            return sample(case, row)
        image = Image.open(io.BytesIO(row["image"])).convert("RGB")
        if case.workload.kind == "boxes":  # torchvision has no box-safe crop
            moved = transforms(case.name)(image=np.asarray(image), bboxes=corners(row["boxes"]), labels=row["label"])
            image, row = moved["image"], {"boxes": moved["bboxes"], "box_labels": moved["labels"]}
        return row | {"image": steps(image).as_subclass(torch.Tensor)}

    def make_batch(rows):
        return collate_tensors(case, list(map(prepare, rows)))

    def make_loader(rows, sampler):
        return DataLoader(rows, batch_sampler=sampler, collate_fn=make_batch, num_workers=case.workers)

    return shuffled(case, rank, make_loader)
