"""Prepares images for a snapshot: applies the static transforms, caps the size and encodes."""

from collections.abc import Sequence
from contextlib import suppress

import cv2
import numpy as np
import pyarrow as pa
import simplejpeg

from headrace.config.pipeline_settings import Snapshot
from headrace.config.section import Target
from headrace.config.targets import instantiate, walk
from headrace.errors import BadRow, HeadraceError
from headrace.images.annotations import Points
from headrace.images.augment import Augmenter
from headrace.images.codecs.decode import BAD_ROW_MARK, Cell, StoredImage
from headrace.images.codecs.depth import BitDepth
from headrace.images.geometry import Geometry, whole
from headrace.images.libraries.origin import albumentations_name
from headrace.images.per_image import PerImageTransforms
from headrace.order.draws import derive
from headrace.samples.base import RowFailure

_SETTING = "snapshot.steps"
_TRIALS = 24


def refuse_random_transforms(config: Snapshot) -> None:
    """Raises HeadraceError if a snapshot's transform is random: it has p < 1, or gives two results for one image."""
    side = max(512, config.size or 0)
    image = np.random.default_rng(0).integers(0, 256, (side + 88, side + 288, 3), np.uint8)
    for target in config.steps:
        transform = PerImageTransforms([target], _SETTING)
        parts = [instantiate(own, _SETTING) for own in walk(target) if albumentations_name(own)]
        try:
            first = transform(image, 0)
            differs = (not np.array_equal(first, transform(image, key)) for key in range(1, _TRIALS))
            is_random = any(getattr(own, "p", 1) < 1 for own in parts) or any(differs)
        except ValueError as error:
            raise HeadraceError(f"{_SETTING} failed on a trial image: {error}.") from None
        if is_random:
            raise HeadraceError(
                f"{_SETTING}: {target['_target_']} is random, and a snapshot would freeze one draw for every epoch. "
                "Move it to augment, or give it p=1 and fixed arguments."
            )
        image = first


def refuse_moving_transforms(steps: Sequence[Target], annotations: str) -> None:
    """Raises unless a snapshot's transforms change only colours, as judged on a small image and a large one."""
    augmenter = Augmenter(steps, _SETTING, fast=False, max_pixels=2**31, entries=Points.entries)
    for shape in [(32, 48, 3), (1200, 800, 3)] if steps else ():
        points, stays = Points(np.array([[[3, 7]]])), False
        with suppress(RowFailure):
            ((_, image),) = augmenter.each([np.zeros(shape, np.uint8)], derive("probe"), points)
            stays = getattr(image, "shape", None) == shape and np.allclose(points.points, [3, 7])
        if not stays:
            raise HeadraceError(
                f"{_SETTING} would move images from under their {annotations}. Keep only the steps that change "
                "colours, and resize with snapshot.size."
            )


def convert(
    cells: Sequence[Cell], config: Snapshot, max_pixels: int, depth: BitDepth
) -> tuple[pa.Array, Geometry, dict[int, str]]:
    """Returns the images as a snapshot stores them, how they were resized, and why any rows are bad.

    A bad row is stored as `BAD_ROW_MARK` and its reason, so that it is bad in the snapshot too.
    """
    transforms = PerImageTransforms(config.steps, _SETTING) if config.steps else None
    stored, (before, after), bad = [], np.ones((2, len(cells), 2), np.int64), {}
    for place, cell in enumerate(cells):
        try:
            image = StoredImage(cell, max_pixels=max_pixels, fast=True, depth=depth)
            pixels = _transform_and_cap(image, transforms, config.size)
        except BadRow as error:
            bad[place] = str(error)
            stored.append(BAD_ROW_MARK + str(error).encode())
        except ValueError as error:
            raise RowFailure(place, _SETTING, str(error)) from error
        else:
            before[place], after[place] = (image.height, image.width), pixels.shape[:2]
            stored.append(_encoded(np.ascontiguousarray(pixels), config))
    return pa.array(stored, pa.large_binary()), Geometry.of(whole(before), after), bad


def _transform_and_cap(image: StoredImage, transforms: PerImageTransforms | None, size: int | None) -> np.ndarray:
    """Decodes an image, applies the transforms, and brings the shorter side down to `size`, never up."""
    shape = np.array([image.height, image.width])
    oversize = 1 if transforms or not size else shape.min() // size  # transforms get the full resolution
    shrink = next(divisor for divisor in (8, 4, 2, 1) if divisor <= max(1, oversize))
    pixels = image.crop((0, 0, image.height, image.width), shrink=shrink)
    if transforms:
        pixels = transforms(pixels, 0)
        shape = np.array(pixels.shape[:2])
    if not size or shape.min() <= size:
        return pixels
    height, width = np.rint(shape * (size / shape.min())).astype(int).tolist()
    return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)


def _encoded(pixels: np.ndarray, config: Snapshot) -> bytes:
    if config.format == "jpeg":
        return simplejpeg.encode_jpeg(pixels, config.quality, colorsubsampling="420")
    return b"P6\n%d %d\n255\n" % (pixels.shape[1], pixels.shape[0]) + pixels.tobytes()  # PPM: raw RGB, self-describing
