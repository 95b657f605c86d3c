"""Reads a folder of images: `class/image`, `split/class/image`, or images alone."""

import re
import unicodedata

import pyarrow as pa

from headrace.convert.source import Source
from headrace.errors import HeadraceError
from headrace.lake.partitions import typed
from headrace.lake.storage import Storage
from headrace.order.draws import derive, permutation
from headrace.urls import redact_url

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
# Such as train, val2017, seg_test or training_set.
_SPLIT = re.compile(r"(?:[a-z]+_)?(train|val|dev|test)(?:ing|id|idation)?(?:[_-]?(?:\d+|set|data|images))?", re.I)
_VOC_IMAGES = "JPEGImages"


def read_folder(storage: Storage, root: str, *, may_be_other_layout: bool = True) -> Source:
    """Return a row for each image: its `path`, and its `split` and `label` where the folders give them.

    The rows come in a fixed shuffled order, so that every row group holds many classes. With `may_be_other_layout`, a
    folder that looks like a detection data set is refused.
    """
    listed = sorted(storage.walk(root))
    visible = [path for path in listed if not any(part.startswith((".", "__MACOSX")) for part in path.split("/"))]
    paths = [path for path in visible if path.lower().endswith(_SUFFIXES)]
    if not paths:
        raise HeadraceError(
            redact_url(f"pack.source={root} holds no images. Give a folder of them, or a .csv, .jsonl or COCO .json.")
        )
    left_out = sorted(set(listed) - set(paths))
    notes = []
    if left_out:
        notes.append(f"Left out {len(left_out):,} file(s) that are hidden or not images, such as {left_out[0]}.")

    paths = [paths[number] for number in permutation(derive("pack"), len(paths))]
    # macOS decomposes accents in file names, which would make two classes of one.
    folders = [unicodedata.normalize("NFC", path.encode(errors="replace").decode()).split("/")[:-1] for path in paths]
    columns = {"path": pa.array([path.encode(errors="replace").decode() for path in paths])}
    if may_be_other_layout:
        _refuse_detection_layout(root, paths, left_out)
    if _has_splits(root, folders):
        columns["split"] = pa.array([names.pop(0) for names in folders])
    if any(folders):
        splits = columns["split"].to_pylist() if "split" in columns else [""] * len(paths)
        _check_all_labelled(root, paths, splits, folders)
        columns["label"] = typed([names[0] if names else None for names in folders])
        if len(classes := columns["label"].drop_null().unique()) == 1:
            notes.append(
                f"Every image has the same label, {classes[0]}. If the classes lie within that, pack it instead."
            )
    return Source(pa.table(columns), [f"{root}/{path}" for path in paths], notes)


def _has_splits(root: str, folders: list[list[str]]) -> bool:
    """Return whether the top folders are splits. Raises if only some are, since splits would then become classes."""
    tops = {names[0] if names else "" for names in folders}
    splits = {top for top in tops if _SPLIT.fullmatch(top)}
    kinds = {match[1].lower() for top in splits if (match := _SPLIT.fullmatch(top))}
    if splits == tops:
        return len(kinds) > 1 or all("_" not in top for top in tops)  # freight_train and bullet_train are classes
    has_classes = len({names[1] for names in folders if names[1:] and names[0] in splits}) > 1
    if tops - splits - {""} and (len(kinds) > 1 or (has_classes and len(tops) <= 3)):
        raise HeadraceError(
            f"{root} has the split {min(splits)} beside the folder {min(tops - splits - {''})}, which is none. Move "
            "that folder away, or pack each split by itself."
        )
    return False


def _refuse_detection_layout(root: str, images: list[str], others: list[str]) -> None:
    """Raise for Pascal VOC's or YOLO's folders, whose names are not classes."""
    has_yolo_labels = any("/labels/" in f"/{path}" and path.endswith(".txt") for path in others)
    for folder, layout in {_VOC_IMAGES: "Pascal VOC", **({"images": "YOLO"} if has_yolo_labels else {})}.items():
        if any(f"/{folder}/" in f"/{path}" for path in images):
            raise HeadraceError(
                f"pack.source={root} has the layout of {layout}, whose annotations are not read, and whose folder "
                f"{folder} is no class. Convert them to COCO JSON, or set pack.format=folder to pack it all the same."
            )


def _check_all_labelled(root: str, paths: list[str], splits: list[str], folders: list[list[str]]) -> None:
    """Raise if only some images of a split are in class folders. A whole split without classes is a test set."""
    labelled_splits = {split for split, names in zip(splits, folders, strict=True) if names}
    for path, split, names in zip(paths, splits, folders, strict=True):
        if not names and split in labelled_splits:
            raise HeadraceError(
                redact_url(f"{root}/{path} is in no class folder, though other images are. Move it into one, or away.")
            )
