"""Tells from a folder's files which `pack.format` it has, and stops where its annotations could go unread."""

import re
from collections.abc import Callable, Iterable
from posixpath import basename, dirname, splitext

from headrace.convert.folder import (
    IMAGE_FOLDERS,
    MASK_FOLDERS,
    VOC_IMAGES,
    VOC_MASKS,
    Folder,
    grouped,
    masks_beside_images,
    role_of,
    split_kind,
)
from headrace.convert.yolo_config import configs_in, lists_of_names
from headrace.errors import HeadraceError

_MOST_LOOKED_INTO = 20
_TABLE_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".txt", ".xml")


def layout_of(folder: Folder) -> str:
    """The `pack.format` of a folder."""
    photos = folder.photos()
    layout = _by_names_of_folders(folder, photos) or _by_files_near_images(folder, photos)
    of_coco = next((path for path in folder.ending_in(".json") if path.startswith("annotations/")), None)
    if layout != "yolo" and (unread := of_coco or (layout == "folder" and table_about_files(folder, folder.images))):
        raise HeadraceError(
            f"pack.source={folder.root} holds {unread}, which would go unread. Give such a file, in COCO's format, CSV "
            f"or JSON Lines, as pack.source, with a table's column of paths as data.columns.image. Or set "
            f"pack.format={layout} to pack the folder without it."
        )
    if layout == "folder":
        _refuse_masks_as_a_class(folder)
    return layout


def _by_names_of_folders(folder: Folder, photos: dict[str, str]) -> str | None:
    roles = set(map(role_of, folder.images))
    if roles.isdisjoint(IMAGE_FOLDERS):
        return None
    xmls = {key for path, key in folder.ending_in(".xml").items() if role_of(path) == "annotations"}
    if xmls and (VOC_IMAGES in roles or xmls.intersection(photos.values())):
        return "voc"
    if roles >= {VOC_IMAGES, VOC_MASKS}:
        return "voc_masks"
    has_masks = roles.intersection(MASK_FOLDERS)
    texts = {key for path, key in folder.ending_in(".txt").items() if role_of(path) == "labels"}
    if texts and (not has_masks or texts.intersection(photos.values())):
        return "yolo"
    return "masks" if has_masks else None


def _by_files_near_images(folder: Folder, photos: dict[str, str]) -> str:
    """Look into the files that are named like images, since captions and the like are no annotations."""
    names = set(map(basename, photos.values()))
    for layout, suffix in (("yolo", ".txt"), ("voc", ".xml")):
        near = [path for path, key in folder.ending_in(suffix).items() if basename(key) in names]
        if found := _among_largest(folder, near, folder.holds_objects):
            if _has_class_folders(photos) and not (layout == "yolo" and (lists_of_names(folder) or configs_in(folder))):
                raise HeadraceError(
                    f"pack.source={folder.root} has folders that could be classes, and boxes such as {found}. Set "
                    f"pack.format={layout} for the boxes, or pack.format=folder for the classes."
                )
            return layout
    masks = {basename(key) for path, key in folder.images.items() if path not in photos and role_of(path) == "masks"}
    if masks_beside_images(photos) or (masks and masks <= names):
        return "masks"
    return "voc" if VOC_IMAGES in map(role_of, photos) else "folder"


def _among_largest(folder: Folder, paths: Iterable[str], is_wanted: Callable[[str], bool]) -> str | None:
    return next(filter(is_wanted, sorted(paths, key=lambda path: -folder.sizes[path])[:_MOST_LOOKED_INTO]), None)


def _has_class_folders(images: dict[str, str]) -> bool:
    """Return whether the images lie in several folders, apart from those named like splits or `images`."""
    return len({tuple(name for name in key.split("/")[:-1] if not split_kind(name)) for key in images.values()}) > 1


def table_about_files(folder: Folder, images: dict[str, str]) -> str | None:
    """Find a file that may hold the labels of images, or of sounds or videos, whose folders give no class."""
    keys = set(images.values())
    if _has_class_folders(images):  # beside classes, a test split is expected to have none
        images = {path: key for path, key in images.items() if split_kind(dirname(key)) in ("train", "val", "dev")}
    names = {name for name in map(basename, [*images, *images.values()]) if not name.isdigit()}  # any table has numbers

    def is_about_images(path: str) -> bool:
        head = folder.head(path)
        if path.lower().endswith(".txt"):  # a name alone on its line has no label
            return any(basename(name) in names for name in re.findall(r"^([^\s,]+)[ \t,]+\S", head, re.M))
        has_boxes = folder.holds_objects(path) or re.search(r'"annotations"\s*:|"date_captured"|\bxmin\b', head)
        return bool(has_boxes or names.intersection(re.split(r"""[\n\t,;|"'/\\]""", head)))

    captions = {path for path, key in folder.ending_in(".txt").items() if key in keys}
    return _among_largest(folder, sorted(folder.ending_in(*_TABLE_SUFFIXES).keys() - captions), is_about_images)


def _refuse_masks_as_a_class(folder: Folder) -> None:
    """Raise if a folder beside `images` has pictures of just the same names."""
    stems = grouped((splitext(basename(path))[0], dirname(path)) for path in folder.images)
    for images in [name for name in stems if basename(name).lower() in IMAGE_FOLDERS]:
        for other in stems.keys() - {images}:
            if dirname(other) == dirname(images) and set(stems[other]) == set(stems[images]):
                raise HeadraceError(
                    f"In pack.source={folder.root}, {other} has a picture for each in {images}. If those are masks, "
                    "rename that folder `masks`. If the two are classes, set pack.format=folder."
                )
