"""Paints the polygons and run-length codes of a COCO instances file as a mask of classes for each image."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import cv2
import numpy as np

from headrace.config.extras import optional
from headrace.convert.masks import mask_field
from headrace.convert.source import LateColumn, Source, upright_size
from headrace.errors import HeadraceError


def with_masks(source: Source, document: Any, url: str) -> Source:
    """Class 0 is the background, and the categories follow in their order. Smaller objects lie on top.

    A crowd gets the value that is ignored.
    """
    optional("pycocotools", "pack.format=coco_masks")
    categories = document.get("categories") or ()
    numbers = {str(category["id"]): number for number, category in enumerate(categories, 1)}
    ignore, by_image = 255 if len(numbers) < 255 else 65535, defaultdict(list)
    for annotation in document["annotations"] or ():
        if not annotation.get("segmentation"):
            raise HeadraceError(f"Annotation {annotation.get('id')} of {url} has no segmentation to make a mask of.")
        by_image[str(annotation["image_id"])].append(annotation)

    def mask(row: int, image: bytes) -> bytes | None:
        if not (size := upright_size(image)):
            return None
        values = np.zeros(size[::-1], np.min_scalar_type(ignore))
        objects = [(own, _covered(own, values.shape, url)) for own in by_image[str(document["images"][row]["id"])]]
        for own, covered in sorted(objects, key=lambda pair: -np.count_nonzero(pair[1])):
            values[covered] = ignore if int(own.get("iscrowd", 0)) else numbers[str(own["category_id"])]
        return cv2.imencode(".png", values)[1].tobytes()

    field = mask_field(["background", *(str(category["name"]) for category in categories)])
    return replace(source, late=[LateColumn(field, mask)])


def _covered(annotation: dict[str, Any], shape: tuple[int, ...], url: str) -> np.ndarray:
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
