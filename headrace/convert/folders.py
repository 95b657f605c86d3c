"""Reads a folder of images: `class/image`, `split/class/image`, or images alone."""

import posixpath
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress

import pyarrow as pa

from headrace.convert.source import Chunk, Source, left_out, upright_size
from headrace.errors import HeadraceError
from headrace.lake.partitions import typed
from headrace.lake.storage import Storage
from headrace.order.draws import derive, permutation

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".mpo", ".jp2", ".j2k", ".png", ".apng", ".webp", ".gif", ".bmp"),
    *(".tif", ".tiff", ".avif", ".ppm", ".pgm", ".pbm", ".pnm"),
)
_UNREADABLE_SUFFIXES = (".heic", ".heif", ".jxl", ".dcm", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".tga", ".exr")
# Such as train, val2017, seg_test or training_set.
_SPLIT = re.compile(r"(?:[a-z]+_)?(train|val|dev|test)(?:ing|id|idation)?(?:[_-]?(?:\d+|set|data|images))?", re.I)


def is_visible(path: str) -> bool:
    return not any(part.startswith((".", "__MACOSX")) for part in path.split("/"))


def images_among(paths: Iterable[str]) -> list[str]:
    return sorted(path for path in paths if is_visible(path) and path.lower().endswith(IMAGE_SUFFIXES))


def shuffled(paths: list[str]) -> list[str]:
    """A fixed order in which every row group holds many classes."""
    return [paths[number] for number in permutation(derive("pack"), len(paths))]


def split_of(path: str) -> str | None:
    """The last of a file's folders that is named like a split."""
    return next((name for name in reversed(path.split("/")[:-1]) if _SPLIT.fullmatch(name)), None)


def split_kind(name: str | None) -> str | None:
    """`train`, `val`, `dev` or `test`, for a name such as val2017."""
    return match[1].lower() if (match := _SPLIT.fullmatch(name or "")) else None


def refuse_unreadable_images(root: str, files: Sequence[str]) -> None:
    """Raise for a photo in a format that cannot be trained on, unless it is there in another too."""
    readable = {posixpath.splitext(path)[0] for path in images_among(files)}
    for path in files:
        if path.lower().endswith(_UNREADABLE_SUFFIXES) and posixpath.splitext(path)[0] not in readable:
            raise HeadraceError(
                f"{root}/{path} is in a format that cannot be read. Convert it to JPEG or PNG, or move it away."
            )


def read_folder(storage: Storage, root: str, listed: Sequence[str], *, is_chosen: bool) -> Source:
    """Return a row for each image: its `path`, and its `split` and `label` where the folders give them.

    `is_chosen` tells that the user has set `pack.format=folder`, and so has said that the top folders are classes.
    """
    without_suffix = [path for path in listed if is_visible(path) and not posixpath.splitext(path)[1]]
    paths = sorted(images_among(listed) + [path for path in without_suffix if _is_image(storage, f"{root}/{path}")])
    if not paths:
        raise HeadraceError(
            f"pack.source={root} holds no images. Give a folder of them, or a .csv, .jsonl or COCO .json."
        )
    notes = left_out(set(listed) - set(paths), "file(s) that are hidden or not images")
    paths = shuffled(paths)
    texts = [path.encode(errors="replace").decode() for path in paths]
    # macOS decomposes accents in file names, which would make two classes of one.
    folders = [unicodedata.normalize("NFC", path).split("/")[:-1] for path in texts]
    columns = {"path": pa.array(texts)}
    splits = [""] * len(paths)
    if _has_splits(root, folders):
        splits = [names.pop(0) for names in folders]
        columns["split"] = pa.array(splits)
        # Where other splits have classes, a split's only folder `images` is none.
        labelled = {split for split, names in zip(splits, folders, strict=True) if names[:1] not in ([], ["images"])}
        if labelled:
            folders = [names if split in labelled else [] for split, names in zip(splits, folders, strict=True)]
    elif not is_chosen and len({split_kind(names[1]) for names in folders if names[1:]} - {None}) > 1:
        example = next(path for path, names in zip(paths, folders, strict=True) if names[1:] and split_kind(names[1]))
        raise HeadraceError(
            f"{root} has splits below its top folders, as in {example}, and they would be mixed. Arrange "
            "classes as split/class/image. For images and their masks, give pack.images and pack.masks. To take the "
            "top folders as classes all the same, set pack.format=folder."
        )
    if any(folders):
        _check_all_labelled(root, paths, splits, folders)
        columns["label"] = typed([names[0] if names else None for names in folders])
        if len(classes := columns["label"].drop_null().unique()) == 1:
            if not is_chosen and len({names[1] for names in folders if names[1:]}) > 1:
                raise HeadraceError(
                    f"Every image of {root} would have the label {classes[0]}, though that folder has several within "
                    "it. If those are the classes, pack it instead. If not, set pack.format=folder."
                )
            notes.append(f"Every image has the same label, {classes[0]}.")
    return Source([Chunk(pa.table(columns), [f"{root}/{path}" for path in paths])], notes)


def _is_image(storage: Storage, url: str) -> bool:
    with suppress(FileNotFoundError):  # a link to nothing
        return upright_size(storage.read(url)) is not None
    return False


def _has_splits(root: str, folders: list[list[str]]) -> bool:
    """Return whether the top folders are splits. Raises if only some are, since splits would then become classes."""
    tops = {names[0] if names else "" for names in folders}
    splits = {top for top in tops if _SPLIT.fullmatch(top)}
    kinds = set(map(split_kind, splits))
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
                f"{root}/{path} is in no class folder, though other images are. Move it into one, or away."
            )
