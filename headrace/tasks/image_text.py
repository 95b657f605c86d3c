"""An image and a text in each row: with a label, as in a product catalogue, or without, as for CLIP."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from headrace.images.column import ImageColumn
from headrace.order.draws import Keys
from headrace.samples.base import Context, Cost, Made
from headrace.samples.rows import Rows
from headrace.tasks.text import Text, Tokens


class Captioned(Tokens):
    """The data half of `task=clip`. It adds `image` to the token arrays."""

    roles: tuple[str, ...] = ("image", "text")
    padding: Mapping[str, Any] = {**Tokens.padding, "image": 0}

    def __init__(self, context: Context) -> None:
        self.images: ImageColumn = ImageColumn(context, getattr(context.training, "images", None))
        super().__init__(context)
        self.cost = Cost(self.cost.seconds + self.images.cost.seconds, self.cost.bytes + self.images.cost.bytes)
        self.hint_bytes, self.gil_share = self.images.hint_bytes, max(self.gil_share, self.images.gil_share)

    def make(self, rows: Rows, keys: Keys) -> Made:
        return super().make(rows, keys) | Made(*self.images.make(rows, keys))

    def static(self, rows: Rows) -> tuple[dict[str, pa.Array], dict[int, str]]:
        stored, _, bad = self.images.static(rows)
        return self.tokens.static(rows) | {self.columns["image"]: stored}, bad

    def static_recipe(self) -> dict[str, Any]:
        return super().static_recipe() | self.images.static_recipe()

    def static_bytes(self) -> float:
        return self.images.static_bytes()

    def recipe(self) -> dict[str, Any]:
        return super().recipe() | self.images.recipe()

    def facts(self) -> dict[str, Any]:
        return super().facts() | self.images.facts()


class ImageText(Captioned, Text):
    """The data half of `task=image_text`, which has a `label` too."""

    roles = ("image", "text", "label")
    padding: Mapping[str, Any] = {**Text.padding, "image": 0}
