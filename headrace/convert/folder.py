"""Lists a folder to pack, tells from its files' names what they hold, and pairs images with their annotations."""

import io
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

from headrace.config.command_settings import Pack
from headrace.convert.lines import Lines
from headrace.errors import HeadraceError
from headrace.lake.storage import Storage
from headrace.order.draws import derive, permutation

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".mpo", ".jp2", ".j2k", ".png", ".apng", ".webp", ".gif", ".bmp"),
    *(".tif", ".tiff", ".avif", ".ppm", ".pgm", ".pbm", ".pnm"),
)
_UNREADABLE_SUFFIXES = (".heic", ".heif", ".jxl", ".dcm", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".tga", ".exr")
VOC_IMAGES, VOC_MASKS = "jpegimages", "segmentationclass"
IMAGE_FOLDERS = ("images", "image", "img", "imgs", "img_dir", VOC_IMAGES)
MASK_FOLDERS = ("masks", "mask", "annotations", "ann_dir", "labels", "trimaps", "annotation", "label", "gt")
_ANNOTATION_FOLDERS = (*MASK_FOLDERS, VOC_MASKS, "segmentationobject", "xmls", "xml")
_ROLES = {*IMAGE_FOLDERS, *_ANNOTATION_FOLDERS}
# Such as train, val2017, seg_test or training_set.
_SPLIT = re.compile(r"(?:[a-z]+_)?(train|val|dev|test)(?:ing|id|idation)?(?:[_-]?(?:\d+|set|data|images))?", re.I)
_without_ending = partial(re.compile(r"[_-](mask|label|seg|segmentation|gt)(_\d+)?$", re.I).sub, "")
_UNREAD_MASKS = (".npy", ".npz", ".mat", ".json", ".gz", ".nii")
_DRAFT = re.compile(r"(^|/)_[^/]+\.partial/")
# What shows that a file holds an object, by its suffix.
_NUMBER = r"[ \t,]+[-+]?[\d.]+([eE][-+]?\d+)?"
_OBJECT = {
    # A class and its numbers or, as in DOTA, four corners and then the class.
    ".txt": re.compile(rf"^[ \t]*[^\s,]+(({_NUMBER}){{4,}}[\s,]*?$|({_NUMBER}){{7}}[ \t,])", re.M),
    ".xml": re.compile(r"<(object|bndbox|xmin|box|polygon)\b", re.I),
    ".json": re.compile(r'"(bbox|bboxes|boxes|points|polygon|segmentation)"\s*:'),
}


class Folder:
    """The files under `root`, by their paths from it. A file's *key* is what an image and its annotation share."""

    def __init__(self, storage: Storage, root: str, encoding: str) -> None:
        self.storage, self.root, self.encoding = storage, root, encoding
        self.sizes = {path: stat.size for path, stat in sorted(storage.walk(root).items()) if not _DRAFT.search(path)}
        self.files = [path for path in self.sizes if not re.search(r"(^|/)(\.|__MACOSX)", path)]  # the visible ones
        self.images = self.ending_in(*IMAGE_SUFFIXES)

    def url(self, path: str) -> str:
        return f"{self.root}/{path}"

    def text(self, path: str) -> str:
        return read_text(self.storage, self.url(path), self.encoding)

    def ending_in(self, *suffixes: str) -> dict[str, str]:
        """The key of each visible file with one of these suffixes."""
        return {path: key_of(posixpath.splitext(path)[0]) for path in self.files if path.lower().endswith(suffixes)}

    def head(self, path: str) -> str:
        """The ASCII in a file's first bytes, which is enough to tell what it is."""
        size = min(self.sizes[path], 2**16)
        content = self.storage.read(self.url(path), 0, size) if size else b""
        return content.decode("ascii", errors="ignore").replace("\0", "").replace("\r", "\n")

    def holds_objects(self, path: str) -> bool:
        pattern = _OBJECT.get(posixpath.splitext(path)[1].lower())
        return bool(pattern and pattern.search(self.head(path)))

    def photos(self, usual_folder: str = "images") -> dict[str, str]:
        """The key of each image, apart from masks and the like, and from namesakes of those in `usual_folder`."""
        keys = {path: key for path, key in self.images.items() if role_of(path) not in _ANNOTATION_FOLDERS}
        keys = keys or self.images
        usual = {key for path, key in keys.items() if role_of(path) == usual_folder}
        return {path: key for path, key in keys.items() if key not in usual or role_of(path) == usual_folder}

    def refuse_unreadable_images(self) -> None:
        self.refuse_unreadable(self.images, _UNREADABLE_SUFFIXES, "JPEG or PNG")

    def refuse_unreadable(self, files: Iterable[str], suffixes: Sequence[str], convert_to: str) -> None:
        """Raise for a file with one of these suffixes, unless it is also among `files`, in another format."""
        readable = {posixpath.splitext(path)[0] for path in files}
        for path in self.ending_in(*suffixes):
            if posixpath.splitext(path)[0] not in readable:
                way_out = f"Convert it to {convert_to}, or move it away."
                raise HeadraceError(f"{self.url(path)} is in a format that cannot be read. {way_out}")


def read_text(storage: Storage, url: str, encoding: str) -> str:
    return Lines(io.BytesIO(storage.read(url)), url, encoding).read()


def shuffled(paths: list[str]) -> list[str]:
    """A fixed order in which every row group holds many classes."""
    return [paths[number] for number in permutation(derive("pack"), len(paths))]


def split_of(path: str) -> str | None:
    """The last of a file's folders that is named like a split."""
    return next(filter(split_kind, reversed(path.split("/")[:-1])), None)


def split_kind(name: str | None) -> str | None:
    """`train`, `val`, `dev` or `test`, for a name such as val2017."""
    return match[1].lower() if (match := _SPLIT.fullmatch(name or "")) else None


def role_of(path: str) -> str | None:
    """The innermost of a file's folders that is named for what it holds, such as `labels`, in lower case."""
    return next((name for name in reversed(path.lower().split("/")[:-1]) if name in _ROLES), None)


def key_of(name: str) -> str:
    """Given a path without its suffix, drop folders such as `images` and `labels`, and the `.jpg` of `a.jpg.txt`."""
    *folders, last = unicodedata.normalize("NFC", name).split("/")  # macOS decomposes accents
    if last.lower().endswith(IMAGE_SUFFIXES):
        last = last.rpartition(".")[0]
    return "/".join([*(folder for folder in folders if folder.lower() not in _ROLES), last])


def grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """Gather (member, group) pairs by group."""
    members = defaultdict(list)
    for member, group in pairs:
        members[group].append(member)
    return dict(members)


def _only_image(images: Sequence[str], annotation: str) -> str:
    if len(images) > 1:
        raise HeadraceError(f"{annotation} could belong to {images[0]} or to {images[1]}. Rename one, or move it away.")
    return images[0]


def pair_boxes(folder: Folder, images: dict[str, str], suffix: str) -> dict[str, str]:
    """Return the file with this suffix of each image that has one. Raises if any file's objects would be lost."""
    images_by_key, files = grouped(images.items()), grouped(folder.ending_in(suffix).items())
    chosen = {key: _only_annotation(folder, paths) for key, paths in files.items() if key in images_by_key}
    if not chosen:
        return {}
    for path, key in folder.ending_in(*_OBJECT).items():
        is_of_format = path.lower().endswith(suffix)
        if key not in chosen and (is_of_format or key in images_by_key) and folder.holds_objects(path):
            problem = "no image has its name" if is_of_format else f"the other images have theirs in {suffix} files"
            way_out = "Add or rename its image" if is_of_format else "Convert it"
            raise HeadraceError(f"{folder.url(path)} holds objects, but {problem}. {way_out}, or move it away.")
    return {_only_image(images_by_key[key], folder.url(path)): path for key, path in chosen.items()}


def _only_annotation(folder: Folder, paths: list[str]) -> str:
    """Choose among the files of one image. Copies, captions and empty files do no harm."""
    filled = paths if len(paths) == 1 else list(filter(folder.holds_objects, paths))
    if len(filled) > 1 and len({folder.storage.read(folder.url(path)) for path in filled}) > 1:
        raise HeadraceError(f"In {folder.root}, {' and '.join(filled)} differ, but are of one image. Keep one.")
    return filled[0] if filled else max(paths, key=lambda path: role_of(path) in _ANNOTATION_FOLDERS)


def masks_beside_images(images: dict[str, str]) -> dict[str, str]:
    """Those of these files, with their keys, that are named for another, as `a_mask.png` is for `a.jpg`."""
    keys = set(images.values())
    named = {path: key for path, key in images.items() if (stem := _without_ending(key)) != key and stem in keys}
    return {path: key for path, key in named.items() if not path.lower().endswith((".jpg", ".jpeg"))}


def pair_masks(folder: Folder, config: Pack, *, is_voc: bool) -> tuple[dict[str, str], dict[str, str]]:
    """Return the key of every image, and the mask of those that have one, by URL. Raises if a mask would be lost."""

    def find(given: str | None, usual: Sequence[str], suffixes: Sequence[str]) -> dict[str, str]:
        top = Folder(folder.storage, given, folder.encoding) if given else folder
        return {top.url(path): key for path, key in top.ending_in(*suffixes).items() if given or role_of(path) in usual}

    images = find(config.images, [VOC_IMAGES] if is_voc else IMAGE_FOLDERS, IMAGE_SUFFIXES)
    if not images and not config.images:
        images = {folder.url(path): key for path, key in folder.photos().items()}
    annotations = find(config.masks, [VOC_MASKS] if is_voc else MASK_FOLDERS, IMAGE_SUFFIXES + _UNREAD_MASKS)
    pictures = {url: key for url, key in annotations.items() if url.lower().endswith(IMAGE_SUFFIXES)}
    masks = pictures or masks_beside_images(images)
    images = {url: key for url, key in images.items() if url not in masks}
    images_by_key, strays = grouped(images.items()), []
    mask_of: dict[str, str] = {}
    for url, key in masks.items():
        if not (own := images_by_key.get(key) or images_by_key.get(_without_ending(key))):
            strays.append(url)
        elif (other := mask_of.setdefault(_only_image(own, url), url)) != url:
            raise HeadraceError(f"{other} and {url} are both masks of one image. Move one away.")
    if not mask_of:
        way_out = (
            f"Rename them so that {min(images)} has one, in place of such as {min(masks)}."
            if images and masks
            else "Name their folders with pack.images and pack.masks or, for class folders, set pack.format=folder."
        )
        raise HeadraceError(f"pack.source={folder.root} has no image with a mask of its name. {way_out}")
    if strays:
        raise HeadraceError(f"The mask {strays[0]} has no image of its name. Add or rename its image, or move it away.")
    bare = {key for url, key in images.items() if url not in mask_of}
    for url, key in annotations.items():
        if url not in pictures and bare & {key, _without_ending(key)}:
            raise HeadraceError(f"The mask {url} is not an image. Save it as a PNG, or move it away.")
    return images, mask_of
