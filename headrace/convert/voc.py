"""Reads Pascal VOC's layout: an XML file of boxes for each image, and lists of each split's images."""

import math
import re
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa
from lxml import etree

from headrace.convert.folders import shuffled
from headrace.convert.pairing import VOC_IMAGES, VOC_MASK_FOLDERS, Folder, pair_boxes, role_of
from headrace.convert.source import BOXES, Chunk, Source, decode, left_out
from headrace.convert.split_lists import Splits
from headrace.errors import HeadraceError
from headrace.lake.threads import in_parallel

# By a BOM, or in words.
_STATES_ITS_ENCODING = re.compile(rb"\xef\xbb\xbf|\xff\xfe|\xfe\xff|\0?<\0|<\?xml[^>]*encoding")
_SHAPES = {"object", "bndbox", "robndbox", "bbox", "box", "polygon", "xmin"}


class _Annotation(NamedTuple):
    size: tuple[int, int]  # width, height; zeros if the file has none
    boxes: list[list[float]]  # x, y, width, height
    labels: list[str]
    difficult: list[bool]


def read_voc(folder: Folder) -> Source:
    """An image's XML has its name, and lies beside it or in the folder `Annotations`.

    An image without one has no box if a list gives it for training or validation. Any other was never annotated.
    """
    images = folder.photos(VOC_IMAGES)
    if not (annotations := pair_boxes(folder, images, ".xml")):
        raise HeadraceError(
            f"pack.source={folder.root} has no image with an XML file of its name, as in Pascal VOC. To take its "
            "folders as classes, set pack.format=folder."
        )
    splits = Splits(folder, images, annotations)
    splits.add_usual_lists("Main")
    background = {path for path, split in splits.listed().items() if split != "test"} - annotations.keys()
    paths = shuffled(sorted([*annotations, *background], key=lambda path: (images[path], path)))

    def read(path: str) -> _Annotation:
        return _Annotation((0, 0), [], [], []) if path in background else _parse(folder, annotations[path])

    parsed = in_parallel(folder.storage.threads, read, paths)
    columns = splits.columns(paths) | {
        "boxes": pa.array([own.boxes for own in parsed], BOXES),
        "label": pa.array([own.labels for own in parsed], pa.list_(pa.string())),
        "difficult": pa.array([own.difficult for own in parsed], pa.list_(pa.bool_())),
    }
    notes = left_out(images.keys() - set(paths), "image(s) without an XML file")
    if background:
        notes.append(f"{len(background):,} listed image(s) have no XML file, and so no box, such as {min(background)}.")
    if any(role_of(path) in VOC_MASK_FOLDERS for path in folder.files):
        notes.append("These are the boxes. For the masks in SegmentationClass, set pack.format=voc_masks.")
    urls = list(map(folder.url, paths))
    sizes = {url: own.size for url, own in zip(urls, parsed, strict=True) if own.boxes and all(own.size)}
    return Source([Chunk(pa.table(columns), urls)], notes, sizes, annotations=map(folder.url, annotations.values()))


def _parse(folder: Folder, path: str) -> _Annotation:
    def number(element: Any, name: str, default: str = "") -> float:
        text = (element.findtext(name) or "").strip() or default
        with suppress(ValueError):
            if math.isfinite(value := float(text)):
                return value
        raise HeadraceError(f"In {url}, {name} is {text[:40]!r}, not a number.")

    content = folder.storage.read(url := folder.url(path))
    undeclared = f"Pascal VOC's {url}, which declares no encoding,"
    try:
        tree = etree.fromstring(
            content if _STATES_ITS_ENCODING.match(content) else decode(content, undeclared, folder.encoding),
            etree.XMLParser(remove_comments=True, remove_pis=True),
        )
    except (etree.ParseError, ValueError) as error:
        raise HeadraceError(
            f"{url} is not Pascal VOC's XML, or not in the encoding that it declares: {error}."
        ) from None
    if tree.tag != "annotation":
        raise HeadraceError(f"{url} is not Pascal VOC's XML, which begins with <annotation>.")
    for element in tree.xpath("//*[not(ancestor-or-self::object)]"):
        if (tag := etree.QName(element).localname).lower() in _SHAPES:
            raise HeadraceError(f"Line {element.sourceline} of {url} has <{tag}>, which is in no <object> of VOC's.")
    found = _Annotation((int(number(tree, "size/width", "0")), int(number(tree, "size/height", "0"))), [], [], [])
    for thing in tree.xpath("//object[not(object) or bndbox]"):  # the others are wrappers
        if not (name := (thing.findtext("name") or "").strip()):
            raise HeadraceError(f"In {url}, an object has no name.")
        if not (boxes := thing.findall("bndbox")):
            raise HeadraceError(f"In {url}, the object {name} has no <bndbox>.")
        for box in boxes:
            left, top, right, bottom = (number(box, side) for side in ("xmin", "ymin", "xmax", "ymax"))
            found.boxes.append([left, top, right - left, bottom - top])
            found.labels.append(name)
            found.difficult.append((thing.findtext("difficult") or "").strip().lower() in ("1", "true"))
    return found
