"""Turns two columns of text into one sequence for each row, as a tokenizer's template for pairs lays it out."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import HeadraceError
from headrace.samples.base import Batch, Context, Cost
from headrace.samples.rows import Rows
from headrace.text.column import TokenColumn


class PairColumns(TokenColumn):
    """Adds `token_type_ids` to the arrays. A snapshot stores the ids in the first column and those in the second."""

    def __init__(self, context: Context) -> None:
        self._name, self._second = (context.settings.data.columns[role] for role in ("text", "text_pair"))
        for name in (self._name, self._second):
            if (context.source or context.index).schema.field(name).type != pa.large_string():
                raise HeadraceError(f"data.columns.text_pair needs text in both columns, and {name} holds none.")
        if self._name == self._second:
            raise HeadraceError(f"data.columns.text and data.columns.text_pair both name {self._name}. Name two.")
        super().__init__(context, self._second)
        self.padding = {**self.padding, "token_type_ids": 0}
        self.cost = Cost(2 * self.cost.seconds, self.cost.bytes + self._config.max_length)

    def static(self, rows: Rows) -> dict[str, pa.Array]:
        """Returns the lists of ids and of their types, by column. Both are null if either text is."""
        first, second = rows.column(self._name), rows.column(self._second)
        if not self._holds_text:
            return {self._name: first, self._second: second}
        pairs = list(zip(first.fill_null("").to_pylist(), second.fill_null("").to_pylist(), strict=True))
        encodings, is_null = self._tokenizer.encode_batch_fast(pairs), pc.or_(first.is_null(), second.is_null())
        return {
            self._name: pa.array([e.ids for e in encodings], pa.large_list(pa.int32()), mask=is_null.to_numpy(False)),
            self._second: pa.array([e.type_ids for e in encodings], pa.large_list(pa.int8())),
        }

    def tokenised(self, rows: Rows) -> pa.Array:
        return self.static(rows)[self._name]

    def make(self, rows: Rows) -> tuple[Batch, dict[int, str]]:
        lists = self.static(rows)
        arrays, bad = self._padded(Rows.of(pa.table(lists)))
        types, width = np.zeros_like(arrays["attention_mask"]), arrays["attention_mask"].shape[1]
        stored = pc.list_slice(lists[self._second], 0, width, return_fixed_size_list=False)
        types[np.arange(width) < pc.list_value_length(stored).to_numpy()[:, None]] = stored.flatten().to_numpy()
        return arrays | {"token_type_ids": types}, bad

    def static_recipe(self) -> dict[str, Any]:
        return super().static_recipe() | {"text_pair": self._second}
