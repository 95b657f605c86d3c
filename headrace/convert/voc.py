"""Reads Pascal VOC's layout: an XML file of boxes for each image, and lists of each split's images."""

import io
import math
import re
from contextlib import suppress
from functools import partial
from typing import Any

import pyarrow as pa
from lxml import etree

from headrace.convert.folder import VOC_IMAGES, VOC_MASKS, Folder, pair_boxes, role_of, shuffled
from headrace.convert.lines import Lines
from headrace.convert.rows import BOXES, Chunk, Rows, left_out
from headrace.convert.split_lists import Splits
from headrace.errors import HeadraceError
from headrace.lake.threads import in_parallel

# By a BOM, or in words.
_STATES_ITS_ENCODING = re.compile(rb"\xef\xbb\xbf|\xff\xfe|\xfe\xff|\0?<\0|<\?xml[^>]*encoding")
_SHAPES = {"object", "bndbox", "robndbox", "bbox", "box", "polygon", "xmin"}
_COLUMNS = {"boxes": BOXES, "label": pa.list_(pa.string()), "difficult": pa.list_(pa.bool_())}


def read_voc(folder: Folder) -> Rows:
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
    parsed = in_parallel(folder.storage.threads, partial(_parse, folder), annotations.values())
    found = dict(zip(annotations, parsed, strict=True))
    rows = [found.get(path, {}) for path in paths]
    columns = {name: pa.array([row.get(name, []) for row in rows], kind) for name, kind in _COLUMNS.items()}
    notes = left_out(images.keys() - set(paths), "image(s) without an XML file")
    if background:
        notes.append(f"{len(background):,} listed image(s) have no XML file, and so no box, such as {min(background)}.")
    if VOC_MASKS in map(role_of, folder.files):
        notes.append("These are the boxes. For the masks in SegmentationClass, set pack.format=voc_masks.")
    sizes = {folder.url(path): own["size"] for path, own in found.items() if own["boxes"]}
    chunk = Chunk(splits.table(paths, **columns), list(map(folder.url, paths)))
    return Rows([chunk], notes, sizes, annotations=map(folder.url, annotations.values()))


def _parse(folder: Folder, path: str) -> dict[str, Any]:
    """Return the image's `size`, and a list for each of `_COLUMNS`."""

    def number(element: Any, name: str, default: str = "") -> float:
        text = (element.findtext(name) or "").strip() or default
        with suppress(ValueError):
            if math.isfinite(value := float(text)):
                return value
        raise HeadraceError(f"In {url}, {name} is {text[:40]!r}, not a number.")

    xml: Any = folder.storage.read(url := folder.url(path))
    if not _STATES_ITS_ENCODING.match(xml):
        xml = Lines(io.BytesIO(xml), f"Pascal VOC's {url}, which declares no encoding,", folder.encoding).read()
    try:
        tree = etree.fromstring(xml, etree.XMLParser(remove_comments=True, remove_pis=True))
    except (etree.ParseError, ValueError) as error:
        raise HeadraceError(
            f"{url} is not Pascal VOC's XML, or not in the encoding that it declares: {error}."
        ) from None
    if tree.tag != "annotation":
        raise HeadraceError(f"{url} is not Pascal VOC's XML, which begins with <annotation>.")
    for element in tree.xpath("//*[not(ancestor-or-self::object)]"):
        if (tag := etree.QName(element).localname).lower() in _SHAPES:
            raise HeadraceError(f"Line {element.sourceline} of {url} has <{tag}>, which is in no <object> of VOC's.")
    found: dict[str, Any] = {name: [] for name in _COLUMNS}
    for thing in tree.xpath("//object[not(object) or bndbox]"):  # the others are wrappers
        if not (name := (thing.findtext("name") or "").strip()):
            raise HeadraceError(f"In {url}, an object has no name.")
        if not (boxes := thing.findall("bndbox")):
            raise HeadraceError(f"In {url}, the object {name} has no <bndbox>.")
        for box in boxes:
            left, top, right, bottom = (number(box, side) for side in ("xmin", "ymin", "xmax", "ymax"))
            found["boxes"].append([left, top, right - left, bottom - top])
            found["label"].append(name)
            found["difficult"].append((thing.findtext("difficult") or "").strip().lower() in ("1", "true"))
    return found | {"size": tuple(int(number(tree, f"size/{side}", "0")) for side in ("width", "height"))}
