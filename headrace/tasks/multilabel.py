"""Several classes for each image: `image`, and `label` (float32, N×C), which is 1 for the classes that a row has."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import HeadraceError
from headrace.lake.schema import is_list, type_name
from headrace.order.draws import Keys
from headrace.samples.base import Context, Made
from headrace.samples.classes import refuse_missing_numbers
from headrace.samples.label_column import NO_LABEL, ClassNumbers
from headrace.samples.rows import Rows
from headrace.tasks.on_images import OnImages

_PROBED_ROWS = 256
_FLAG_VALUES = {-1, 0, 1}


class MultiLabel(OnImages):
    """A row's label lists its classes, perhaps none, or has a 0 or 1 for every class. `flags` is then their number.

    `minus_one` is what a flag of −1 counts as, 0 or 1. Tables use it for "unsure" or for "absent".
    """

    roles = ("image", "label")
    labels_may_be_flags = True
    padding: Mapping[str, Any] = {"image": 0, "label": 0}

    def __init__(self, context: Context, flags: int | None = None, minus_one: int | None = None) -> None:
        data = context.settings.data
        name = data.columns["label"]
        kind = context.index.schema.field(name).type
        if not is_list(kind) or pa.types.is_nested(kind.value_type):
            raise HeadraceError(
                f"data.columns.label={name} holds {type_name(kind)}, but task=multilabel needs a list of labels."
            )
        super().__init__(context)
        known = getattr(context.training, "_flags", flags)
        self._flags: int = self._count_flags(context) if known is None else known
        self._minus_one = minus_one
        self._check_minus_one(context)
        if self._flags and data.classes and len(data.classes) != self._flags:
            raise HeadraceError(f"data.classes lists {len(data.classes)} classes, but a label has {self._flags} flags.")
        self._count, self._flag_names = len(context.classes), list(data.classes or range(self._flags))
        self._numbers = ClassNumbers([0, 1, *([] if minus_one is None else [-1])] if self._flags else context.classes)

    def _count_flags(self, context: Context) -> int:
        """Lists of 0, 1 and −1 are flags if they repeat a value, are booleans, or are all pairs."""
        if not (context.settings.data.classes or set(context.classes) <= _FLAG_VALUES):
            return 0
        name = self.columns["label"]
        lists = [
            row for rows in context.read_spread(name, _PROBED_ROWS) for row in rows.column(name).to_pylist() if row
        ]
        if not {value for row in lists for value in row} <= {None, *_FLAG_VALUES}:
            return 0
        lengths = [len(row) for row in lists]
        are_flags = any(len(set(row)) < len(row) or isinstance(row[0], bool) for row in lists)
        return max(lengths, key=lengths.count) if are_flags or set(lengths) == {2} else 0

    def _check_minus_one(self, context: Context) -> None:
        if self._minus_one is not None and (not self._flags or str(self._minus_one) not in ("0", "1")):
            raise HeadraceError(f"task.samples.minus_one={self._minus_one} must be 0 or 1, and acts only on flags.")
        if self._flags and self._minus_one is None and -1 in context.classes:
            raise HeadraceError(
                f"The flags of data.columns.label={self.columns['label']} include -1, which may mean unsure or absent. "
                "Set task.samples.minus_one to 0 or 1, which it then counts as."
            )
        if not self._flags and not context.settings.data.classes:
            refuse_missing_numbers(context.classes)

    def make(self, rows: Rows, keys: Keys) -> Made:
        lists = rows.column(self.columns["label"])
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        places, numbers = np.repeat(np.arange(len(rows)), lengths), self._numbers(lists.flatten())
        bad = dict.fromkeys(places[numbers == NO_LABEL].tolist(), "one of its labels is null or -1")
        labels = np.zeros((len(rows), self._flags or self._count), np.float32)
        if self._flags:
            numbers[numbers == 2] = self._minus_one or 0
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
        arguments = {"flags": self._flags} | ({} if self._minus_one is None else {"minus_one": self._minus_one})
        return super().facts() | {"task_arguments": arguments} | ({"classes": self._flag_names} if self._flags else {})
