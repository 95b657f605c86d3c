"""Reads COCO JSON, of instances or of captions: a row for each image."""

import posixpath
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from headrace.convert.source import BOXES, Chunk, Source, refuse_unclear_names
from headrace.errors import HeadraceError
from headrace.lake.storage import Storage

_INNER_ANNOTATIONS = ("annotations", "objects", "boxes", "bboxes", "bbox")


def is_coco(document: Any) -> bool:
    return isinstance(document, dict) and isinstance(document.get("images"), list) and "annotations" in document


def read_coco(storage: Storage, url: str, document: Any, images_folder: str | None) -> Source:
    """Turn a parsed COCO document into rows. Without `images_folder`, the images are looked for near `url`."""
    if not is_coco(document) or not document["images"]:
        raise HeadraceError(f"{url} is not COCO JSON: it needs `images` and `annotations` lists.")
    try:
        table = _table(document, url)
        declared = [
            tuple(int(float(image.get(side) or 0)) for side in ("width", "height")) for image in document["images"]
        ]
    except KeyError as error:
        raise HeadraceError(f"{url} has an image, annotation or category without {error}.") from None
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise HeadraceError(f"{url} has a value of the wrong type: {error}") from None
    names = [name.replace("\\", "/") for name in table["file_name"].to_pylist()]
    folder = images_folder or _find_images(storage, url, names[0])
    urls = [posixpath.join(folder, name) for name in names]
    boxes = table["boxes"].to_pylist() if "boxes" in table.column_names else [None] * len(urls)
    sizes = {url: (size[0], size[1]) for url, size, own in zip(urls, declared, boxes, strict=True) if own and all(size)}
    return Source([Chunk(table, urls)], sizes=sizes, images_folder=folder)


def _table(document: dict[str, Any], url: str) -> pa.Table:
    """Check the annotations, and gather them into a row for each image.

    Ids are matched as text, since some tools write them as numbers in one list and text in another.
    """
    images, annotations = document["images"], document["annotations"] or []
    ids = {str(image["id"]) for image in images}
    if len(ids) < len(images):
        raise HeadraceError(f"{url} gives two images the same id, so their annotations cannot be told apart.")
    if not annotations and (inner := [key for image in images for key in _INNER_ANNOTATIONS if image.get(key)]):
        raise HeadraceError(
            f"{url} has `{inner[0]}` inside its images. Move them to the list `annotations`, as in COCO."
        )
    categories: dict[str, str] = {}
    for category in document.get("categories") or ():
        if (name := categories.setdefault(str(category["id"]), category["name"])) != category["name"]:
            raise HeadraceError(f"{url} gives the id {category['id']} to both {name} and {category['name']}. Mend one.")
    boxes, captions = defaultdict(list), defaultdict(list)
    for number, annotation in enumerate(annotations, 1):
        subject = f"Annotation {annotation.get('id', f'number {number}')} of {url}"
        image_id = str(annotation["image_id"])
        if image_id not in ids:
            raise HeadraceError(f"{subject} is for image {image_id}, which is not in `images`.")
        if "caption" in annotation:
            captions[image_id].append(annotation["caption"])
            if not annotation.get("bbox") or "category_id" not in annotation:
                continue
        if len(annotation["bbox"]) != 4:
            raise HeadraceError(f"{subject} has the bbox {annotation['bbox']}, not [x, y, width, height].")
        if str(annotation["category_id"]) not in categories:
            raise HeadraceError(f"{subject} has category {annotation['category_id']}, which is not in `categories`.")
        boxes[image_id].append(annotation)
    used = {str(box["category_id"]) for own in boxes.values() for box in own}
    refuse_unclear_names({number: categories[number] for number in used}, url)

    columns = {name: pa.array([image[name] for image in images]) for name in ("id", "file_name")}
    if boxes or not captions:
        columns |= _box_columns([boxes[str(image["id"])] for image in images], categories)
    if captions:
        by_image = [captions[str(image["id"])] for image in images]
        columns["text"] = pa.array([texts[0] if texts else None for texts in by_image])
        columns["captions"] = pa.array(by_image)
    return pa.table(columns)


def _box_columns(by_image: list[list[dict[str, Any]]], categories: dict[str, str]) -> dict[str, pa.Array]:
    """Turn each image's box annotations into columns of lists, with an entry for each box."""

    def column(value_of: Callable[[dict[str, Any]], Any], kind: pa.DataType) -> pa.Array:
        return pa.array([[value_of(box) for box in boxes] for boxes in by_image], kind)

    return {
        "boxes": column(lambda box: list(map(float, box["bbox"])), BOXES),
        "label": column(lambda box: categories[str(box["category_id"])], pa.list_(pa.string())),
        "category_id": column(lambda box: int(box["category_id"]), pa.list_(pa.int64())),
        "iscrowd": column(lambda box: bool(int(box.get("iscrowd", 0))), pa.list_(pa.bool_())),
    }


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
