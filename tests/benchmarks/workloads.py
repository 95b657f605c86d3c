"""The tables that the benchmarks read, and the work that every loader does on them."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image


@dataclass(frozen=True)
class Workload:
    name: str
    rows: int
    batch_size: int
    group_rows: int
    overrides: tuple[str, ...]

    def transforms(self):
        """What `overrides` ask of Headrace, for the peers."""
        import albumentations as A

        if self.name == "photos":
            return A.Compose([A.RandomResizedCrop((224, 224)), A.HorizontalFlip()])
        return A.Compose([A.HorizontalFlip(), A.CoarseDropout((1, 1), (8, 8), (8, 8), p=1)])


WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("photos", 8_000, 64, 40, ("augment=imagenet", "image_size=224")),
        Workload("thumbnails", 100_000, 256, 2_500, ("augment=cifar", "image_size=32")),
    ]
}


def photos_in(folder):
    paths = sorted(Path(folder).rglob("*.jpg"))
    if not paths:
        raise SystemExit(f"No .jpg files in {folder}. Give --photos, such as a folder of COCO images.")
    return paths


def thumbnails(paths, count=2_000):
    """32×32 JPEGs of random squares of the photos."""
    rng, images, result = np.random.default_rng(0), [Image.open(path).convert("RGB") for path in paths], []
    for number in range(count):
        image = images[number % len(images)]
        side = int(min(image.size) * rng.uniform(0.3, 1))
        left, top = (int(rng.integers(0, length - side + 1)) for length in image.size)
        buffer = io.BytesIO()
        image.resize((32, 32), box=(left, top, left + side, top + side)).save(buffer, "JPEG", quality=90)
        result.append(buffer.getvalue())
    return result


def write_table(folder, workload, images, rows=None, partitions=10):
    """The images, repeated. With no dictionary, each repeat is stored and read again."""
    rows = rows or workload.rows
    if not (folder / "_SUCCESS").exists():
        for part, ids in enumerate(np.array_split(np.arange(rows), partitions)):
            table = pa.table({"id": ids, "image": [images[i % len(images)] for i in ids], "label": ids % 10})
            (folder / f"part={part}").mkdir(parents=True, exist_ok=True)
            path = folder / f"part={part}" / "data.parquet"
            pq.write_table(table, path, row_group_size=workload.group_rows, use_dictionary=False)
        (folder / "_SUCCESS").touch()
    return folder


def prepare(workload, photos, scratch):
    paths = photos_in(photos)
    images = [path.read_bytes() for path in paths] if workload.name == "photos" else thumbnails(paths)
    return write_table(Path(scratch) / workload.name, workload, images)
