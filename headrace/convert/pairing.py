"""Pairs the images of a folder with their annotations by name, and refuses annotations that nothing would use."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from headrace.convert.folders import IMAGE_SUFFIXES, images_among, is_visible
from headrace.convert.source import decode
from headrace.errors import HeadraceError
from headrace.lake.storage import Storage

VOC_IMAGES = "jpegimages"
IMAGE_FOLDERS = ("images", "image", "img", "imgs", "img_dir", VOC_IMAGES)
MASK_FOLDERS = ("masks", "mask", "annotations", "ann_dir", "labels", "trimaps", "annotation", "label", "gt")
VOC_MASK_FOLDERS = ("segmentationclass",)
_ANNOTATION_FOLDERS = (*MASK_FOLDERS, *VOC_MASK_FOLDERS, "segmentationobject", "xmls", "xml")
_ROLES = {*IMAGE_FOLDERS, *_ANNOTATION_FOLDERS}
# What shows that a file holds an object, by its suffix.
_NUMBER = r"[ \t,]+[-+]?[\d.]+([eE][-+]?\d+)?"
_OBJECT = {
    # A class and its numbers or, as in DOTA, four corners and then the class.
    ".txt": re.compile(rf"^[ \t]*[^\s,]+(({_NUMBER}){{4,}}[\s,]*?$|({_NUMBER}){{7}}[ \t,])", re.M),
    ".xml": re.compile(r"<(object|bndbox|xmin|box|polygon)\b", re.I),
    ".json": re.compile(r'"(bbox|bboxes|boxes|points|polygon|segmentation)"\s*:'),
}


class Folder:
    """The visible files under `pack.source`, by their paths from it."""

    def __init__(self, storage: Storage, root: str, encoding: str) -> None:
        self.storage, self.root, self.encoding = storage, root, encoding
        self.sizes = {path: stat.size for path, stat in sorted(storage.walk(root).items())}
        self.files = list(filter(is_visible, self.sizes))

    def url(self, path: str) -> str:
        return f"{self.root}/{path}"

    def text(self, path: str) -> str:
        return decode(self.storage.read(self.url(path)), self.url(path), self.encoding)

    def ending_in(self, *suffixes: str) -> list[str]:
        return [path for path in self.files if path.lower().endswith(suffixes)]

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
        images = images_among(self.files)
        keys = keys_of([path for path in images if role_of(path) not in _ANNOTATION_FOLDERS] or images)
        usual = {key for path, key in keys.items() if role_of(path) == usual_folder}
        return {path: key for path, key in keys.items() if key not in usual or role_of(path) == usual_folder}


def role_of(path: str) -> str | None:
    """The innermost of a file's folders that is named for what it holds, such as `labels`, in lower case."""
    return next((name for name in reversed(path.lower().split("/")[:-1]) if name in _ROLES), None)


def key_of(name: str) -> str:
    """What an image and its annotation share, given a path without its suffix.

    That is the path without folders such as `images` and `labels`, and without the `.jpg` of `a.jpg.txt`.
    """
    *folders, last = unicodedata.normalize("NFC", name).split("/")  # macOS decomposes accents
    if last.lower().endswith(IMAGE_SUFFIXES):
        last = last.rpartition(".")[0]
    return "/".join([*(folder for folder in folders if folder.lower() not in _ROLES), last])


def keys_of(paths: Iterable[str]) -> dict[str, str]:
    return {path: key_of(posixpath.splitext(path)[0]) for path in paths}


def by_key(keys: dict[str, str]) -> dict[str, list[str]]:
    paths = defaultdict(list)
    for path, key in keys.items():
        paths[key].append(path)
    return dict(paths)


def only_image(images: Sequence[str], annotation: str) -> str:
    if len(images) > 1:
        raise HeadraceError(f"{annotation} could belong to {images[0]} or to {images[1]}. Rename one, or move it away.")
    return images[0]


def pair_boxes(folder: Folder, images: dict[str, str], suffix: str) -> dict[str, str]:
    """Return the file with this suffix of each image that has one. Raises if any file's objects would be lost."""
    images_by_key, pairs = by_key(images), {}
    for key, paths in by_key(keys_of(folder.ending_in(suffix))).items():
        if key in images_by_key:
            path = _only_annotation(folder, paths)
            pairs[only_image(images_by_key[key], folder.url(path))] = path
    if not pairs:
        return {}
    annotated = {images[image] for image in pairs}
    for path, key in keys_of(folder.ending_in(*_OBJECT)).items():
        is_of_format = path.lower().endswith(suffix)
        if key not in annotated and (is_of_format or key in images_by_key) and folder.holds_objects(path):
            problem = "no image has its name" if is_of_format else f"the other images have theirs in {suffix} files"
            way_out = "Add or rename its image" if is_of_format else "Convert it"
            raise HeadraceError(f"{folder.url(path)} holds objects, but {problem}. {way_out}, or move it away.")
    return pairs


def _only_annotation(folder: Folder, paths: list[str]) -> str:
    """Choose among the files of one image. Copies, captions and empty files do no harm."""
    if len(paths) > 1:
        paths = (
            list(filter(folder.holds_objects, paths))
            or sorted(paths, key=lambda path: role_of(path) not in _ANNOTATION_FOLDERS)[:1]
        )
        if len({folder.storage.read(folder.url(path)) for path in paths}) > 1:
            raise HeadraceError(f"In {folder.root}, {' and '.join(paths)} differ, but are of one image. Keep one.")
    return paths[0]
