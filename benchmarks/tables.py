"""Writes the tables that the benchmarks read."""

import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import simplejpeg
from PIL import ExifTags, Image

from benchmarks.commands import run
from benchmarks.workloads import FORMATS
from tests.support.texts import save_tokenizer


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


def saved_as(name, path):
    """A photo in one of the `FORMATS`. A turned one lies on its side, as a phone held upright saves it."""
    image, buffer, exif = Image.open(path).convert("RGB"), io.BytesIO(), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    options = {
        "turned": {"format": "JPEG", "quality": 90, "exif": exif},
        "progressive": {"format": "JPEG", "quality": 90, "progressive": True},
        "png": {"format": "PNG"},
        "webp": {"format": "WEBP", "quality": 90},
    }
    (image.transpose(Image.Transpose.ROTATE_90) if name == "turned" else image).save(buffer, **options[name])
    return buffer.getvalue()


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


def _columns(workload, photos, folder):
    rng = np.random.default_rng(0)
    if workload.name == "tokens":
        return {"text": list(rng.integers(2, 30_000, (50_000, workload.size), np.int32))}
    if workload.name == "random":
        noise = (rng.integers(0, 256, (workload.size, workload.size, 3), np.uint8) for _ in range(workload.rows))
        images = [simplejpeg.encode_jpeg(pixels, quality=75, colorsubsampling="420") for pixels in noise]
        return {"image": images, "label": rng.integers(0, 20, workload.rows)}
    paths = photos_in(photos)
    if workload.name in FORMATS:
        return {"image": [saved_as(workload.name, path) for path in paths]}
    columns = {"image": thumbnails(paths) if workload.name == "thumbnails" else [path.read_bytes() for path in paths]}
    if workload.kind == "boxes":
        notes = annotated(photos, paths, "instances")
        for name, key in [("boxes", "bbox"), ("label", "category_id")]:
            columns[name] = [[note[key] for note in own] for own in notes]
    if workload.kind == "titles":
        columns["text"] = [own[0]["caption"] for own in annotated(photos, paths, "captions")]
        save_tokenizer(folder / "_tokenizer", sorted({word for text in columns["text"] for word in text.split()}))
    return columns


def prepare(workload, source, scratch):
    """`source` is the folder of photos; or of CIFAR-10's images, in a folder for each class."""
    folder = Path(scratch) / workload.name
    if (folder / "_SUCCESS").exists():
        return folder
    if workload.name != "cifar10":
        return write_table(folder, workload, _columns(workload, source, folder))
    training = Path(source, "train")
    run("app.pack", f"pack.source={training if training.is_dir() else source}", f"pack.out={folder}")
    return folder
