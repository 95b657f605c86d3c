"""What the readers of folders with annotations share: telling their layouts apart, and pairing files by name."""

import posixpath
from collections.abc import Iterable, Sequence

import pyarrow as pa

from headrace.convert.folders import images_among, is_visible, split_of

VOC_IMAGES, VOC_BOXES, VOC_MASKS = "JPEGImages", "Annotations", "SegmentationClass"
IMAGE_FOLDERS = ("images", "image", "img", "imgs", "img_dir")
MASK_FOLDERS = ("masks", "mask", "annotations", "ann_dir", "labels", "trimaps")
LISTS_OF_NAMES = ("classes.txt", "obj.names", "classes.names")  # of YOLO's classes


def layout_of(paths: Sequence[str]) -> str:
    """The `pack.format` of a folder that holds these files."""
    images = images_among(paths)
    if lying_in(images, [VOC_IMAGES]):
        has_boxes = lying_in((path for path in paths if path.lower().endswith(".xml")), [VOC_BOXES])
        return "voc_masks" if lying_in(images, [VOC_MASKS]) and not has_boxes else "voc"
    in_xml = set(lying_in((path for path in paths if path.lower().endswith(".xml")), [VOC_BOXES]).values())
    if in_xml & set(lying_in(images, IMAGE_FOLDERS).values()):
        return "voc"
    # Class folders may have text files beside their images too.
    folders = {posixpath.basename(posixpath.dirname(path)) for path in images if not split_of(path)}
    has_names = any(posixpath.basename(path) in LISTS_OF_NAMES for path in paths)
    if has_names and len(folders) <= 1 and {f"{posixpath.splitext(path)[0]}.txt" for path in images} & set(paths):
        return "yolo"
    if lying_in(images, ["images"]) and lying_in((path for path in paths if path.endswith(".txt")), ["labels"]):
        return "yolo"
    return "masks" if lying_in(images, IMAGE_FOLDERS) and lying_in(images, MASK_FOLDERS) else "folder"


def lying_in(paths: Iterable[str], folders: Sequence[str]) -> dict[str, str]:
    """The files under a folder of one of these names, each with its key: its path without that folder and its suffix.

    An image and its annotation have the same key. Case does not count in the folder's name.
    """
    wanted, keys = {folder.lower() for folder in folders}, {}
    for path in filter(is_visible, paths):
        parts = posixpath.splitext(path)[0].split("/")
        if found := [number for number, name in enumerate(parts[:-1]) if name.lower() in wanted]:
            keys[path] = "/".join(parts[: found[-1]] + parts[found[-1] + 1 :])
    return keys


def path_columns(paths: Sequence[str], splits: Sequence[str | None] = ()) -> dict[str, pa.Array]:
    """`path` and, if `splits` or else the folders give any, `split`."""
    splits = splits if any(splits) else [split_of(path) for path in paths]
    columns = {"path": pa.array([path.encode(errors="replace").decode() for path in paths])}
    return columns | ({"split": pa.array([split or "other" for split in splits])} if any(splits) else {})


def left_out(paths: Iterable[str], why: str) -> list[str]:
    """A note on these files, if there are any."""
    listed = sorted(paths)
    return [f"Left out {len(listed):,} {why}, such as {listed[0]}."] if listed else []
