"""Cuts the bundled sample from Fashion-MNIST: the first 600 training and 100 test images of each class.

python scripts/cut_sample.py /usr/share/datasets/fashion-mnist pipelines/sample

The source folder holds the four `*-ubyte.gz` files, as Debian's dataset-fashion-mnist installs them.
"""

import argparse
import gzip
import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

CLASSES = ["top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"]
SPLITS = {"train": ("train", 600), "val": ("t10k", 100)}


def read_idx(path: Path, header_bytes: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def as_png(pixels: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", optimize=True)
    return buffer.getvalue()


def cut(source: Path, out: Path) -> None:
    for split, (prefix, per_class) in SPLITS.items():
        images = read_idx(source / f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
        labels = read_idx(source / f"{prefix}-labels-idx1-ubyte.gz", 8)
        for number, name in enumerate(CLASSES):
            ids = np.flatnonzero(labels == number)[:per_class]
            table = pa.table({"id": ids, "image": [as_png(images[i]) for i in ids]})
            folder = out / f"split={split}" / f"label={name}"
            folder.mkdir(parents=True, exist_ok=True)
            pq.write_table(
                table,
                folder / "part-0.parquet",
                row_group_size=100,
                compression="zstd",
                use_dictionary=False,
                write_statistics=["id"],
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    cut(**vars(parser.parse_args()))
