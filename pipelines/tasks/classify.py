"""Image classification: `image` (uint8, N×H×W×3) and `label` (int64, N)."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from pipelines.core.draws import Keys
from pipelines.images.column import ImageColumn
from pipelines.rows import Rows
from pipelines.tasks.base import Context, Made, Samples
from pipelines.tasks.labels import NO_LABEL, LabelColumn


class Classify(Samples):
    roles = ("image", "label")
    padding: Mapping[str, Any] = {"image": 0, "label": NO_LABEL}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._labels = LabelColumn(context)
        self.images: ImageColumn = ImageColumn(context, getattr(context.training, "images", None))
        self.cost = self.images.cost

    def make(self, rows: Rows, keys: Keys) -> Made:
        return Made(*self._labels.make(rows)) | Made(*self.images.make(rows, keys))

    def recipe(self) -> dict[str, Any]:
        return self.images.recipe()

    def static(self, rows: Rows) -> tuple[dict[str, pa.Array], dict[int, str]]:
        stored, _, bad = self.images.static(rows)
        return {self.columns["image"]: stored}, bad

    def static_recipe(self) -> dict[str, Any]:
        return self.images.static_recipe()

    def static_bytes(self) -> float:
        return self.images.static_bytes()

    def facts(self) -> dict[str, Any]:
        return self.images.facts()
