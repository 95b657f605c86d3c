"""Image classification: `image` (uint8, N×H×W×3) and `label` (int64, N)."""

from collections.abc import Mapping
from typing import Any

from headrace.order.draws import Keys
from headrace.samples.base import Context, Made
from headrace.samples.label_column import NO_LABEL, LabelColumn
from headrace.samples.rows import Rows
from headrace.tasks.on_images import OnImages


class Classify(OnImages):
    """The data half of `task=classify`."""

    roles = ("image", "label")
    padding: Mapping[str, Any] = {"image": 0, "label": NO_LABEL}

    def __init__(self, context: Context) -> None:
        self._labels = LabelColumn(context)
        super().__init__(context)

    def make(self, rows: Rows, keys: Keys) -> Made:
        return Made(*self._labels.make(rows)) | super().make(rows, keys)
