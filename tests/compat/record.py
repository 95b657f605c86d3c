"""Records what a release does, into the folder that the tests of this package compare with.

In a checkout of that release, with this package copied into its `tests/`:

    python -m tests.compat.record COCO_FOLDER

The pins of a release are never recorded again from later code. A later release gets a folder of its own.
"""

import contextlib
import dataclasses
import inspect
import json
import pkgutil
import re
import shutil
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import numpy as np
from matplotlib import cbook
from PIL import Image

from app.config import load_pipeline
from tests.compat import cases
from tests.compat.cases import PINNED
from tests.support.tables import ROOT, encode, write
from tests.support.texts import save_tokenizer, sentences

_ENCODINGS = [
    {"subsampling": 0},
    {"subsampling": 1},
    {"subsampling": 2},
    {"progressive": True},
    {"restart_marker_rows": 1},
    {"optimize": True, "quality": 40},
]


def write_lake(rows=24):
    """Cuts of one real photo, in every common JPEG layout, with a column for each task."""
    photo = Image.open(cbook.get_sample_data("grace_hopper.jpg"))
    rng, images, upright = np.random.default_rng(0), [], Image.Exif()
    upright[0x0112] = 6
    for row in range(rows):
        left, top, width, height = *rng.integers(0, 200, 2), *rng.integers(170, 310, 2)
        cut = photo.crop((left, top, left + width, top + height)).convert("L" if row % 11 == 5 else "RGB")
        images.append(encode(cut, **{"quality": 60} | _ENCODINGS[row % 6] | ({"exif": upright} if row == 8 else {})))
    columns = sentences(rows) | {
        "id": np.arange(rows),
        "image": images,
        "ids": [[2, *rng.integers(5, 45, row % 10).tolist(), 3] for row in range(rows)],
        "weight": rng.integers(1, 5, rows) / 2,
        "boxes": [[[10.0 + row, 20, 60, 70], [90, 80, 50, 40 + row]][: row % 3] for row in range(rows)],
        "box_names": [["cap", "medal"][: row % 3] for row in range(rows)],
    }
    for part, own in enumerate([slice(0, 12), slice(12, rows)]):
        write(PINNED / f"lake/part={part}/0.parquet", {name: values[own] for name, values in columns.items()}, 4)
    save_tokenizer(PINNED / "lake/_tokenizer")


def write_coco(folder):
    paths = sorted(Path(folder).rglob("*.jpg"))
    write(Path("coco/0.parquet"), {"image": [path.read_bytes() for path in paths], "label": [0] * len(paths)}, 10)


def public_names():
    """The classes, functions and constants that each module defines."""
    names = {}
    for package in map(import_module, ("app", "pipelines", "train")):
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            source = inspect.getsource(import_module(found.name))
            defined = re.findall(r"^(?:class |def )?([A-Za-z]\w*)(?:\(|:| =|, )", source, re.MULTILINE)
            names[found.name] = " ".join(name for name in defined if hasattr(sys.modules[found.name], name))
    return names


def exposed_members():
    """The public members of the documented objects, and of the objects that those hold, with their parameters."""
    documented = """pipelines.pipeline.Pipeline pipelines.streaming.feed.Feed pipelines.tasks.base.Samples
        pipelines.tasks.base.Made pipelines.tasks.base.Context pipelines.tasks.base.RowFailure pipelines.rows.Rows
        pipelines.images.column.ImageColumn train.tasks.base.Objective train.tasks.classify.Classifier
        pipelines.verdict.Account pipelines.fill.Split pipelines.core.plan.Plan pipelines.core.tickets.Course
        pipelines.core.ledger.Ledger pipelines.core.ledger.Fault pipelines.lake.index.Index
        pipelines.lake.storage.Storage pipelines.streaming.stream.Order pipelines.streaming.placement.Placement
        pipelines.streaming.placement.Demand train.run_dir.RunDir train.loop.Job"""
    members = {}
    for name in documented.split():
        kind = pkgutil.resolve_name(name)
        fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
        own = [member for member in [*vars(kind), *fields] if not member.startswith("_")]
        members[name] = {member: _parameters(getattr(kind, member, None)) for member in own}
    return members


def _parameters(member):
    return " ".join(inspect.signature(member).parameters) if inspect.isroutine(member) and callable(member) else ""


def examples():
    """Every block of code in the README, the manual and the notebooks, under the name of its file."""
    pages = {
        path: re.findall(r"^```(?:python|yaml|sh)\n.*?^```$", path.read_text(), re.DOTALL | re.MULTILINE)
        for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    }
    for path in sorted(ROOT.glob("notebooks/*.ipynb")):
        cells = [
            "".join(cell["source"]) for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"
        ]
        pages[path] = ["\n".join(["```python", *cells, "```"])]
    return "\n".join(
        f"## {path.relative_to(ROOT)}\n\n" + "\n\n".join(blocks) + "\n" for path, blocks in pages.items() if blocks
    )


def save_json(name, value):
    (PINNED / name).write_text(json.dumps(value, indent=1) + "\n")


def main(coco_folder):
    write_lake()
    (PINNED / "examples.txt").write_text(examples())
    for group in ("task", "schedule"):
        shutil.copytree(ROOT / "conf" / group, PINNED / "conf" / group)
    save_json("names.json", {"modules": public_names(), "members": exposed_members()})
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        cases.copy_lake()
        write_coco(coco_folder)
        load_pipeline(cases.SNAPSHOT)
        pipelines = cases.BATCH_CASES | cases.COCO_CASES | {"snapshot": cases.SNAPSHOT}
        save_json("batches.json", {name: cases.batch_digests(overrides) for name, overrides in pipelines.items()})
        without_locks = shutil.ignore_patterns(".lock")
        shutil.copytree("snapshots", PINNED / "snapshots", ignore=without_locks)
        for name, (overrides, stopped_at, resumed_to) in cases.RUNS.items():
            cases.train_to(stopped_at, name, overrides)
            shutil.copytree(name, PINNED / name, ignore=without_locks)
            cases.train_to(resumed_to, name, overrides)
            shutil.copy(f"{name}/model.pt", PINNED / f"{name}_resumed.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
