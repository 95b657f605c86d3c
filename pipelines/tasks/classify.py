"""Image classification: `image` (uint8, N×H×W×3) and `label` (int64, N)."""

from collections.abc import Mapping
from typing import Any, ClassVar

import pyarrow as pa

from pipelines.core.draws import Keys
from pipelines.core.errors import HeadraceError
from pipelines.images.column import ImageColumn
from pipelines.rows import Rows
from pipelines.tasks.base import Context, Made, Samples
from pipelines.tasks.labels import NO_LABEL, ClassNumbers, unlabelled


class Classify(Samples):
    roles = ("image", "label")
    padding: ClassVar[Mapping[str, Any]] = {"image": 0, "label": NO_LABEL}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if pa.types.is_nested(context.index.schema.field(self.columns["label"]).type):
            raise HeadraceError(f"data.columns.label={self.columns['label']} holds lists. Name one with a label a row.")
        self.images: ImageColumn = ImageColumn(context, getattr(context.training, "images", None))
        self.cost = self.images.cost
        self._numbers = ClassNumbers(context.classes)

    def make(self, rows: Rows, keys: Keys) -> Made:
        images, bad = self.images.make(rows, keys)
        labels = self._numbers(rows.column(self.columns["label"]))
        return Made({"image": images, "label": labels}, unlabelled(labels) | bad)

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
