"""Prepares batches for `loader.decode=device`: encoded images, and the views that the device is to make of them."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import simplejpeg

from headrace.errors import HeadraceError
from headrace.images.annotations import Annotations
from headrace.images.augment import Augmenter
from headrace.images.codecs.decode import Cell
from headrace.images.ops import Flip, Resize
from headrace.images.resize import ANTIALIASED
from headrace.images.views import leading
from headrace.order.draws import Keys
from headrace.samples.base import Batch

# `image_source` holds JPEG bytes, or the finished view of an image that the device cannot decode.
# `image_view` is N×12: source region (top, left, height, width), resized size (height, width), the region kept
# of that (top, left, height, width), and whether to flip vertically and horizontally. If the resize may be
# antialiased, a last column has its filter, as `resize.py` numbers them.
SOURCE, VIEW = "image_source", "image_view"
_VERTICAL_FLIP, _HORIZONTAL_FLIP, _FILTER = 10, 11, 12  # columns of `image_view`
_FRAMES, _HUFFMAN, _SCAN, _QUANTISATION = (0xC0, 0xC1, 0xC2), 0xC4, 0xDA, 0xDB  # a JPEG's markers
_SAMPLINGS = (b"\x11", b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11")  # grey, 4:4:4, 4:2:2 and 4:2:0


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


def _is_ordinary(jpeg: memoryview) -> bool:
    """Whether nvJPEG reads a JPEG as libjpeg does, as far as its header shows.

    It gives wrong pixels for one that is stored as RGB, has 16-bit tables or is grey and subsampled, and fails on one
    that leaves out its Huffman tables.
    """
    try:
        colours = simplejpeg.decode_jpeg_header(jpeg)[2]
    except ValueError:
        return False
    offset, segments = 2, defaultdict[int, bytes](bytes)
    while (marker := jpeg[offset + 1]) != _SCAN:
        end = offset + 2 + int.from_bytes(jpeg[offset + 2 : offset + 4])
        segments[marker] += jpeg[offset + 4 : end]
        offset = end
    tables, frame = segments[_QUANTISATION], b"".join(segments[marker] for marker in _FRAMES)
    has_usual_tables = bool(tables and segments[_HUFFMAN]) and max(tables[::65]) < 0x10  # 8 bits for each value
    return colours in ("YCbCr", "Gray") and has_usual_tables and frame[7::3] in _SAMPLINGS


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
        view_table[places, :10] = np.hstack([views.source, views.resized, views.window])
        view_table[places, _FILTER:] = views.interpolation[:, None]
        view_table[places, _HORIZONTAL_FLIP], views.flips = views.flips, np.zeros_like(views.flips)  # the device flips
        for flip, flip_keys in views.rest:
            assert isinstance(flip, Flip)
            view_table[places, _HORIZONTAL_FLIP if flip.horizontal else _VERTICAL_FLIP] ^= flip.chosen(flip_keys)
        for number, (image, place) in enumerate(zip(images, places.tolist(), strict=True)):
            if (data := image.plain_jpeg) and _is_ordinary(data):
                sources[place] = data.tobytes()
            else:
                sources[place] = np.empty((*views.window[number, 2:], 3), np.uint8)
                views.render(slice(number, number + 1), sources[place][None])
    return {SOURCE: sources, VIEW: view_table}, images.bad
