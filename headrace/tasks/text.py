"""Text classification: `input_ids`, `attention_mask` and `label`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.order.draws import Keys
from headrace.samples.base import Batch, Context, Made, Samples
from headrace.samples.label_column import NO_LABEL, LabelColumn
from headrace.samples.rows import Rows
from headrace.text.column import TokenColumn
from headrace.text.pairs import PairColumns


class Tokens(Samples):
    """Makes `input_ids` and `attention_mask`. It is the base of the text tasks, which add their own arrays."""

    roles: tuple[str, ...] = ("text",)
    optional_roles = ("text_pair",)
    padding: Mapping[str, Any] = {"input_ids": 0, "attention_mask": 0}
    narrow: tuple[str, ...] = ("input_ids",)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        is_pair = "text_pair" in self.columns
        self.tokens = PairColumns(context) if is_pair else TokenColumn(context)
        self.narrow = (*self.narrow, "token_type_ids") if is_pair else self.narrow
        self.is_bucketed = context.settings.text.bucket
        self.padding, self.cost = {**self.padding, **self.tokens.padding}, self.tokens.cost
        self.gil_share = self.tokens.gil_share

    def make(self, rows: Rows, keys: Keys) -> Made:
        return Made(*self.tokens.make(rows))

    def lengths(self, rows: Rows) -> np.ndarray:
        return self.tokens.lengths(rows)

    def collate(self, batch: Batch) -> Batch:
        return self.tokens.trimmed(batch)

    def static(self, rows: Rows) -> tuple[dict[str, pa.Array], dict[int, str]]:
        return self.tokens.static(rows), {}

    def static_recipe(self) -> dict[str, Any]:
        return self.tokens.static_recipe() | {"text": self.columns["text"]}

    def recipe(self) -> dict[str, Any]:
        return self.tokens.recipe() | {"text.bucket": self.is_bucketed}

    def facts(self) -> dict[str, Any]:
        return self.tokens.facts()


class Text(Tokens):
    """Adds `label` (int64, N) to the token arrays."""

    roles: tuple[str, ...] = ("text", "label")
    padding: Mapping[str, Any] = {**Tokens.padding, "label": NO_LABEL}

    def __init__(self, context: Context) -> None:
        self._labels = LabelColumn(context)
        super().__init__(context)

    def make(self, rows: Rows, keys: Keys) -> Made:
        return super().make(rows, keys) | Made(*self._labels.make(rows))
