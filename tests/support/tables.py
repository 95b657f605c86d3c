"""Makes small real tables and images."""

import io
import json
import os
from pathlib import Path

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from headrace import load

ROOT = Path(__file__).parents[2]
REAL_FILES = Path(os.environ.get("HEADRACE_TEST_DATA", "/nowhere"))
needs_real_files = pytest.mark.skipif(not REAL_FILES.is_dir(), reason="HEADRACE_TEST_DATA names no folder")
IDS = ["task=text", "text.vocab_size=9", "shuffle.enabled=false", "loader.batch_size=4"]  # reads a `labelled` table


def pixels(seed, height=40, width=48):
    """Smooth colours, so that resampling and JPEG change them little."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), np.uint8)
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)


def encode(image, kind="JPEG", **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, kind, **options)
    return buffer.getvalue()


def write(path, columns, group_rows=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=group_rows, **options)
    return path


def labelled(path, labels, names=None, group_rows=None, **more):
    """Rows of one token each. With `names`, the labels are a Hugging Face ClassLabel."""
    table = pa.table({"text": [[5]] * len(labels), "label": labels} | more)
    features = {"info": {"features": {"label": {"_type": "ClassLabel", "names": names}}}}
    metadata = {"huggingface": json.dumps(features)} if names else None
    return write(Path(path), table.replace_schema_metadata(metadata), group_rows)


def photo_table(folder, rows=120, classes=4, group_rows=10, broken=None):
    """Partitioned by label. `broken` replaces the images of some ids."""
    for label, ids in enumerate(np.array_split(np.arange(rows), classes)):
        images = [(broken or {}).get(i, encode(pixels(i))) for i in ids.tolist()]
        write(folder / f"label={label}" / "0.parquet", {"id": ids, "image": pa.array(images, pa.binary())}, group_rows)
    return folder


def photos(path, *overrides):
    return load(f"data.path={path}", "image_size=16", "loader.batch_size=8", *overrides)


def raw(path, keep, *overrides):
    """Every row of some columns, in order, in batches of 1,000."""
    settings = ["task=raw", "shuffle.enabled=false", "loader.drop_last=false", "loader.batch_size=1000"]
    return load(f"data.path={path}", f"data.keep={keep}", *settings, *overrides)


def joined(batches):
    batches = list(batches)
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def epoch(pipe, number=0):
    """The valid rows of one epoch."""
    whole = joined(pipe.batch(number * pipe.steps_per_epoch + step) for step in range(pipe.steps_per_epoch))
    return {name: array[whole["valid"]] for name, array in whole.items()}


def column(path, name, *overrides):
    return epoch(raw(path, f"[{name}]", *overrides))[name].tolist()


def assert_same(one, other):
    assert one.keys() == other.keys()
    for name in one:
        assert one[name].dtype == other[name].dtype, name
        np.testing.assert_array_equal(one[name], other[name], err_msg=name)


def difference(one, other):
    assert one.shape == other.shape
    return np.abs(one.astype(int) - other).mean()


def snapshot(table, *overrides):
    return photos(table, "snapshot.enabled=true", "data.keep=[id]", "shuffle.window_rows=40", *overrides)
