"""Reads a folder of images: `class/image`, `split/class/image`, or images alone."""

import re
import unicodedata
from collections.abc import Iterable

import pyarrow as pa

from headrace.convert.source import Chunk, Source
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


def is_visible(path: str) -> bool:
    return not any(part.startswith((".", "__MACOSX")) for part in path.split("/"))


def images_among(paths: Iterable[str]) -> list[str]:
    return sorted(path for path in paths if is_visible(path) and path.lower().endswith(_SUFFIXES))


def shuffled(paths: list[str]) -> list[str]:
    """A fixed order in which every row group holds many classes."""
    return [paths[number] for number in permutation(derive("pack"), len(paths))]


def split_of(path: str) -> str | None:
    """The last of a file's folders that is named like a split."""
    return next((name for name in reversed(path.split("/")[:-1]) if _SPLIT.fullmatch(name)), None)


def read_folder(storage: Storage, root: str) -> Source:
    """Return a row for each image: its `path`, and its `split` and `label` where the folders give them."""
    listed = sorted(storage.walk(root))
    paths = images_among(listed)
    if not paths:
        raise HeadraceError(
            redact_url(f"pack.source={root} holds no images. Give a folder of them, or a .csv, .jsonl or COCO .json.")
        )
    left_out = sorted(set(listed) - set(paths))
    notes = []
    if left_out:
        notes.append(f"Left out {len(left_out):,} file(s) that are hidden or not images, such as {left_out[0]}.")

    paths = shuffled(paths)
    # macOS decomposes accents in file names, which would make two classes of one.
    folders = [unicodedata.normalize("NFC", path.encode(errors="replace").decode()).split("/")[:-1] for path in paths]
    columns = {"path": pa.array([path.encode(errors="replace").decode() for path in paths])}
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
    return Source([Chunk(pa.table(columns), [f"{root}/{path}" for path in paths])], notes)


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


def _check_all_labelled(root: str, paths: list[str], splits: list[str], folders: list[list[str]]) -> None:
    """Raise if only some images of a split are in class folders. A whole split without classes is a test set."""
    labelled_splits = {split for split, names in zip(splits, folders, strict=True) if names}
    for path, split, names in zip(paths, splits, folders, strict=True):
        if not names and split in labelled_splits:
            raise HeadraceError(
                redact_url(f"{root}/{path} is in no class folder, though other images are. Move it into one, or away.")
            )
