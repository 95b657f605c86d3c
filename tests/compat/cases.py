"""The pipelines and runs that are pinned of commit 64f3a64."""

import os
import shutil
from hashlib import sha256
from pathlib import Path

import numpy as np

from headrace import load
from tests.support.runs import train_here
from tests.support.tables import write

PINNED = Path(__file__).parent / "64f3a64"
MODIFIED_AT = 1_700_000_000

_PHOTOS = ["data.path=lake", "loader.batch_size=8", "shuffle.window_rows=12", "data.val_fraction=0.25"]
_TEXT = ["text.tokenizer=lake/_tokenizer", "text.max_length=9"]
_BOXES = ["task=detect", "data.columns.label=box_names"]
_NOISE = "{_target_: tests.compat.cases.noise}"
_RESIZE = "{_target_: albumentations.Resize, height: 20, width: 28}"

# From the largest size to the smallest, the crops of these JPEGs are decoded at 1/1, 1/2, 1/4 and 1/8 scale.
CROP_SIZES = (200, 64, 32, 8)
BATCH_CASES = {
    **{f"crops to {size}": [*_PHOTOS, f"image_size={size}"] for size in CROP_SIZES},
    **{f"centre crops to {size}": [*_PHOTOS, "augment=none", f"image_size={size}"] for size in CROP_SIZES},
    "cutout": [*_PHOTOS, "augment=cifar", "image_size=32", "seed=7"],
    "no fast path": [*_PHOTOS, "image_size=32", "loader.fast_path=false"],
    "own transform": [*_PHOTOS, f"augment=[{_RESIZE}, {{_target_: albumentations.ChannelShuffle}}, {_NOISE}]"],
    "decode on the device": [*_PHOTOS, "image_size=32", "loader.decode=device"],
    "balanced": [*_PHOTOS, "image_size=16", "sampling.balance=true", "sampling.weight=weight"],
    "in order, padded": [*_PHOTOS, "image_size=16", "shuffle.enabled=false", "loader.drop_last=false"],
    "detect": [*_PHOTOS, *_BOXES, "image_size=48"],
    "detect, no fast path": [*_PHOTOS, *_BOXES, "image_size=48", "loader.fast_path=false"],
    "text": [*_PHOTOS, *_TEXT, "task=text"],
    "mlm": [*_PHOTOS, *_TEXT, "task=mlm", "text.mask_probability=0.4"],
    "mlm on ids": [*_PHOTOS, *_TEXT, "task=mlm", "data.columns.text=ids"],
    "image_text": [*_PHOTOS, *_TEXT, "task=image_text", "image_size=24"],
    "raw": [*_PHOTOS, "task=raw", "data.keep=[id,text,weight,label]", "data.filter=id != 3"],
    "raw with a transform": [
        *_PHOTOS,
        "task=raw",
        "data.keep=[weight]",
        "task.samples.steps=[{_target_: tests.compat.cases.jitter}]",
    ],
    "bundled sample": ["augment=cifar"],
}
COCO_CASES = {
    f"COCO to {size}": ["data.path=coco", "loader.batch_size=100", f"image_size={size}"] for size in CROP_SIZES
}

_SMALL_RUN = ["model.args.width=2", "logging.tensorboard=false", "optimizer=sgd", "optimizer.lr=0.01"]
SNAPSHOT = [*_PHOTOS, "image_size=16", "snapshot.enabled=true", "snapshot.size=24"]
RUNS = {  # the overrides, the step at which the release stopped, and the step to which it is resumed
    "snapshot_run": ([*SNAPSHOT, *_SMALL_RUN, "train.epochs=4", "train.monitor=loss"], 3, 8),
    "sample_run": ([*_SMALL_RUN, "data.val_path=null"], 2, 4),
}


def noise(image, rng):
    return image ^ rng.integers(0, 8, image.shape, np.uint8) ^ np.uint8(np.random.randint(16))


def jitter(sample, rng):
    return {"weight": np.float32(sample["weight"] + rng.integers(100))}


def copy_lake():
    """Copies the pinned table here. A run knows its files by their modification times, which git does not keep."""
    shutil.copytree(PINNED / "lake", "lake")
    for path in Path("lake").rglob("*"):
        os.utime(path, (MODIFIED_AT, MODIFIED_AT))


def write_coco(folder):
    paths = sorted(Path(folder).rglob("*.jpg"))
    write(Path("coco/0.parquet"), {"image": [path.read_bytes() for path in paths], "label": [0] * len(paths)}, 10)


def digest(array):
    if array.dtype == object:
        content = repr([item.tolist() if isinstance(item, np.ndarray) else item for item in array]).encode()
    else:  # boxes are rounded, since the last bit of a float may depend on the processor
        content = (array.round(2) + 0 if array.dtype.kind == "f" else array).tobytes()
    return f"{array.dtype} {list(array.shape)} {sha256(content).hexdigest()[:12]}"


def batch_digests(overrides):
    """The type, shape and hash of each array, in batches of several epochs, of one rank and of validation."""
    pipe = load(*overrides)
    batches = {f"step {step}": pipe.batch(step) for step in (0, 1, 1001)} | {"rank 1 of 2": pipe.batch(2, 1, 2)}
    if pipe.validation:
        batches["validation"] = pipe.validation.batch(0)
    return {where: {name: digest(array) for name, array in batch.items()} for where, batch in batches.items()}


def train_to(step, folder, overrides):
    return train_here(folder, *overrides, f"train.max_steps={step}")
