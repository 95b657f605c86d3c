"""Tells from a folder's files which `pack.format` it has, and stops where its annotations could go unread."""

import posixpath
import re
from collections import defaultdict

from headrace.convert.folders import images_among, split_kind, split_of
from headrace.convert.masks import masks_beside_images
from headrace.convert.pairing import IMAGE_FOLDERS, MASK_FOLDERS, VOC_IMAGES, VOC_MASK_FOLDERS, Folder, keys_of, role_of
from headrace.convert.yolo_config import is_described
from headrace.errors import HeadraceError

_MOST_LOOKED_INTO = 20
_TABLE_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".txt", ".xml")


def layout_of(folder: Folder) -> str:
    """The `pack.format` of a folder."""
    layout = _by_names_of_folders(folder) or _by_files_near_images(folder)
    if layout != "yolo":
        _refuse_files_about_many_images(folder, layout)
    if layout == "folder":
        _refuse_masks_as_a_class(folder)
    return layout


def _by_names_of_folders(folder: Folder) -> str | None:
    of_images = set(map(role_of, images_among(folder.files)))
    if not of_images.intersection(IMAGE_FOLDERS):
        return None
    is_voc, keys = VOC_IMAGES in of_images, set(folder.photos().values())
    xml_keys = keys_of(path for path in folder.ending_in(".xml") if role_of(path) == "annotations").values()
    if xml_keys and (is_voc or keys.intersection(xml_keys)):
        return "voc"
    if is_voc and of_images.intersection(VOC_MASK_FOLDERS):
        return "voc_masks"
    has_masks = of_images.intersection(MASK_FOLDERS)
    texts = keys_of(path for path in folder.ending_in(".txt") if role_of(path) == "labels").values()
    if texts and (not has_masks or keys.intersection(texts)):
        return "yolo"
    return "masks" if has_masks else None


def _by_files_near_images(folder: Folder) -> str:
    """Look into the largest files that are named like images, since captions and the like are no annotations."""
    images = folder.photos()
    names = {posixpath.basename(key) for key in images.values()}
    for layout, suffix in (("yolo", ".txt"), ("voc", ".xml")):
        near = [path for path, key in keys_of(folder.ending_in(suffix)).items() if posixpath.basename(key) in names]
        near.sort(key=lambda path: -folder.sizes[path])
        if found := next(filter(folder.holds_objects, near[:_MOST_LOOKED_INTO]), None):
            if _has_class_folders(images) and not (layout == "yolo" and is_described(folder)):
                raise HeadraceError(
                    f"pack.source={folder.root} has folders that could be classes, and boxes such as {found}. Set "
                    f"pack.format={layout} for the boxes, or pack.format=folder for the classes."
                )
            return layout
    in_masks = keys_of(path for path in images_among(folder.files) if role_of(path) == "masks" and path not in images)
    if masks_beside_images(images) or (in_masks and names.issuperset(map(posixpath.basename, in_masks.values()))):
        return "masks"
    return "voc" if VOC_IMAGES in map(role_of, images) else "folder"


def _has_class_folders(images: dict[str, str]) -> bool:
    """Return whether the images lie in several folders, apart from those named like splits or `images`."""
    return len({tuple(name for name in key.split("/")[:-1] if not split_of(f"{name}/")) for key in images.values()}) > 1


def _without_class(images: dict[str, str]) -> dict[str, str]:
    """The images whose folders give no class. Beside classes, a test split is expected to have none."""
    if not _has_class_folders(images):
        return images
    bare = {path: key for path, key in images.items() if key.count("/") == 1}
    return {path: key for path, key in bare.items() if split_kind(split_of(key)) in ("train", "val", "dev")}


def _refuse_masks_as_a_class(folder: Folder) -> None:
    """Raise if a folder beside `images` has pictures of just the same names."""
    stems = defaultdict(set)
    for path in images_among(folder.files):
        stems[posixpath.dirname(path)].add(posixpath.splitext(posixpath.basename(path))[0])
    for images in [name for name in stems if posixpath.basename(name).lower() in IMAGE_FOLDERS]:
        for other in stems.keys() - {images}:
            if posixpath.dirname(other) == posixpath.dirname(images) and stems[other] == stems[images]:
                raise HeadraceError(
                    f"In pack.source={folder.root}, {other} has a picture for each in {images}. If those are masks, "
                    "rename that folder `masks`. If the two are classes, set pack.format=folder."
                )


def _refuse_files_about_many_images(folder: Folder, layout: str) -> None:
    """Raise for COCO's files, and for a table that may hold the labels of images without classes."""
    found = next((path for path in folder.ending_in(".json") if path.startswith("annotations/")), None)
    if layout == "folder" and not found:
        images = keys_of(images_among(folder.files))
        keys, images = set(images.values()), _without_class(images)
        names = set(map(posixpath.basename, [*images, *images.values()]))
        names = {name for name in names if not name.isdigit()}  # any table holds numbers

        def is_about_images(path: str) -> bool:
            head = folder.head(path)
            if path.lower().endswith(".txt"):  # a name alone on its line has no label
                return any(posixpath.basename(name) in names for name in re.findall(r"^([^\s,]+)[ \t,]+\S", head, re.M))
            has_boxes = folder.holds_objects(path) or re.search(r'"annotations"\s*:|"date_captured"|\bxmin\b', head)
            return bool(has_boxes or names.intersection(re.split(r"""[\n\t,;|"'/\\]""", head)))

        captions = {path for path, key in keys_of(folder.ending_in(".txt")).items() if key in keys}
        tables = [path for path in folder.ending_in(*_TABLE_SUFFIXES) if path not in captions]
        tables.sort(key=lambda path: -folder.sizes[path])
        found = next(filter(is_about_images, tables[:_MOST_LOOKED_INTO]), None)
    if found:
        raise HeadraceError(
            f"pack.source={folder.root} holds {found}, which would go unread. Give such a file, in COCO's format, CSV "
            f"or JSON Lines, as pack.source, with a table's column of paths as data.columns.image. Or set "
            f"pack.format={layout} to pack the folder without it."
        )
