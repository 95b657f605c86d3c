"""Reads Pascal VOC's layout: an XML file of boxes for each image, and lists of each split's images."""

import math
import posixpath
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from xml.etree import ElementTree

import pyarrow as pa

from headrace.convert.folders import images_among, is_visible, shuffled
from headrace.convert.layouts import IMAGE_FOLDERS, VOC_BOXES, VOC_IMAGES, left_out, lying_in, path_columns
from headrace.convert.source import BOXES, Chunk, Source, read_text
from headrace.errors import HeadraceError
from headrace.lake.storage import Storage

_SPLITS = ("trainval", "test", "train", "val")  # an image that is in several gets the last


class _Annotation(NamedTuple):
    size: tuple[int, int]  # width, height; zeros if the file has none
    boxes: list[list[float]]  # x, y, width, height
    labels: list[str]
    difficult: list[bool]


def read_voc(storage: Storage, root: str, listed: Sequence[str], encoding: str) -> Source:
    """An image's XML has its name, and lies beside it or in the folder `Annotations`."""
    images = _by_key(images_among(listed), [VOC_IMAGES, *IMAGE_FOLDERS])
    annotations = _by_key([path for path in listed if is_visible(path) and path.lower().endswith(".xml")], [VOC_BOXES])
    keys = shuffled(sorted(images.keys() & annotations.keys()))
    if not keys:
        raise HeadraceError(
            f"pack.source={root} has no image with an XML file of its name, as in Pascal VOC. To take its folders as "
            "classes, set pack.format=folder."
        )
    paths = [images[key] for key in keys]
    with ThreadPoolExecutor(storage.threads) as pool:
        parsed = list(pool.map(lambda key: _parse(storage, f"{root}/{annotations[key]}"), keys))
    columns = path_columns(paths, listed_splits(storage, root, listed, keys, "Main", encoding)) | {
        "boxes": pa.array([own.boxes for own in parsed], BOXES),
        "label": pa.array([own.labels for own in parsed], pa.list_(pa.string())),
        "difficult": pa.array([own.difficult for own in parsed], pa.list_(pa.bool_())),
    }
    unpaired = [path for key, path in images.items() if key not in annotations and "Segmentation" not in path]
    notes = left_out(unpaired, "image(s) without an XML file")
    notes += left_out((path for key, path in annotations.items() if key not in images), "XML file(s) without an image")
    if any("/SegmentationClass/" in f"/{path}" for path in listed):
        notes.append("These are the boxes. For the masks in SegmentationClass, set pack.format=voc_masks.")
    urls = [f"{root}/{path}" for path in paths]
    sizes = {url: own.size for url, own in zip(urls, parsed, strict=True) if own.boxes and all(own.size)}
    return Source([Chunk(pa.table(columns), urls)], notes, sizes)


def _by_key(paths: Sequence[str], folders: Sequence[str]) -> dict[str, str]:
    keys = lying_in(paths, folders)
    return {keys.get(path, posixpath.splitext(path)[0]): path for path in paths}


def listed_splits(
    storage: Storage, root: str, listed: Sequence[str], keys: Sequence[str], kind: str, encoding: str
) -> list[str | None]:
    """The split of each key, from the files in `ImageSets/<kind>`."""
    splits: dict[str, str] = {}
    for split in _SPLITS:
        for path in listed:
            if f"/{path}".endswith(ending := f"/ImageSets/{kind}/{split}.txt"):
                folder, lines = f"/{path}".removesuffix(ending), read_text(storage, f"{root}/{path}", encoding)
                splits |= {f"{folder}/{name.strip()}"[1:]: split for name in lines.splitlines()}
    return [splits.get(key) for key in keys]


def _parse(storage: Storage, url: str) -> _Annotation:
    def number(element: ElementTree.Element, path: str, default: str = "") -> float:
        text = (element.findtext(path) or "").strip() or default
        try:
            if math.isfinite(value := float(text)):
                return value
        except ValueError:
            pass
        raise HeadraceError(f"In {url}, {path} is {text[:40]!r}, not a number.")

    try:
        tree = ElementTree.fromstring(storage.read(url))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise HeadraceError(
            f"{url} is not Pascal VOC's XML, or not in the encoding that it declares: {error}."
        ) from None
    if tree.tag != "annotation":
        raise HeadraceError(f"{url} is not Pascal VOC's XML, which begins with <annotation>.")
    found = _Annotation((int(number(tree, "size/width", "0")), int(number(tree, "size/height", "0"))), [], [], [])
    for thing in tree.findall("object"):
        left, top, right, bottom = (number(thing, f"bndbox/{name}") for name in ("xmin", "ymin", "xmax", "ymax"))
        if not (name := (thing.findtext("name") or "").strip()):
            raise HeadraceError(f"In {url}, an object has no name.")
        found.boxes.append([left, top, right - left, bottom - top])
        found.labels.append(name)
        found.difficult.append((thing.findtext("difficult") or "").strip().lower() in ("1", "true"))
    return found
