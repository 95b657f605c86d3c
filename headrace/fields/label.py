"""The fields of a row's classes: one, or any number."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.fields.base import CLASSES, Field, found, setting
from headrace.lake import labels
from headrace.lake.schema import is_list, type_name
from headrace.order.draws import Keys
from headrace.samples.base import Cost, Made, SplitTable
from headrace.samples.classes import NO_LABEL, ClassNumbers, refuse_missing_numbers
from headrace.samples.rows import Rows, list_lengths

_PROBED_ROWS = 256
_FLAG_VALUES = {-1, 0, 1}


@dataclass(frozen=True, kw_only=True)
class Label(Field):
    """Makes each row's class number (int64, N). A row without a label is bad."""

    classes: tuple[labels.Label, ...] | None = setting(CLASSES, is_shared=True)
    numbers: ClassNumbers = found()

    labels_in, padding_value = "column", NO_LABEL
    cost, gil_share, is_thread_safe = Cost(0, 0), 0.0, True

    def open(self, table: SplitTable, training: Self | None) -> Self:
        if pa.types.is_nested(table.type_of(self.column)):
            raise HeadraceError(f"{self.quoted()} holds lists. Name a column with one label a row.")
        return replace(self, numbers=ClassNumbers(table.classes))

    def make(self, rows: Rows, keys: Keys) -> Made:
        numbers = self.numbers(rows.column(self.column))
        bad = dict.fromkeys(np.flatnonzero(numbers == NO_LABEL).tolist(), f"it has no {self.name}")
        return Made({self.name: numbers}, bad)


@dataclass(frozen=True, kw_only=True)
class Flags(Label):
    """Makes float32 N×C, which is 1 for the classes that a row has.

    A cell lists its classes, perhaps none, or has a 0 or 1 for every class. `flags` is then their number, and is found
    if it is None. `minus_one` is what a flag of −1 counts as, 0 or 1. Tables use it for "unsure" or for "absent".
    """

    flags: int | None = None
    minus_one: int | None = None
    width: int = found(0)

    padding_value, labels_may_be_flags, is_thread_safe = 0, True, True

    def open(self, table: SplitTable, training: Self | None) -> Self:
        kind = table.type_of(self.column)
        if not is_list(kind) or pa.types.is_nested(kind.value_type):
            raise HeadraceError(f"{self.quoted()} holds {type_name(kind)}, not a list of labels.")
        known = (training or self).flags
        flags = self._count_flags(table) if known is None else known
        self._check(flags, table.classes)
        values: list[labels.Label] = [0, 1] if self.minus_one is None else [0, 1, -1]
        numbers = ClassNumbers(values if flags else table.classes)
        return replace(self, flags=flags, numbers=numbers, width=flags or len(table.classes))

    def _count_flags(self, table: SplitTable) -> int:
        """Lists of 0, 1 and −1 are flags if they repeat a value, are booleans, or are all pairs."""
        if not (self.classes or set(table.classes) <= _FLAG_VALUES):
            return 0
        spread = table.read_spread(self.column, _PROBED_ROWS)
        lists = [row for rows in spread for row in rows.column(self.column).to_pylist() if row]
        if not {value for row in lists for value in row} <= {None, *_FLAG_VALUES}:
            return 0
        lengths = [len(row) for row in lists]
        are_flags = any(len(set(row)) < len(row) or isinstance(row[0], bool) for row in lists)
        return max(lengths, key=lengths.count) if are_flags or set(lengths) == {2} else 0

    def _check(self, flags: int, classes: list[labels.Label]) -> None:
        if self.minus_one is not None and (not flags or str(self.minus_one) not in ("0", "1")):
            raise HeadraceError(f"task.samples.minus_one={self.minus_one} must be 0 or 1, and acts only on flags.")
        if flags and self.minus_one is None and -1 in classes:
            raise HeadraceError(
                f"The flags of {self.quoted()} include -1, which may mean unsure or absent. "
                "Set task.samples.minus_one to 0 or 1, which it then counts as."
            )
        if not flags and not self.classes:
            refuse_missing_numbers(classes)
        if flags and self.classes and len(self.classes) != flags:
            raise HeadraceError(f"data.classes lists {len(self.classes)} classes, but a label has {flags} flags.")

    def make(self, rows: Rows, keys: Keys) -> Made:
        lists = rows.column(self.column)
        lengths = list_lengths(lists)
        places, numbers = np.repeat(np.arange(len(rows)), lengths), self.numbers(lists.flatten())
        within = "" if self.name == "label" else f" in {self.name}"
        bad = dict.fromkeys(places[numbers == NO_LABEL].tolist(), f"one of its labels{within} is null or -1")
        has_class = np.zeros((len(rows), self.width), np.float32)
        if self.flags:
            numbers[numbers == 2] = self.minus_one or 0
            fits, misfit = lengths == self.flags, f"is not {self.flags} flags, as others are"
            has_class[fits] = numbers[fits[places]].reshape(-1, self.flags)
            bad |= dict.fromkeys(np.flatnonzero(~fits).tolist(), f"its {self.name} {misfit}")
        else:
            has_class[places, numbers] = 1
        is_null = np.flatnonzero(lists.is_null()).tolist()
        bad |= dict.fromkeys(is_null, f"it has no {self.name}; an empty list means no class")
        return Made({self.name: has_class}, bad)

    def recipe(self) -> dict[str, Any]:
        recipe = super().recipe()
        recipe["the number of flags in a label"] = recipe.pop(f"fields.{self.name}.flags")  # as released runs have it
        return recipe

    def facts(self) -> dict[str, Any]:
        arguments = {"flags": self.flags} | ({} if self.minus_one is None else {"minus_one": self.minus_one})
        names = {"classes": list(self.classes or range(self.flags))} if self.flags else {}
        return {"task_arguments": arguments, **names}
