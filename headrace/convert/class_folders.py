"""Reads a folder of images, sounds or videos: `class/file`, `split/class/file`, or files alone."""

import posixpath
import unicodedata

import pyarrow as pa

from headrace.convert.folder import Folder, shuffled, split_kind
from headrace.convert.rows import Chunk, Rows, left_out, refuse_too_large, upright_size
from headrace.errors import HeadraceError
from headrace.lake.partitions import typed


def read_image_folders(folder: Folder, *, is_chosen: bool) -> Rows:
    without_suffix = [path for path in folder.files if not posixpath.splitext(path)[1] and folder.sizes[path]]
    also_images = [path for path in without_suffix if upright_size(folder.storage.read(folder.url(path)))]
    if not (paths := [*folder.images, *also_images]):
        raise HeadraceError(
            f"pack.source={folder.root} holds no images. Give a folder of images, sounds, videos or .tar shards, or a "
            ".csv, .jsonl or COCO .json."
        )
    return read_class_folders(folder, paths, "image", "folder", is_chosen=is_chosen)


def read_class_folders(folder: Folder, paths: list[str], noun: str, kind: str, *, is_chosen: bool) -> Rows:
    """Return a row for each of these files: its `path`, and its `split` and `label` where the folders give them.

    `is_chosen` tells that the user has set `pack.format` to `kind`, and so has said that the top folders are classes.
    """
    root, paths = folder.root, shuffled(sorted(paths))
    largest = max(paths, key=folder.sizes.__getitem__)
    refuse_too_large(folder.url(largest), folder.sizes[largest])
    notes = left_out(folder.sizes.keys() - paths, f"file(s) that are hidden or not {noun}s")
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
        of_masks = " For images and their masks, give pack.images and pack.masks." if kind == "folder" else ""
        raise HeadraceError(
            f"{root} has splits below its top folders, as in {example}, and they would be mixed. Arrange "
            f"classes as split/class/{noun}.{of_masks} To take the top folders as classes all the same, set "
            f"pack.format={kind}."
        )
    labelled = {split for split, names in zip(splits, folders, strict=True) if names}  # a test split may not be
    for path, split, names in zip(paths, splits, folders, strict=True):
        if not names and split in labelled:
            raise HeadraceError(
                f"{root}/{path} is in no class folder, though other {noun}s are. Move it into one, or away."
            )
    if classes := {names[0] for names in folders if names}:
        columns["label"] = typed([names[0] if names else None for names in folders])
    if len(classes) == 1:
        if not is_chosen and len(_second_level(folders)) > 1:
            raise HeadraceError(
                f"Every {noun} of {root} would have the label {min(classes)}, though that folder has several within "
                f"it. If those are the classes, pack it instead. If not, set pack.format={kind}."
            )
        notes.append(f"Every {noun} has the same label, {min(classes)}.")
    file_bytes = {folder.url(path): folder.sizes[path] for path in paths}
    return Rows([Chunk(pa.table(columns), list(file_bytes))], notes, file_bytes=file_bytes)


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
