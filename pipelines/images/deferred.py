"""With `loader.decode=device`, actors only draw: the images travel encoded, and the device makes the pixels."""

from collections.abc import Sequence

import numpy as np

from pipelines.core.draws import Keys
from pipelines.core.errors import HeadraceError
from pipelines.images.augment import Augmenter
from pipelines.images.decode import Cell
from pipelines.images.objects import Objects
from pipelines.images.ops import Flip
from pipelines.tasks.base import Batch

# `image_source` holds JPEG bytes, or the finished view of an image that the device cannot decode.
# `image_view` is N×12: source region (top, left, height, width), resized size, window in that, and two flips.
SOURCE, VIEW = "image_source", "image_view"


def check(augmenter: Augmenter, setting: str) -> None:
    only_flips = all(isinstance(op, Flip) for op in augmenter.ops[augmenter.leading :])
    if not (only_flips and augmenter.known_size()):
        raise HeadraceError(
            f"loader.decode=device takes crops and one resize to a fixed size, then flips, all on the fast path; "
            f"{setting} asks for more. Shorten it, or set loader.decode=actors."
        )


def describe(
    augmenter: Augmenter, cells: Sequence[Cell], keys: Keys, objects: Objects | None
) -> tuple[Batch, dict[int, str]]:
    sources, numbers = np.full(len(cells), None), np.zeros((len(cells), 12), np.int64)
    bad: dict[int, str] = {}
    if drawn := augmenter.draw(cells, keys, objects, bad):
        pictures, places, views, flips = drawn
        numbers[places, :10] = np.hstack([views.source, views.resized, views.window])
        for flip, flip_keys in flips:
            assert isinstance(flip, Flip)
            numbers[places, 10 + flip.horizontal] ^= flip.chosen(flip_keys)
        for number, (picture, place) in enumerate(zip(pictures, places, strict=True)):
            if data := picture.plain_jpeg:
                sources[place] = data.tobytes()
                continue
            pixels = np.empty((1, *views.window[number, 2:], 3), np.uint8)
            if failed := views.render(pictures, slice(number, number + 1), pixels):
                bad[place] = failed[number]
            sources[place] = pixels[0]
    return {SOURCE: sources, VIEW: numbers}, bad
