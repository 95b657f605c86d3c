"""The data halves of `headrace predict`. They read no label, and mark a bad row instead of leaving it out."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from headrace.fields import FieldSamples, Image, Text
from headrace.fields.whole_rows import WholeDocuments, WholeExamples
from headrace.images.annotations import Points
from headrace.order.draws import Keys
from headrace.samples.base import Context, Made, RowFailure, SplitTable
from headrace.samples.rows import Rows
from headrace.tasks import audio, video

_CORNERS = np.array([[0, 0], [1, 1], [1, 0]])  # x and y, as shares of the image


def _corners(rows: Rows) -> Points:
    return Points(np.tile(_CORNERS, (len(rows), 1, 1)), relative=True)


@dataclass(frozen=True, kw_only=True)
class _Framed(Image):
    """Adds `stored_size` (height, width), and `frame`: the x and y at which the stored image's two ends have landed."""

    padding = {"image": 0, "frame": np.array([0, 0, 1, 1]), "stored_size": 0}
    is_thread_safe = Image.is_thread_safe

    def open(self, table: SplitTable, training: Self | None) -> Self:
        return self.open_with(table, training, lambda rows: (_corners(rows), None))

    def make(self, rows: Rows, keys: Keys) -> Made:  # type: ignore[override]
        corners = _corners(rows)
        arrays, bad = super().make(rows, keys, corners)
        start, end, top_right = corners.points.swapaxes(0, 1)
        drift = np.abs(top_right - np.column_stack([end[:, 0], start[:, 1]])).max(axis=1)
        if (turned := np.flatnonzero(drift > 1)).size:
            raise RowFailure(int(turned[0]), "val_augment", "it turns the image, so positions cannot be mapped back")
        return Made(arrays | {"frame": np.hstack([start, end]), "stored_size": corners.stored_sizes}, bad)


class _Marking(FieldSamples):
    """Adds `error`, which has the reason why a row is bad, or None."""

    is_thread_safe = declares_inputs = marks_bad_rows = True

    def __init__(self, context: Context, **arguments: Any) -> None:
        super().__init__(context, **arguments)
        self.padding = {**self.padding, "error": None}

    def make(self, rows: Rows, keys: Keys) -> Made:
        (arrays, bad), errors = super().make(rows, keys), np.full(len(rows), None)
        bad |= rows.bad()
        errors[list(bad)] = list(bad.values())
        for name, array in arrays.items():
            array[list(bad)] = self.padding[name]
        return Made(arrays | {"error": errors}, {})


class Images(_Marking):
    fields = {"image": Image()}


class FramedImages(_Marking):
    fields = {"image": _Framed()}


class Texts(_Marking):
    fields = {"text": Text()}


class ImagesAndTexts(_Marking):
    fields = {"text": Text(), "image": Image()}


class Sounds(_Marking):
    fields = {"audio": audio.Sounds.fields["audio"]}


class Clips(_Marking):
    fields = {"video": video.Clips.fields["video"]}


class Documents(_Marking):
    fields = {"text": WholeDocuments()}


class Examples(_Marking):
    fields = {"text": WholeExamples()}
