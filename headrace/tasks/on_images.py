"""What the tasks on an image column have in common."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from headrace.images.column import ImageColumn
from headrace.order.draws import Keys
from headrace.samples.base import Context, Made, Samples
from headrace.samples.rows import Rows


class OnImages(Samples):
    """Makes `image` (uint8, N×H×W×3). A subclass adds its own arrays. `options` go to its `ImageColumn`."""

    roles: tuple[str, ...] = ("image",)
    padding: Mapping[str, Any] = {"image": 0}

    def __init__(self, context: Context, **options: Any) -> None:
        super().__init__(context)
        self.images: ImageColumn = ImageColumn(context, getattr(context.training, "images", None), **options)
        self.cost, self.gil_share, self.hint_bytes = self.images.cost, self.images.gil_share, self.images.hint_bytes

    def make(self, rows: Rows, keys: Keys) -> Made:
        return Made(*self.images.make(rows, keys))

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
