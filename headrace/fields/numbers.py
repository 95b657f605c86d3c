"""The field of a number, or a list of numbers, to predict for each row."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import HeadraceError
from headrace.fields.base import Field, derived, found
from headrace.lake.schema import is_list, type_name
from headrace.order.draws import Keys
from headrace.samples.base import Cost, Made, SplitTable
from headrace.samples.rows import Rows, list_lengths

_PROBED_ROWS = 4096


@dataclass(frozen=True, kw_only=True)
class Numbers(Field):
    """Makes float32 N, or N×K from lists of K, in the table's units. A model scales its output by their `facts`."""

    shape: tuple[int, ...] = found(())
    probed: np.ndarray = found()  # the good values of rows from all over the table

    cost, gil_share, is_thread_safe = Cost(0, 0), 0.0, True

    @derived
    def labels_are_classes(self) -> bool:
        return self.name != "label"

    def open(self, table: SplitTable, training: Self | None) -> Self:
        kind = table.type_of(self.column)
        item = kind.value_type if is_list(kind) else kind
        if not (pa.types.is_integer(item) or pa.types.is_floating(item) or pa.types.is_decimal(item)):
            raise HeadraceError(f"{self.quoted()} holds {type_name(kind)}, not a number or a list of them.")
        probed = pa.concat_arrays([rows.column(self.column) for rows in table.read_spread(self.column, _PROBED_ROWS)])
        lengths = pc.mode(pc.list_value_length(probed)).field("mode").to_pylist() if is_list(kind) else []
        field = replace(self, shape=training.shape if training else tuple(lengths))
        values, bad = field._values(probed)
        if len(bad) == len(values):
            raise HeadraceError(f"{self.quoted()} is of no use: in the first row, {bad[0]}. Name another.")
        return replace(field, probed=np.delete(values, list(bad), axis=0).astype(np.float64))

    def _values(self, column: pa.Array) -> tuple[np.ndarray, dict[int, str]]:
        values = np.full((len(column), *self.shape), np.nan, np.float32)
        fits = np.ones(len(column), bool)
        if is_list(column.type):
            fits = list_lengths(column) == (self.shape or [-1])[0]
            column = column.filter(fits).flatten()
        with np.errstate(over="ignore"):
            numbers = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
            values[fits] = numbers.reshape(fits.sum(), *self.shape)
        is_bad = ~np.isfinite(values.reshape(len(values), -1)).all(axis=1) | (not values.size)
        wanted = f"{self.shape[0]} finite numbers" if self.shape else "a finite number"
        return values, dict.fromkeys(np.flatnonzero(is_bad).tolist(), f"its {self.name} is not {wanted}")

    def make(self, rows: Rows, keys: Keys) -> Made:
        values, bad = self._values(rows.column(self.column))
        return Made({self.name: values}, bad)

    def facts(self) -> dict[str, Any]:
        mean, std = self.probed.mean(axis=0), self.probed.std(axis=0)
        return {"label_mean": mean.tolist(), "label_std": np.where(std > 0, std, 1).tolist()}
