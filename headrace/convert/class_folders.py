"""Reads a folder of images: `class/image`, `split/class/image`, or images alone."""

import posixpath
import unicodedata

import pyarrow as pa

from headrace.convert.folder import Folder, shuffled, split_kind
from headrace.convert.rows import Chunk, Rows, left_out, upright_size
from headrace.errors import HeadraceError
from headrace.lake.partitions import typed


def read_class_folders(folder: Folder, *, is_chosen: bool) -> Rows:
    """Return a row for each image: its `path`, and its `split` and `label` where the folders give them.

    `is_chosen` tells that the user has set `pack.format=folder`, and so has said that the top folders are classes.
    """
    root = folder.root
    without_suffix = [path for path in folder.files if not posixpath.splitext(path)[1] and folder.sizes[path]]
    also_images = [path for path in without_suffix if upright_size(folder.storage.read(folder.url(path)))]
    if not (paths := shuffled(sorted([*folder.images, *also_images]))):
        raise HeadraceError(
            f"pack.source={root} holds no images. Give a folder of them, or a .csv, .jsonl or COCO .json."
        )
    notes = left_out(folder.sizes.keys() - paths, "file(s) that are hidden or not images")
    columns = {"path": [path.encode(errors="replace").decode() for path in paths]}
    # macOS decomposes accents in file names, which would make two classes of one.
    folders = [unicodedata.normalize("NFC", path).split("/")[:-1] for path in columns["path"]]
    splits = [""] * len(paths)
    if _has_splits(root, folders):
        columns["split"] = splits = [names.pop(0) for names in folders]
        # Where other splits have classes, a split's only folder `images` is none.
        if labelled := {split for split, names in zip(splits, folders, strict=True) if names and names[0] != "images"}:
            folders = [names if split in labelled else [] for split, names in zip(splits, folders, strict=True)]
    elif not is_chosen and len(set(map(split_kind, _second_level(folders))) - {None}) > 1:
        example = next(path for path, names in zip(paths, folders, strict=True) if names[1:] and split_kind(names[1]))
        raise HeadraceError(
            f"{root} has splits below its top folders, as in {example}, and they would be mixed. Arrange "
            "classes as split/class/image. For images and their masks, give pack.images and pack.masks. To take the "
            "top folders as classes all the same, set pack.format=folder."
        )
    labelled = {split for split, names in zip(splits, folders, strict=True) if names}  # a test split may not be
    for path, split, names in zip(paths, splits, folders, strict=True):
        if not names and split in labelled:
            raise HeadraceError(
                f"{root}/{path} is in no class folder, though other images are. Move it into one, or away."
            )
    if classes := {names[0] for names in folders if names}:
        columns["label"] = typed([names[0] if names else None for names in folders])
    if len(classes) == 1:
        if not is_chosen and len(_second_level(folders)) > 1:
            raise HeadraceError(
                f"Every image of {root} would have the label {min(classes)}, though that folder has several within "
                "it. If those are the classes, pack it instead. If not, set pack.format=folder."
            )
        notes.append(f"Every image has the same label, {min(classes)}.")
    return Rows([Chunk(pa.table(columns), list(map(folder.url, paths)))], notes)


def _second_level(folders: list[list[str]]) -> set[str]:
    return {names[1] for names in folders if names[1:]}


def _has_splits(root: str, folders: list[list[str]]) -> bool:
    """Return whether the top folders are splits. Raises if only some are, since splits would then become classes."""
    tops = {names[0] if names else "" for names in folders}
    splits = set(filter(split_kind, tops))
    has_kinds = len(set(map(split_kind, splits))) > 1
    if splits == tops:
        return has_kinds or all("_" not in top for top in tops)  # freight_train and bullet_train are classes
    has_classes = len({names[1] for names in folders if names[1:] and names[0] in splits}) > 1
    if (others := tops - splits - {""}) and (has_kinds or (has_classes and len(tops) <= 3)):
        raise HeadraceError(
            f"{root} has the split {min(splits)} beside the folder {min(others)}, which is none. Move "
            "that folder away, or pack each split by itself."
        )
    return False
