"""Reads YOLO's layout: `images/…/name.jpg`, with a line for each box in `labels/…/name.txt` or beside the image."""

import math
import posixpath
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import yaml

from headrace.convert.folders import images_among, is_visible, shuffled
from headrace.convert.layouts import LISTS_OF_NAMES, left_out, lying_in, path_columns
from headrace.convert.source import BOXES, Chunk, LateColumn, Source, read_text, upright_size
from headrace.errors import HeadraceError
from headrace.lake.storage import Storage

_SPLITS = ("train", "val", "valid", "test")
_SLACK = 0.5  # how far outside its image a coordinate may lie before it is taken for pixels


def read_yolo(storage: Storage, root: str, listed: Sequence[str], encoding: str) -> Source:
    """Boxes become x, y, width and height in pixels, as in COCO. An image without a text file has no box."""
    images = lying_in(images_among(listed), ["images"])
    texts = [path for path in listed if path.endswith(".txt") and posixpath.basename(path) not in LISTS_OF_NAMES]
    labels = {key: path for path, key in lying_in(texts, ["labels"]).items()}
    if not labels:
        images = {path: posixpath.splitext(path)[0] for path in images_among(listed)}
        labels = {key: path for path in texts if (key := path.removesuffix(".txt")) not in _SPLITS}
    if not labels.keys() & set(images.values()):
        raise HeadraceError(
            f"pack.source={root} has no images/NAME with a labels/NAME.txt, as in YOLO. To take its folders as "
            "classes, set pack.format=folder."
        )
    paths, names = shuffled(list(images)), _class_names(storage, root, listed, encoding)

    def read(path: str) -> list[tuple[int, np.ndarray]]:
        url = f"{root}/{labels[images[path]]}" if images[path] in labels else None
        lines = read_text(storage, url, encoding).splitlines() if url else []
        return [_parse(line, f"Line {n} of {url}", names) for n, line in enumerate(lines, 1) if line.strip()]

    with ThreadPoolExecutor(storage.threads) as pool:
        parsed = list(pool.map(read, paths))
    classes = [[names[number] if names else number for number, _ in own] for own in parsed]
    splits = _listed_splits(storage, root, listed, paths, encoding)
    columns = path_columns(paths, splits) | {"label": pa.array(classes, pa.list_(pa.string() if names else pa.int64()))}

    def in_pixels(row: int, image: bytes) -> list[list[float]]:
        return [(box * np.tile(upright_size(image) or (0, 0), 2)).tolist() for _, box in parsed[row]]

    notes = left_out(map(labels.__getitem__, labels.keys() - set(images.values())), "text file(s) without an image")
    if unlabelled := sorted(path for path, key in images.items() if key not in labels):
        notes.append(f"{len(unlabelled):,} image(s) have no text file, and so no box, such as {unlabelled[0]}.")
    urls = [f"{root}/{path}" for path in paths]
    return Source([Chunk(pa.table(columns), urls)], notes, late=[LateColumn(pa.field("boxes", BOXES), in_pixels)])


def _listed_splits(
    storage: Storage, root: str, listed: Sequence[str], paths: Sequence[str], encoding: str
) -> list[str | None]:
    """The split of each image, from lists such as `train.txt` at the top. Their lines may start in any folder."""
    splits = {
        "/".join(line.strip().replace("\\", "/").split("/")[-2:]).removeprefix("./"): split
        for split in _SPLITS
        if f"{split}.txt" in listed
        for line in read_text(storage, f"{root}/{split}.txt", encoding).splitlines()
    }
    return [splits.get("/".join(path.split("/")[-2:])) or splits.get(posixpath.basename(path)) for path in paths]


def _class_names(storage: Storage, root: str, listed: Sequence[str], encoding: str) -> dict[int, str]:
    """From `names` in a YAML file at the top, or from a list with a line for each. Without either, it is empty."""
    for path in filter(is_visible, listed):
        if "/" not in path and path.endswith((".yaml", ".yml")):
            try:
                document = yaml.load(read_text(storage, f"{root}/{path}", encoding), yaml.BaseLoader)  # `no` is a name
                names = document.get("names") if isinstance(document, dict) else None
                pairs = (
                    names.items() if isinstance(names, dict) else enumerate(names if isinstance(names, list) else ())
                )
                if found := {int(number): str(name) for number, name in pairs}:
                    return found
            except (yaml.YAMLError, ValueError) as error:
                raise HeadraceError(f"Cannot read the names of the classes in {root}/{path}: {error}") from None
    for path in filter(is_visible, listed):
        if posixpath.basename(path) in LISTS_OF_NAMES:
            return dict(enumerate(map(str.strip, read_text(storage, f"{root}/{path}", encoding).strip().splitlines())))
    return {}


def _parse(line: str, where: str, names: dict[int, str]) -> tuple[int, np.ndarray]:
    """A class number, and a box as shares of the image. A polygon gives the box around it."""
    try:
        number, *values = map(float, line.split())
    except ValueError:
        number, values = math.nan, []
    if not (number.is_integer() and number >= 0 and len(values) >= 4 and len(values) % 2 == 0):
        raise HeadraceError(f"{where} is not a class number with a centre and a size, or a polygon: {line[:80]!r}.")
    if not all(-_SLACK <= value <= 1 + _SLACK for value in values):
        raise HeadraceError(f"{where} has numbers outside 0 to 1, but YOLO's are shares of the image: {line[:80]!r}.")
    if names and number not in names:
        raise HeadraceError(f"{where} has class {number:.0f}, but only {len(names)} classes are named.")
    pairs = np.reshape(values, (-1, 2))
    if len(pairs) == 2:
        return int(number), np.concatenate([pairs[0] - pairs[1] / 2, pairs[1]])
    return int(number), np.concatenate([pairs.min(axis=0), np.ptp(pairs, axis=0)])
