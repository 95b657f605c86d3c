"""Reads a folder of images: `class/image`, `split/class/image`, or images alone."""

import unicodedata

import pyarrow as pa

from pipelines.core.draws import derive, permutation
from pipelines.core.errors import HeadraceError
from pipelines.lake.partitions import typed
from pipelines.lake.storage import Storage, shown
from pipelines.packing.source import Source

_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".webp",
    ".gif",
    ".bmp",
    ".tif",
    ".tiff",
    ".avif",
    ".mpo",
    ".ppm",
    ".pgm",
    ".jp2",
)
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}


def read_folder(storage: Storage, root: str) -> Source:
    """The rows come in a fixed mixed order, so that every row group holds many classes."""
    listed = sorted(storage.walk(root))
    visible = [path for path in listed if not any(part.startswith((".", "__MACOSX")) for part in path.split("/"))]
    paths = [path for path in visible if path.lower().endswith(_SUFFIXES)]
    if not paths:
        raise HeadraceError(
            shown(f"pack.source={root} holds no images. Give a folder of them, or a .csv, .jsonl or COCO .json.")
        )
    others = sorted(set(listed) - set(paths))
    notes = [f"Left out {len(others):,} file(s) that are hidden or not images, such as {others[0]}."] if others else []

    paths = [paths[place] for place in permutation(derive("pack"), len(paths))]
    # macOS decomposes accents in file names, which would make two classes of one.
    folders = [unicodedata.normalize("NFC", path.encode(errors="replace").decode()).split("/")[:-1] for path in paths]
    columns = {"path": pa.array([path.encode(errors="replace").decode() for path in paths])}
    if all(names and names[0].lower() in _SPLITS for names in folders):
        columns["split"] = pa.array([names.pop(0) for names in folders])
    if any(folders):
        splits = columns["split"].to_pylist() if "split" in columns else [""] * len(paths)
        labelled = {split for split, names in zip(splits, folders, strict=True) if names}
        for path, split, names in zip(paths, splits, folders, strict=True):
            if not names and split in labelled:  # a whole split without classes is a test set
                raise HeadraceError(
                    shown(f"{root}/{path} is in no class folder, though other images are. Move it into one, or away.")
                )
        columns["label"] = typed([names[0] if names else None for names in folders])
    return Source(pa.table(columns), [f"{root}/{path}" for path in paths], notes)
