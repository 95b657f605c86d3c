"""Reads COCO JSON, of instances or of captions: a row for each image."""

import posixpath
from collections import defaultdict
from typing import Any

import pyarrow as pa

from pipelines.core.errors import HeadraceError
from pipelines.lake.storage import Storage, shown
from pipelines.packing.source import Source

_BOXES = pa.large_list(pa.large_list(pa.float64()))


def is_coco(document: Any) -> bool:
    return isinstance(document, dict) and isinstance(document.get("images"), list) and "annotations" in document


def read_coco(storage: Storage, url: str, document: Any, images_folder: str | None) -> Source:
    if not is_coco(document) or not document["images"]:
        raise HeadraceError(f"{shown(url)} is not COCO JSON: it needs `images` and `annotations` lists.")
    try:
        table = _table(document, shown(url))
    except KeyError as error:
        raise HeadraceError(f"{shown(url)} has an image, annotation or category without {error}.") from None
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise HeadraceError(f"{shown(url)} has a value of the wrong type: {error}") from None
    names = [name.replace("\\", "/") for name in table["file_name"].to_pylist()]
    folder = images_folder or _find_images(storage, url, names[0])
    return Source(table, [posixpath.join(folder, name) for name in names])


def _table(document: dict[str, Any], url: str) -> pa.Table:
    """Ids are matched as text, since some tools write them as numbers in one list and text in another."""
    images, annotations = document["images"], document["annotations"] or []
    ids = {str(image["id"]) for image in images}
    if len(ids) < len(images):
        raise HeadraceError(f"{url} gives two images the same id, so their annotations cannot be told apart.")
    categories = {str(category["id"]): category["name"] for category in document.get("categories") or ()}
    boxes, captions = defaultdict(list), defaultdict(list)
    for number, note in enumerate(annotations, 1):
        which = f"Annotation {note.get('id', f'number {number}')} of {url}"
        if str(note["image_id"]) not in ids:
            raise HeadraceError(f"{which} is for image {note['image_id']}, which is not in `images`.")
        if "caption" in note:
            captions[str(note["image_id"])].append(note["caption"])
        elif len(note["bbox"]) != 4:
            raise HeadraceError(f"{which} has the bbox {note['bbox']}, not [x, y, width, height].")
        elif str(note["category_id"]) not in categories:
            raise HeadraceError(f"{which} has category {note['category_id']}, which is not in `categories`.")
        else:
            boxes[str(note["image_id"])].append(note)

    columns = {name: pa.array([image[name] for image in images]) for name in ("id", "file_name")}
    if boxes or not captions:
        each = [boxes[str(image["id"])] for image in images]
        columns |= {
            "boxes": pa.array([[list(map(float, box["bbox"])) for box in found] for found in each], _BOXES),
            "label": pa.array(
                [[categories[str(box["category_id"])] for box in found] for found in each], pa.list_(pa.string())
            ),
            "category_id": pa.array(
                [[int(box["category_id"]) for box in found] for found in each], pa.list_(pa.int64())
            ),
            "iscrowd": pa.array(
                [[bool(int(box.get("iscrowd", 0))) for box in found] for found in each], pa.list_(pa.bool_())
            ),
        }
    if captions:
        texts = [captions[str(image["id"])] for image in images]
        columns |= {"text": pa.array([found[0] if found else None for found in texts]), "captions": pa.array(texts)}
    return pa.table(columns)


def _find_images(storage: Storage, url: str, first_name: str) -> str:
    """Beside the JSON, or where COCO's own layout puts them: `annotations/instances_X.json` and `X/`."""
    here, _, name = url.rpartition("/")
    above, split = here.rpartition("/")[0], name.removesuffix(".json").rpartition("_")[2]
    candidates = [here, f"{here}/images", f"{above}/{split}", f"{above}/images/{split}", f"{above}/images", above]
    holding = [folder for folder in dict.fromkeys(candidates) if storage.exists(posixpath.join(folder, first_name))]
    if len(holding) == 1 or (holding and first_name.startswith("/")):
        return holding[0]
    where = f"is in both {holding[0]} and {holding[1]}" if holding else f"is not beside {url}"
    raise HeadraceError(shown(f"The image {first_name} {where}. Name the images' folder with pack.images."))
