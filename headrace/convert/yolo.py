"""Reads YOLO's layout: `images/…/name.jpg`, with a line for each box in `labels/…/name.txt` or beside the image."""

import math
import posixpath
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from headrace.convert.folder import IMAGE_FOLDERS, Folder, pair_boxes, role_of, shuffled
from headrace.convert.rows import BOXES, Chunk, Rows, left_out, refuse_unclear_names, upright_size
from headrace.convert.split_lists import Splits
from headrace.convert.yolo_config import YoloConfig, add_splits, class_names, configs_in
from headrace.errors import HeadraceError
from headrace.lake.threads import in_parallel

_SLACK = 0.5  # how far outside its image a coordinate may lie before it is taken for pixels


class _Object(NamedTuple):
    """Its coordinates are shares of the image."""

    number: int  # of its class
    box: np.ndarray  # x, y, width, height
    key_points: np.ndarray  # a row for each: x, y and perhaps visibility


def read_yolo(folder: Folder, chosen: YoloConfig | None = None) -> Rows:
    """Boxes become x, y, width and height in pixels, as in COCO. An image without a text file has no box.

    `chosen` is the YAML that the user gave, if any.
    """
    images = folder.photos()
    if not (labels := pair_boxes(folder, images, ".txt")):
        way_out = "To take its folders as classes, set pack.format=folder."
        if chosen:
            way_out = f"Name the data set's folder as `path` in {chosen.url}."
        raise HeadraceError(
            f"{folder.root} has no images/NAME with a labels/NAME.txt, or one beside it, as in YOLO. {way_out}"
        )
    configs = [chosen] if chosen else configs_in(folder)
    config = configs[0] if configs else YoloConfig("", "", {}, (), [])
    names, shape = class_names(folder, config, is_chosen=bool(chosen)), config.key_points
    splits = Splits(folder, images, labels)
    for own in configs:
        add_splits(splits, folder, list(images), own)
    if not config.splits:
        splits.add_usual_lists("Main")
    paths = shuffled(_of_data_set(images, labels, splits.listed()))

    def read(path: str) -> list[_Object]:
        if path not in labels:
            return []
        url, lines = folder.url(labels[path]), enumerate(folder.text(labels[path]).splitlines(), 1)
        return [_parse(line, f"Line {number} of {url}", names, shape) for number, line in lines if line.strip()]

    objects = in_parallel(folder.storage.threads, read, paths)
    if names:
        refuse_unclear_names({thing.number: names[thing.number] for own in objects for thing in own}, folder.root)
    classes = [[names[thing.number] if names else thing.number for thing in own] for own in objects]
    table = splits.table(paths, label=pa.array(classes, pa.list_(pa.string() if names else pa.int64())))

    def boxes(row: int, image: bytes) -> list[list[float]]:
        scale = np.tile(upright_size(image) or (0, 0), 2)
        return [(thing.box * scale).tolist() for thing in objects[row]]

    def key_points(row: int, image: bytes) -> list[list[list[float]]]:
        scale = (*(upright_size(image) or (0, 0)), 1)[: shape[1]]
        return [(thing.key_points * scale).tolist() for thing in objects[row]]

    late: dict[pa.Field, Any] = {pa.field("boxes", BOXES): boxes}
    if shape:
        late[pa.field("keypoints", pa.large_list(BOXES))] = key_points
    notes = left_out(images.keys() - set(paths), "image(s) outside the data set's folders")
    if background := sorted(set(paths) - labels.keys()):
        notes.append(f"{len(background):,} image(s) have no text file, and so no box, such as {background[0]}.")
    chunk = Chunk(table, list(map(folder.url, paths)))
    return Rows([chunk], notes, late=late, annotations=map(folder.url, labels.values()))


def _of_data_set(images: Collection[str], labelled: Collection[str], listed: Collection[str]) -> list[str]:
    """Drop pictures such as plots, which lie outside the folders of images if the data set has such folders."""
    in_image_folders = {path for path in images if role_of(path) in IMAGE_FOLDERS}
    if in_image_folders.isdisjoint(labelled):
        return list(images)
    folders = set(map(posixpath.dirname, labelled))
    return [path for path in images if path in in_image_folders or path in listed or posixpath.dirname(path) in folders]


def _parse(line: str, where: str, names: dict[int, str], shape: tuple[int, ...]) -> _Object:
    """Read a box, with key points of this shape if there is one. A polygon gives the box around it."""
    try:
        number, *values = map(float, line.split())
    except ValueError:
        number, values = math.nan, []
    if shape and len(values) != 4 + math.prod(shape):
        raise HeadraceError(f"{where} is not a class number, a box and `kpt_shape: {list(shape)}`: {line[:80]!r}.")
    values, key_points = (values[:4], np.reshape(values[4:], shape)) if shape else (values, np.empty((0, 2)))
    hint = " If these are key points, give `kpt_shape` in the YAML." if len(values) > 5 else ""
    if not (number.is_integer() and number >= 0 and len(values) >= 4 and len(values) % 2 == 0):
        raise HeadraceError(
            f"{where} is not a class number with a centre and a size, or a polygon: {line[:80]!r}.{hint}"
        )
    # A key point that was not marked is often written as -1.
    if not all(-_SLACK <= value <= 1 + _SLACK for value in values) or (key_points[:, :2] > 1 + _SLACK).any():
        raise HeadraceError(
            f"{where} has numbers outside 0 to 1, but YOLO's are shares of the image: {line[:80]!r}.{hint}"
        )
    if names and number not in names:
        raise HeadraceError(f"{where} has class {number:.0f}, but only {len(names)} classes are named.")
    pairs = np.reshape(values, (-1, 2))
    box = (pairs[0] - pairs[1] / 2, pairs[1]) if len(pairs) == 2 else (pairs.min(axis=0), np.ptp(pairs, axis=0))
    return _Object(int(number), np.concatenate(box), key_points)
