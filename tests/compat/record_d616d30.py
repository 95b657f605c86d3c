"""Records what commit d616d30 does. In a checkout of it, with this package copied into its `tests/`:

python -m tests.compat.record_d616d30
"""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa

import headrace
from tests.compat import cases, record
from tests.compat import cases_d616d30 as pinned
from tests.compat.cases_d616d30 import PINNED
from tests.support.tables import encode, pixels, write


def write_tables(rows=16):
    """A table with the columns that the first release's lacks, and one that is sorted across two default windows."""
    images, masks = [encode(pixels(row)) for row in range(rows)], np.zeros((rows, 40, 48), np.uint8)
    for row, mask in enumerate(masks):
        mask[row : row + 20, 8:30], mask[30:, row:] = 1, 2 + row % 2 * 253
    for row, image in enumerate(images):
        (PINNED / "scenes/files").mkdir(parents=True, exist_ok=True)
        (PINNED / f"scenes/files/{row}.jpg").write_bytes(image)
    columns = {
        "id": np.arange(rows),
        "image": images,
        "path": [f"files/{row}.jpg" for row in range(rows)],
        "mask": [encode(mask, "PNG") for mask in masks],
        "label": np.arange(rows) % 3,
        "flags": [[row % 2, row // 2 % 2, 0, 1] for row in range(rows)],
        "prompt": [f"w{row} w{row + 1}" for row in range(rows)],
        "response": [" ".join(["w30"] * (1 + row % 5)) for row in range(rows)],
    }
    features = {"info": {"features": {"label": {"_type": "ClassLabel", "names": ["sea", "land", "air"]}}}}
    write(
        PINNED / "scenes/0.parquet", pa.table(columns).replace_schema_metadata({"huggingface": json.dumps(features)}), 4
    )
    labels = np.arange(1_200_000) // 600_000
    text = pa.ListArray.from_arrays(np.arange(len(labels) + 1), labels + 1)
    write(PINNED / "sorted/0.parquet", {"text": text, "label": labels}, 600_000, compression="zstd")


def save_json(name, value):
    (PINNED / name).write_text(json.dumps(value, indent=1) + "\n")


def keep(name):
    shutil.copytree(name, PINNED / name, ignore=shutil.ignore_patterns(".lock"))


def main():
    write_tables()
    (PINNED / "examples.txt").write_text(record.examples())
    Path(pinned.RECORDED_IN).mkdir()
    with contextlib.chdir(pinned.RECORDED_IN):
        pinned.copy_tables()
        headrace.load(*pinned.SNAPSHOT, "engine=local")
        keep("snapshots")
        pipelines = pinned.BATCH_CASES | {"snapshot": pinned.SNAPSHOT}
        save_json("batches.json", {name: cases.batch_digests(overrides) for name, overrides in pipelines.items()})
        states = {}
        for name, overrides in pinned.STATES.items():
            loader = headrace.load(*overrides).loader(workers=1)
            list(zip(range(3), loader, strict=False))
            state = loader.state_dict()
            states[name] = {"state": state, "batches": pinned.resumed_digests(overrides, state)}
            loader.close()
        save_json("states.json", states)
        for name in pinned.RUNS:
            pinned.train_to(2, name)
            keep(name)
        pinned.predict_scenes()
        keep("predictions")
        for name in pinned.RUNS:
            pinned.train_to(4, name)
            shutil.copy(f"{name}/model.pt", PINNED / f"{name}_resumed.pt")


if __name__ == "__main__":
    main()
