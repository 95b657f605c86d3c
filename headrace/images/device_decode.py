"""Prepares batches for `loader.decode=device`: encoded images, and the views that the device is to make of them."""

from collections.abc import Sequence

import numpy as np
import simplejpeg

from headrace.errors import HeadraceError
from headrace.images.annotations import Annotations
from headrace.images.augment import Augmenter
from headrace.images.codecs.decode import Cell
from headrace.images.ops import Flip
from headrace.images.views import leading
from headrace.order.draws import Keys
from headrace.samples.base import Batch

# `image_source` holds JPEG bytes, or the finished view of an image that the device cannot decode.
# `image_view` is N×12: source region (top, left, height, width), resized size (height, width), the region kept
# of that (top, left, height, width), and whether to flip vertically and horizontally.
SOURCE, VIEW = "image_source", "image_view"
_VERTICAL_FLIP, _HORIZONTAL_FLIP = 10, 11  # columns of `image_view`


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
    return views[:, 8:10].max(axis=0).tolist() if views.any() else None


def _has_usual_colours(jpeg: memoryview) -> bool:
    """nvJPEG takes a JPEG that is stored as RGB for one of YCbCr, and does not know every subsampling."""
    try:
        _, _, colours, subsampling = simplejpeg.decode_jpeg_header(jpeg)
    except ValueError:
        return False
    return colours == "Gray" or (colours == "YCbCr" and subsampling in ("444", "422", "420"))


def describe(
    augmenter: Augmenter, cells: Sequence[Cell], keys: Keys, annotations: Annotations | None
) -> tuple[Batch, dict[int, str]]:
    """Returns `image_source` and `image_view`, and why each bad row is bad, by place."""
    sources, view_table = np.full(len(cells), None), np.zeros((len(cells), 12), np.int64)
    if images := augmenter.open(cells):
        views, places = augmenter.draw(images, keys, annotations), images.places
        view_table[places, :10] = np.hstack([views.source, views.resized, views.window])
        view_table[places, _HORIZONTAL_FLIP], views.flips = views.flips, np.zeros_like(views.flips)  # the device flips
        for flip, flip_keys in views.rest:
            assert isinstance(flip, Flip)
            view_table[places, _HORIZONTAL_FLIP if flip.horizontal else _VERTICAL_FLIP] ^= flip.chosen(flip_keys)
        for number, (image, place) in enumerate(zip(images, places.tolist(), strict=True)):
            if (data := image.plain_jpeg) and _has_usual_colours(data):
                sources[place] = data.tobytes()
            else:
                sources[place] = np.empty((*views.window[number, 2:], 3), np.uint8)
                views.render(slice(number, number + 1), sources[place][None])
    return {SOURCE: sources, VIEW: view_table}, images.bad
