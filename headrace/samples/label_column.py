"""Turns a task's stored labels into class numbers."""

import numpy as np
import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.lake.labels import Label, matcher, plain_label
from headrace.samples.base import Batch, Context
from headrace.samples.rows import Rows

NO_LABEL = -1


class ClassNumbers:
    """Maps labels to their indexes in `classes`, as `matcher` pairs them. A missing label becomes `NO_LABEL`."""

    def __init__(self, classes: list[Label]) -> None:
        self._classes = classes
        self._numbers = {str(label): number for number, label in enumerate(classes)}

    def of(self, label: Label | None) -> int:
        if label is None:
            return NO_LABEL
        if str(label) not in self._numbers:
            matched = matcher(self._classes)(label)
            self._numbers[str(label)] = NO_LABEL if matched is None else self._numbers[str(matched)]
        return self._numbers[str(label)]

    def __call__(self, labels: pa.Array) -> np.ndarray:
        encoded = labels.dictionary_encode(null_encoding="encode")
        numbers = np.array([self.of(plain_label(value)) for value in encoded.dictionary.to_pylist()], np.int64)
        return numbers[encoded.indices.to_numpy()]


class LabelColumn:
    """Makes a task's `label` array (int64, N) from `data.columns.label`. A row without a label is bad."""

    def __init__(self, context: Context) -> None:
        self._name, self._numbers = context.settings.data.columns["label"], ClassNumbers(context.classes)
        if pa.types.is_nested(context.index.schema.field(self._name).type):
            raise HeadraceError(f"data.columns.label={self._name} holds lists. Name a column with one label a row.")

    def make(self, rows: Rows) -> tuple[Batch, dict[int, str]]:
        """Returns the two fields of a `Made`: the arrays, and the bad rows."""
        numbers = self._numbers(rows.column(self._name))
        return {"label": numbers}, dict.fromkeys(np.flatnonzero(numbers == NO_LABEL).tolist(), "it has no label")
