"""The tables that the benchmarks read, and the work that every loader does on them."""

import io
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from tests.support.texts import save_tokenizer


@dataclass(frozen=True)
class Workload:
    name: str
    rows: int
    batch_size: int
    group_rows: int
    overrides: tuple[str, ...]
    loaders: tuple[str, ...]

    def transforms(self):
        """What `overrides` ask of Headrace, for the peers."""
        import albumentations as A

        if self.name == "thumbnails":
            return A.Compose([A.HorizontalFlip(), A.CoarseDropout((1, 1), (8, 8), (8, 8), p=1)])
        if self.name == "detection":
            boxes = A.BboxParams("coco", ["labels"], clip=True, filter_invalid_bboxes=True)
            return A.Compose([A.RandomSizedBBoxSafeCrop(224, 224), A.HorizontalFlip()], boxes)
        return A.Compose([A.RandomResizedCrop((224, 224)), A.HorizontalFlip()])


_PAIR, _ALL = ("headrace", "dataloader"), ("headrace", "dataloader", "ray_data")
_IDS = ("text.vocab_size=30000", "text.pad_id=0", "text.mask_id=1")
WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("photos", 8_000, 64, 40, ("augment=imagenet",), (*_ALL, "snapshot_jpeg", "snapshot_raw")),
        Workload("thumbnails", 100_000, 256, 2_500, ("augment=cifar", "image_size=32"), _PAIR),
        Workload("tokens", 1_000_000, 256, 20_000, ("task=text", *_IDS), ("headrace", "masked", "ray_data")),
        Workload("detection", 4_000, 64, 40, ("task=detect",), _PAIR),
        Workload("catalogue", 4_000, 64, 40, ("task=image_text", "text.tokenizer=${data.path}/_tokenizer"), _PAIR),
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


def annotated(folder, paths, kind):
    """Each photo's COCO annotations of a kind: `instances` or `captions`."""
    notes = {}
    for path in sorted(Path(folder).rglob(f"{kind}_*.json")):
        document = json.loads(path.read_text())
        names = {image["id"]: image["file_name"] for image in document["images"]}
        for note in document["annotations"]:
            notes.setdefault(names[note["image_id"]], []).append(note)
    if not notes:
        raise SystemExit(f"This workload needs COCO's {kind}_*.json under {folder}.")
    return [notes.get(path.name, []) for path in paths]


def write_table(folder, workload, columns, rows=None, partitions=10):
    """The columns' values, repeated. With no dictionary, each repeat is stored and read again."""
    columns = {name: pa.array(values) for name, values in columns.items()}
    for part, ids in enumerate(np.array_split(np.arange(rows or workload.rows), partitions)):
        table = pa.table({"id": ids, "label": ids % 10} | {n: v.take(ids % len(v)) for n, v in columns.items()})
        (folder / f"part={part}").mkdir(parents=True, exist_ok=True)
        path = folder / f"part={part}" / "data.parquet"
        pq.write_table(table, path, row_group_size=workload.group_rows, use_dictionary=False)
    (folder / "_SUCCESS").touch()
    return folder


def prepare(workload, photos, scratch):
    folder, paths = Path(scratch) / workload.name, photos_in(photos)
    if (folder / "_SUCCESS").exists():
        return folder
    columns = {"image": thumbnails(paths) if workload.name == "thumbnails" else [path.read_bytes() for path in paths]}
    if workload.name == "tokens":
        columns = {"text": list(np.random.default_rng(0).integers(2, 30_000, (50_000, 128), np.int32))}
    if workload.name == "detection":
        notes = annotated(photos, paths, "instances")
        columns |= {
            name: [[note[key] for note in own] for own in notes]
            for name, key in [("boxes", "bbox"), ("label", "category_id")]
        }
    if workload.name == "catalogue":
        columns["text"] = [own[0]["caption"] for own in annotated(photos, paths, "captions")]
        save_tokenizer(folder / "_tokenizer", sorted({word for text in columns["text"] for word in text.split()}))
    return write_table(folder, workload, columns)
