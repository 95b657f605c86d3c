"""A task's label column: from stored labels to class numbers."""

import numpy as np
import pyarrow as pa

from pipelines.core.labels import Label, plain_label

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


def unlabelled(numbers: np.ndarray) -> dict[int, str]:
    return dict.fromkeys(np.flatnonzero(numbers == NO_LABEL).tolist(), "it has no label")
