"""The field of one class for each row."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.fields.base import Field, found
from headrace.order.draws import Keys
from headrace.samples.base import Cost, Made, SplitTable
from headrace.samples.label_column import NO_LABEL, ClassNumbers
from headrace.samples.rows import Rows


@dataclass(frozen=True, kw_only=True)
class Label(Field):
    """Makes each row's class number (int64, N). A row without a label is bad."""

    numbers: ClassNumbers = found()

    role, padding_value = "label", NO_LABEL
    cost, gil_share, is_thread_safe = Cost(0, 0), 0.0, True

    def open(self, table: SplitTable, training: Self | None) -> Self:
        if pa.types.is_nested(table.type_of(self.column)):
            raise HeadraceError(f"{self.quoted()} holds lists. Name a column with one label a row.")
        return replace(self, numbers=ClassNumbers(table.classes))

    def make(self, rows: Rows, keys: Keys) -> Made:
        numbers = self.numbers(rows.column(self.column))
        bad = dict.fromkeys(np.flatnonzero(numbers == NO_LABEL).tolist(), "it has no label")
        return Made({self.name: numbers}, bad)
