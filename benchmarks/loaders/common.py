"""What the peers share: reading the table, the fastest per-sample transforms that a user would write, and collation."""

import os
from functools import cache

import numpy as np
import pyarrow.parquet as pq

from benchmarks.workloads import CUTOUT, WORKLOADS

os.environ.update(NO_ALBUMENTATIONS_UPDATE="1", TOKENIZERS_PARALLELISM="false")

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def buffer_rows(case):
    """Of a streaming peer's shuffle buffer."""
    return 10_000 if case.workload.kind == "tokens" else 1_000


def files_in(folder, suffix):
    """The paths or URLs of the files under a folder on disk or S3."""
    import fsspec

    filesystem, path = fsspec.url_to_fs(folder)
    return [folder + file.removeprefix(path) for file in filesystem.find(path) if file.endswith(suffix)]


def files(case):
    return files_in(case.table, ".parquet")


def matrix(column):
    """A column of equally long lists."""
    return column.combine_chunks().flatten().to_numpy().reshape(len(column), -1)


def read_columns(case, source=None):
    """By name, with labels as class numbers."""
    import fsspec

    filesystem, path = fsspec.url_to_fs(source or case.table)
    rows = [("label", "in", list(case.classes))] if case.classes else None
    table = pq.read_table(path, columns=case.columns, filters=rows, filesystem=filesystem, partitioning=None)
    if case.workload.kind == "tokens":
        return {"text": matrix(table["text"]), "label": table["label"].to_numpy()}
    columns = table.to_pydict()
    if isinstance(columns["label"][0], str):
        columns["label"] = np.unique(columns["label"], return_inverse=True)[1]
    return columns


def records(case, file):
    """A file's rows, each as the bytes of its image or tokens, and its label."""
    columns = read_columns(case, file)
    return zip(map(bytes, columns[case.columns[0]]), map(int, columns["label"]), strict=True)


@cache
def transforms(name):
    import albumentations as A
    import cv2

    cv2.setNumThreads(0)
    kind, size = WORKLOADS[name].kind, WORKLOADS[name].size
    if kind == "cutout":
        return A.Compose([A.HorizontalFlip(), A.CoarseDropout((1, 1), (CUTOUT, CUTOUT), (CUTOUT, CUTOUT), p=1)])
    if kind == "boxes":
        boxes = A.BboxParams("pascal_voc", ["labels"], clip=True, filter_invalid_bboxes=True)
        return A.Compose([A.RandomSizedBBoxSafeCrop(size, size), A.HorizontalFlip()], boxes)
    return A.Compose([A.RandomResizedCrop((size, size)), A.HorizontalFlip()])


@cache
def _tokenizer(table):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{table}/_tokenizer/tokenizer.json")
    tokenizer.enable_padding()
    return tokenizer


def corners(boxes):
    boxes = np.array(list(boxes), np.float32).reshape(-1, 4)
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def sample(case, row):
    """From a row as it is stored, through OpenCV and albumentations."""
    if case.workload.kind == "tokens":
        ids = row["text"]
        return {"input_ids": np.frombuffer(ids, np.int32) if isinstance(ids, bytes) else ids, "label": row["label"]}
    import cv2

    image = cv2.imdecode(np.frombuffer(row["image"], np.uint8), cv2.IMREAD_COLOR_RGB)
    if case.workload.kind != "boxes":
        return row | transforms(case.name)(image=image)
    moved = transforms(case.name)(image=image, bboxes=corners(row["boxes"]), labels=list(row["label"]))
    return {"image": moved["image"], "boxes": moved["bboxes"], "box_labels": moved["labels"]}


def collate(case, samples):
    """As arrays."""
    batch = {name: [own[name] for own in samples] for name in samples[0]}
    if "text" in batch:
        encodings = _tokenizer(case.table).encode_batch_fast(batch.pop("text"))
        batch |= {"input_ids": [e.ids for e in encodings], "attention_mask": [e.attention_mask for e in encodings]}
    if "boxes" in batch:
        most = max(map(len, batch["boxes"]))
        boxes, labels = np.zeros((len(samples), most, 4), np.float32), np.full((len(samples), most), -1)
        for place, own in enumerate(samples):
            count = len(own["boxes"])
            boxes[place, :count], labels[place, :count] = np.reshape(own["boxes"], (-1, 4)), own["box_labels"]
        batch |= {"boxes": boxes, "box_labels": labels}
    return {name: np.asarray(values) for name, values in batch.items()}


def collate_tensors(case, samples):
    """For a DataLoader's worker, which then stacks the images straight into shared memory."""
    from torch import from_numpy
    from torch.utils.data import default_collate

    images = {"image": default_collate([own.pop("image") for own in samples])} if "image" in samples[0] else {}
    return images | {name: from_numpy(array) for name, array in collate(case, samples).items()}


def make_tensors(case, rows):
    return collate_tensors(case, [sample(case, row) for row in rows])


def worker_options(case):
    return {"num_workers": case.workers, "persistent_workers": True}


def epochs(loader):
    while True:
        yield from loader


class InMemory:
    """A map-style dataset of the stored rows."""

    def __init__(self, case):
        self.columns = read_columns(case)

    def __len__(self):
        return len(self.columns["label"])

    def __getitem__(self, row):
        return {name: column[row] for name, column in self.columns.items()}
