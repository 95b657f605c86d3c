"""Several classes for each image: `image`, and `label` (float32, N×C), which is 1 for the classes that a row has."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import HeadraceError
from headrace.lake.labels import Label
from headrace.lake.schema import is_list, type_name
from headrace.order.draws import Keys
from headrace.samples.base import Context, Made
from headrace.samples.label_column import NO_LABEL, ClassNumbers
from headrace.samples.rows import Rows
from headrace.tasks.on_images import OnImages

_PROBED_ROWS = 256


class MultiLabel(OnImages):
    """A row's label lists its classes, perhaps none, or has a 0 or 1 for every class. `flags` is then their number."""

    roles = ("image", "label")
    padding: Mapping[str, Any] = {"image": 0, "label": 0}

    def __init__(self, context: Context, flags: int | None = None) -> None:
        name = context.settings.data.columns["label"]
        kind = context.index.schema.field(name).type
        if not is_list(kind) or pa.types.is_nested(kind.value_type):
            raise HeadraceError(
                f"data.columns.label={name} holds {type_name(kind)}, but task=multilabel needs a list of labels."
            )
        super().__init__(context)
        known = getattr(context.training, "_flags", flags)
        self._flags: int = self._count_flags(context) if known is None else known
        self._classes: list[Label] = list(range(self._flags)) if self._flags else context.classes
        self._numbers = ClassNumbers([0, 1] if self._flags else context.classes)

    def _count_flags(self, context: Context) -> int:
        """Lists of 0 and 1 are flags if they all have one length, and either repeat a value or are booleans."""
        if context.classes not in ([0], [0, 1]):
            return 0
        name = self.columns["label"]
        lists = [
            row for rows in context.read_spread(name, _PROBED_ROWS) for row in rows.column(name).to_pylist() if row
        ]
        lengths = [len(row) for row in lists]
        are_flags = any(len(set(row)) < len(row) or isinstance(row[0], bool) for row in lists)
        return max(lengths, key=lengths.count) if are_flags else 0

    def make(self, rows: Rows, keys: Keys) -> Made:
        lists = rows.column(self.columns["label"])
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        places, numbers = np.repeat(np.arange(len(rows)), lengths), self._numbers(lists.flatten())
        bad = dict.fromkeys(places[numbers == NO_LABEL].tolist(), "one of its labels is null")
        labels = np.zeros((len(rows), len(self._classes)), np.float32)
        if self._flags:
            fits = lengths == self._flags
            labels[fits] = numbers[fits[places]].reshape(-1, self._flags)
            bad |= dict.fromkeys(np.flatnonzero(~fits).tolist(), f"its label is not {self._flags} flags, as others are")
        else:
            labels[places, numbers] = 1
        bad |= dict.fromkeys(np.flatnonzero(lists.is_null()).tolist(), "it has no label; an empty list means no class")
        return Made({"label": labels}, bad) | super().make(rows, keys)

    def recipe(self) -> dict[str, Any]:
        return super().recipe() | {"the number of flags in a label": self._flags}

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"classes": self._classes, "task_arguments": {"flags": self._flags}}
