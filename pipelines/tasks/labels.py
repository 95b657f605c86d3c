"""A task's label column: from stored labels to class numbers."""

import numpy as np
import pyarrow as pa

from pipelines.core.errors import HeadraceError
from pipelines.core.labels import Label, plain_label
from pipelines.rows import Rows
from pipelines.tasks.base import Batch, Context

NO_LABEL = -1


class ClassNumbers:
    def __init__(self, classes: list[Label]) -> None:
        self._numbers = {str(label): number for number, label in enumerate(classes)}

    def of(self, label: Label | None) -> int:
        return NO_LABEL if label is None else self._numbers[str(label)]

    def __call__(self, labels: pa.Array) -> np.ndarray:
        encoded = labels.dictionary_encode(null_encoding="encode")
        numbers = np.array([self.of(plain_label(value)) for value in encoded.dictionary.to_pylist()], np.int64)
        return numbers[encoded.indices.to_numpy()]


class LabelColumn:
    """Gives `label` (int64, N). A row without one is bad."""

    def __init__(self, context: Context) -> None:
        self._name, self._numbers = context.settings.data.columns["label"], ClassNumbers(context.classes)
        if pa.types.is_nested(context.index.schema.field(self._name).type):
            raise HeadraceError(f"data.columns.label={self._name} holds lists. Name a column with one label a row.")

    def make(self, rows: Rows) -> tuple[Batch, dict[int, str]]:
        numbers = self._numbers(rows.column(self._name))
        return {"label": numbers}, dict.fromkeys(np.flatnonzero(numbers == NO_LABEL).tolist(), "it has no label")
