"""The static steps of a snapshot's images: the user's steps, a cap on the size, and encoding."""

from collections.abc import Sequence

import cv2
import numpy as np
import pyarrow as pa
import simplejpeg

from pipelines.core.errors import BadRow, HeadraceError
from pipelines.global_random import generators_restored
from pipelines.images.decode import BAD_ROW_MARK, Cell, Picture
from pipelines.images.general import General
from pipelines.images.ops import Misfit
from pipelines.images.recognise import transform_name
from pipelines.settings import Snapshot
from pipelines.targets import instantiate, walk

_SETTING = "snapshot.steps"
_TRIALS = 24


def refuse_random_steps(config: Snapshot) -> None:
    """A step is random if it has a probability, or if it gives two results for one image."""
    side = max(512, config.size or 0)
    image = np.random.default_rng(0).integers(0, 256, (side + 88, side + 288, 3), np.uint8)
    for target in config.steps:
        step = General([target], _SETTING)
        chancy = any(transform_name(t) and getattr(instantiate(t, _SETTING), "p", 1) < 1 for t in walk(target))
        with generators_restored():
            try:
                first = step(image.copy(), 0)
                chancy = chancy or any(not np.array_equal(first, step(image.copy(), key)) for key in range(1, _TRIALS))
            except ValueError as error:
                raise HeadraceError(f"{_SETTING} failed on a trial image: {error}.") from None
        if chancy:
            raise HeadraceError(
                f"{_SETTING}: {target['_target_']} is random, and a snapshot would freeze one draw for every epoch. "
                "Move it to augment, or give it p=1 and fixed arguments."
            )
        image = first


def convert(cells: Sequence[Cell], config: Snapshot, *, max_pixels: int) -> tuple[pa.Array, np.ndarray, dict[int, str]]:
    """The stored images, the factor by which each was scaled in x and y, and why any are bad."""
    steps = General(config.steps, _SETTING) if config.steps else None
    stored, scales, bad = [], np.ones((len(cells), 2)), {}
    for place, cell in enumerate(cells):
        try:
            picture = Picture(cell, max_pixels=max_pixels, fast=True)
            pixels = _resized(picture, steps, config.size)
        except BadRow as error:
            bad[place] = str(error)
            stored.append(BAD_ROW_MARK + str(error).encode())
        except ValueError as error:
            raise Misfit(place, str(error)) from error
        else:
            scales[place] = pixels.shape[1] / picture.width, pixels.shape[0] / picture.height
            stored.append(_encoded(np.ascontiguousarray(pixels), config))
    return pa.array(stored, pa.large_binary()), scales, bad


def _resized(picture: Picture, steps: General | None, size: int | None) -> np.ndarray:
    """The shorter side is brought down to `size`, never up."""
    shape = np.array([picture.height, picture.width])
    spare = 1 if steps or not size else shape.min() // size
    pixels = picture.crop(
        (0, 0, picture.height, picture.width), shrink=next(n for n in (8, 4, 2, 1) if n <= max(1, spare))
    )
    if steps:
        with generators_restored():
            pixels = steps(pixels.copy(), 0)
        shape = np.array(pixels.shape[:2])
    if not size or shape.min() <= size:
        return pixels
    height, width = np.rint(shape * (size / shape.min())).astype(int).tolist()
    return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)


def _encoded(pixels: np.ndarray, config: Snapshot) -> bytes:
    if config.format == "jpeg":
        return simplejpeg.encode_jpeg(pixels, config.quality, colorsubsampling="420")
    return b"P6\n%d %d\n255\n" % (pixels.shape[1], pixels.shape[0]) + pixels.tobytes()  # PPM: raw RGB, self-describing
