"""The data halves of `headrace predict`. They read no label, and mark a bad row instead of leaving it out."""

from typing import Any

import numpy as np

from headrace.images.annotations import Points
from headrace.order.draws import Keys
from headrace.samples.base import Context, Made, RowFailure, Samples
from headrace.samples.rows import Rows
from headrace.tasks.image_text import Captioned
from headrace.tasks.on_images import OnImages
from headrace.tasks.text import Tokens

_CORNERS = np.array([[0, 0], [1, 1], [1, 0]])  # x and y, as shares of the image


class _Marking(Samples):
    """Adds `error`, which has the reason why a row is bad, or None."""

    def __init__(self, context: Context, **options: Any) -> None:
        super().__init__(context, **options)
        self.padding = {**self.padding, "error": None}

    def make(self, rows: Rows, keys: Keys) -> Made:
        (arrays, bad), errors = super().make(rows, keys), np.full(len(rows), None)
        errors[list(bad)] = list(bad.values())
        for name, array in arrays.items():
            array[list(bad)] = self.padding[name]
        return Made(arrays | {"error": errors}, {})


class _Framed(OnImages):
    """Adds `stored_size` (height, width), and `frame`: the x and y at which the stored image's two ends have landed."""

    def __init__(self, context: Context) -> None:
        super().__init__(context, annotations=lambda rows: (self._corners(rows), None))
        self.padding = {"image": 0, "frame": np.array([0, 0, 1, 1]), "stored_size": 0}

    @staticmethod
    def _corners(rows: Rows) -> Points:
        return Points(np.tile(_CORNERS, (len(rows), 1, 1)), relative=True)

    def make(self, rows: Rows, keys: Keys) -> Made:
        corners = self._corners(rows)
        arrays, bad = self.images.make(rows, keys, corners)
        start, end, top_right = corners.points.swapaxes(0, 1)
        if (
            turned := np.flatnonzero(np.abs(top_right - np.column_stack([end[:, 0], start[:, 1]])).max(axis=1) > 1)
        ).size:
            raise RowFailure(int(turned[0]), "val_augment", "it turns the image, so positions cannot be mapped back")
        return Made(arrays | {"frame": np.hstack([start, end]), "stored_size": corners.stored_sizes}, bad)


class Images(_Marking, OnImages):
    pass


class FramedImages(_Marking, _Framed):
    pass


class Texts(_Marking, Tokens):
    pass


class ImagesAndTexts(_Marking, Captioned):
    pass
