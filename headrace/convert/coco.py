"""Reads COCO JSON, of instances or of captions: a row for each image, with its objects as boxes and perhaps a mask."""

import itertools
import posixpath
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
import pyarrow as pa

from headrace.config.extras import require
from headrace.convert.masks import mask_field
from headrace.convert.rows import BOXES, Chunk, Rows, refuse_unclear_names, upright_size
from headrace.errors import HeadraceError
from headrace.lake.storage import Storage

_INNER_ANNOTATIONS = ("annotations", "objects", "boxes", "bboxes", "bbox")
Annotation = dict[str, Any]


def is_coco(document: Any) -> bool:
    return isinstance(document, dict) and isinstance(document.get("images"), list) and "annotations" in document


def read_coco(storage: Storage, url: str, document: Any, images_folder: str | None, *, with_masks: bool) -> Rows:
    """Turn a parsed COCO document into rows. Without `images_folder`, the images are looked for near `url`."""
    if not is_coco(document) or not (images := document["images"]):
        raise HeadraceError(f"{url} is not COCO JSON: it needs `images` and `annotations` lists.")
    try:
        categories, by_image = _checked(document, url)
        boxes = [list(filter(_is_box, own)) for own in by_image]
        used = {str(box["category_id"]) for own in boxes for box in own}
        refuse_unclear_names({number: categories[number] for number in used}, url)
        columns = {name: pa.array([image[name] for image in images]) for name in ("id", "file_name")}
        captions = [[note["caption"] for note in own if "caption" in note] for own in by_image]
        if used or not any(captions):
            columns |= _box_columns(boxes, categories)
        if any(captions):
            columns |= {"text": pa.array([own[0] if own else None for own in captions]), "captions": pa.array(captions)}
        declared = [tuple(int(float(image.get(side) or 0)) for side in ("width", "height")) for image in images]
    except KeyError as error:
        raise HeadraceError(f"{url} has an image, annotation or category without {error}.") from None
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise HeadraceError(f"{url} has a value of the wrong type: {error}") from None
    names = [image["file_name"].replace("\\", "/") for image in images]
    folder = images_folder or _find_images(storage, url, names[0])
    urls = [posixpath.join(folder, name) for name in names]
    sizes = {url: size for url, size, own in zip(urls, declared, boxes, strict=True) if own}
    late = _mask_column(by_image, categories, url) if with_masks else {}
    return Rows([Chunk(pa.table(columns), urls)], sizes=sizes, late=late, images_folder=folder)


def _is_box(annotation: Annotation) -> bool:
    return "caption" not in annotation or bool(annotation.get("bbox") and "category_id" in annotation)


def _checked(document: dict[str, Any], url: str) -> tuple[dict[str, str], list[list[Annotation]]]:
    """Return the categories' names by id, and each image's annotations.

    Ids are matched as text, since some tools write them as numbers in one list and text in another.
    """
    images, annotations = document["images"], document["annotations"] or []
    by_image: dict[str, list[Annotation]] = {str(image["id"]): [] for image in images}
    if len(by_image) < len(images):
        raise HeadraceError(f"{url} gives two images the same id, so their annotations cannot be told apart.")
    if not annotations and (inner := [key for image in images for key in _INNER_ANNOTATIONS if image.get(key)]):
        raise HeadraceError(
            f"{url} has `{inner[0]}` inside its images. Move them to the list `annotations`, as in COCO."
        )
    categories: dict[str, str] = {}
    for category in document.get("categories") or ():
        if (name := categories.setdefault(str(category["id"]), category["name"])) != category["name"]:
            raise HeadraceError(f"{url} gives the id {category['id']} to both {name} and {category['name']}. Mend one.")
    for number, annotation in enumerate(annotations, 1):
        subject = f"Annotation {annotation.get('id', f'number {number}')} of {url}"
        if (image_id := str(annotation["image_id"])) not in by_image:
            raise HeadraceError(f"{subject} is for image {image_id}, which is not in `images`.")
        if _is_box(annotation) and len(annotation["bbox"]) != 4:
            raise HeadraceError(f"{subject} has the bbox {annotation['bbox']}, not [x, y, width, height].")
        if _is_box(annotation) and str(annotation["category_id"]) not in categories:
            raise HeadraceError(f"{subject} has category {annotation['category_id']}, which is not in `categories`.")
        by_image[image_id].append(annotation)
    return categories, list(by_image.values())


def _box_columns(boxes: list[list[Annotation]], categories: dict[str, str]) -> dict[str, pa.Array]:
    """Turn each image's box annotations into columns of lists, with an entry for each box."""

    def column(value_of: Callable[[Annotation], Any], kind: pa.DataType) -> pa.Array:
        return pa.array([list(map(value_of, own)) for own in boxes], kind)

    return {
        "boxes": column(lambda box: list(map(float, box["bbox"])), BOXES),
        "label": column(lambda box: categories[str(box["category_id"])], pa.list_(pa.string())),
        "category_id": column(lambda box: int(box["category_id"]), pa.list_(pa.int64())),
        "iscrowd": column(lambda box: bool(int(box.get("iscrowd", 0))), pa.list_(pa.bool_())),
    }


def _mask_column(by_image: list[list[Annotation]], categories: dict[str, str], url: str) -> dict[pa.Field, Any]:
    """Class 0 is the background, and the categories follow. Smaller objects lie on top, and crowds are ignored."""
    require("pycocotools", "pack.format=coco_masks")
    numbers = {key: number for number, key in enumerate(categories, 1)}
    ignore = 255 if len(numbers) < 255 else 65535
    for annotation in itertools.chain(*by_image):
        if not annotation.get("segmentation"):
            raise HeadraceError(f"Annotation {annotation.get('id')} of {url} has no segmentation to make a mask of.")

    def mask(row: int, image: bytes) -> bytes | None:
        if not (size := upright_size(image)):
            return None
        values = np.zeros(size[::-1], np.min_scalar_type(ignore))
        objects = [(own, _covered(own, values.shape, url)) for own in by_image[row]]
        for own, covered in sorted(objects, key=lambda pair: -np.count_nonzero(pair[1])):
            values[covered] = ignore if int(own.get("iscrowd", 0)) else numbers[str(own["category_id"])]
        return cv2.imencode(".png", values)[1].tobytes()

    return {mask_field(["background", *map(str, categories.values())]): mask}


def _covered(annotation: Annotation, shape: tuple[int, ...], url: str) -> np.ndarray:
    from pycocotools import mask as codes

    given = annotation["segmentation"]
    try:
        if isinstance(given, list):
            polygons = [polygon for polygon in given if len(polygon) >= 6]  # a shorter one would be taken for a box
            if not polygons and len(given) >= 3:
                raise ValueError("it is a list of points, where COCO has [[x1, y1, x2, y2, …]]")
            if not polygons:
                return np.zeros(shape, bool)
            given = codes.merge(codes.frPyObjects(polygons, *shape))
        elif list(given["size"]) != list(shape):
            raise ValueError(f"it is for {given['size']} pixels, but the image has {list(shape)}")
        elif isinstance(given["counts"], list):
            given = codes.frPyObjects(given, *shape)
        return codes.decode(given).astype(bool)
    except Exception as error:  # pycocotools raises plain exceptions
        raise HeadraceError(
            f"Cannot read the segmentation of annotation {annotation.get('id')} of {url}: {error}"
        ) from None


def _find_images(storage: Storage, url: str, first_name: str) -> str:
    """Return the folder that holds the first image. Raises if there is none, or more than one.

    It looks beside the JSON, and where COCO's own layout puts images: `X/` for `annotations/instances_X.json`.
    """
    beside, _, name = url.rpartition("/")
    parent, split = beside.rpartition("/")[0], name.removesuffix(".json").rpartition("_")[2]
    above = [f"{parent}/{split}", f"{parent}/images/{split}", f"{parent}/images", parent]
    candidates = [beside, f"{beside}/images", *above]
    matches = [folder for folder in dict.fromkeys(candidates) if storage.exists(posixpath.join(folder, first_name))]
    if len(matches) == 1 or (matches and first_name.startswith("/")):
        return matches[0]
    problem = f"is in both {matches[0]} and {matches[1]}" if matches else f"is not beside {url}"
    raise HeadraceError(f"The image {first_name} {problem}. Name the images' folder with pack.images.")
