"""Turns a task's stored labels into class numbers."""

import numpy as np
import pyarrow as pa

from headrace.lake.labels import Label, matcher, plain_label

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
