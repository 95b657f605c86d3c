"""Prepares batches for `loader.decode=device`: encoded images, and the views that the device is to make of them."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import cv2
import numpy as np

from headrace.errors import HeadraceError
from headrace.images.annotations import Annotations
from headrace.images.augment import Augmenter
from headrace.images.codecs import jpeg
from headrace.images.codecs.decode import Box, Cell
from headrace.images.ops import Flip, Resize
from headrace.images.resize import ANTIALIASED, ANTIALIASED_CUBIC, ANTIALIASED_LINEAR
from headrace.images.views import leading
from headrace.order.draws import Keys
from headrace.samples.base import Batch

# `image_source` holds JPEG bytes, or the finished view of an image that the device cannot decode or resize.
# `image_view` has a row of numbers for each `View`. It has the filter's column only if that may be antialiased.
SOURCE, VIEW = "image_source", "image_view"
_REGION, _RESIZED, _WINDOW = slice(0, 4), slice(4, 6), slice(6, 10)
_VERTICAL_FLIP, _HORIZONTAL_FLIP, _FILTER = 10, 11, 12
_DEVICE_FILTERS = (cv2.INTER_LINEAR, ANTIALIASED_LINEAR, ANTIALIASED_CUBIC)


class View(NamedTuple):
    """Takes a `region` of an image, gives it the height and width `resized`, keeps a `window` of that, and flips it."""

    region: Box
    resized: Sequence[int]
    window: Box
    flipped_axes: list[int]
    filter: int  # as `resize.py` numbers them

    @classmethod
    def of(cls, row: list[int]) -> Self:
        flipped = [axis for axis, column in enumerate((_VERTICAL_FLIP, _HORIZONTAL_FLIP)) if row[column]]
        asked = row[_FILTER] if len(row) > _FILTER else cv2.INTER_LINEAR
        return cls(row[_REGION], row[_RESIZED], row[_WINDOW], flipped, asked)


def check(augmenter: Augmenter, setting: str) -> None:
    """Raises HeadraceError unless the transforms are what the device can do: a view of a fixed size, then flips."""
    only_flips = all(isinstance(op, Flip) for op in augmenter.ops[len(leading(augmenter.ops)) :])
    if not (only_flips and augmenter.known_size()):
        raise HeadraceError(
            f"loader.decode=device takes crops and one resize to a fixed size, then flips, all on the fast path; "
            f"{setting} asks for more. Shorten it, or set loader.decode=actors."
        )


def kept_size(views: np.ndarray) -> list[int] | None:
    """The height and width that a batch's views come to, or None if it is all padding."""
    return views[:, _WINDOW][:, 2:].max(axis=0).tolist() if views.any() else None


def _asks_for_antialiasing(augmenter: Augmenter) -> bool:
    return any(isinstance(op, Resize) and np.max(op.interpolation) >= ANTIALIASED for op in augmenter.ops)


def describe(
    augmenter: Augmenter, cells: Sequence[Cell], keys: Keys, annotations: Annotations | None
) -> tuple[Batch, dict[int, str]]:
    """Returns `image_source` and `image_view`, and why each bad row is bad, by place."""
    columns = _FILTER + _asks_for_antialiasing(augmenter)
    sources, view_table = np.full(len(cells), None), np.zeros((len(cells), columns), np.int64)
    if images := augmenter.open(cells):
        views, places = augmenter.draw(images, keys, annotations), images.places
        view_table[places, : _WINDOW.stop] = np.hstack([views.source, views.resized, views.window])
        view_table[places, _FILTER:] = views.interpolation[:, None]
        view_table[places, _HORIZONTAL_FLIP], views.flips = views.flips, np.zeros_like(views.flips)  # the device flips
        for flip, flip_keys in views.rest:
            assert isinstance(flip, Flip)
            view_table[places, _HORIZONTAL_FLIP if flip.horizontal else _VERTICAL_FLIP] ^= flip.chosen(flip_keys)
        # A damaged JPEG stays here too, since each decoder patches it in its own way.
        suits_device = np.isin(views.interpolation, _DEVICE_FILTERS) & images.whole_jpegs()
        for number, (image, place) in enumerate(zip(images, places.tolist(), strict=True)):
            if suits_device[number] and (data := image.upright_jpeg) and jpeg.is_ordinary(data):
                sources[place] = data.tobytes()
            else:
                sources[place] = np.empty((*views.window[number, 2:], 3), np.uint8)
                views.render(slice(number, number + 1), sources[place][None])
    return {SOURCE: sources, VIEW: view_table}, images.bad
