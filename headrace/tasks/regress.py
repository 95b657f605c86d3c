"""Numbers for each image: `image`, and `label` (float32), which is N for one number a row and N×K for lists of K."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import HeadraceError
from headrace.images.evaluation import fit, stretch
from headrace.images.live import expanded
from headrace.lake.schema import is_list, type_name
from headrace.order.draws import Keys
from headrace.samples.base import Context, Made
from headrace.samples.rows import Rows
from headrace.tasks.on_images import OnImages

_PROBED_ROWS = 4096


class Regress(OnImages):
    """The labels keep the table's units. `facts` has their mean and spread, by which the model scales its output."""

    roles = ("image", "label")
    labels_are_classes = False
    padding: Mapping[str, Any] = {"image": 0, "label": 0}

    def __init__(self, context: Context) -> None:
        self._name = name = context.settings.data.columns["label"]
        kind = context.index.schema.field(name).type
        item = kind.value_type if is_list(kind) else kind
        if not (pa.types.is_integer(item) or pa.types.is_floating(item) or pa.types.is_decimal(item)):
            raise HeadraceError(
                f"data.columns.label={name} holds {type_name(kind)}, but task=regress needs a number or a list of them."
            )
        crops = any("Crop" in str(target.get("_target_")) for target in expanded(context.settings.augment, "augment"))
        super().__init__(context, evaluation=fit if crops else stretch)  # the label may be anywhere in the image
        probed = pa.concat_arrays([rows.column(name) for rows in context.read_spread(name, _PROBED_ROWS)])
        lengths = pc.mode(pc.list_value_length(probed)).field("mode").to_pylist() if is_list(kind) else []
        self._shape: tuple[int, ...] = getattr(context.training, "_shape", tuple(lengths))
        values, bad = self._values(probed)
        if len(bad) == len(values):
            raise HeadraceError(f"data.columns.label={name} is of no use: in the first row, {bad[0]}. Name another.")
        self._good = np.delete(values, list(bad), axis=0).astype(np.float64)

    def _values(self, column: pa.Array) -> tuple[np.ndarray, dict[int, str]]:
        values = np.full((len(column), *self._shape), np.nan, np.float32)
        fits = np.ones(len(column), bool)
        if is_list(column.type):
            fits = pc.list_value_length(column).fill_null(0).to_numpy() == (self._shape or [-1])[0]
            column = column.filter(fits).flatten()
        with np.errstate(over="ignore"):
            numbers = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
            values[fits] = numbers.reshape(fits.sum(), *self._shape)
        is_bad = ~np.isfinite(values.reshape(len(values), -1)).all(axis=1) | (not values.size)
        wanted = f"{self._shape[0]} finite numbers" if self._shape else "a finite number"
        return values, dict.fromkeys(np.flatnonzero(is_bad).tolist(), f"its label is not {wanted}")

    def make(self, rows: Rows, keys: Keys) -> Made:
        values, bad = self._values(rows.column(self._name))
        return Made({"label": values}, bad) | super().make(rows, keys)

    def facts(self) -> dict[str, Any]:
        mean, std = self._good.mean(axis=0), self._good.std(axis=0)
        return super().facts() | {"label_mean": mean.tolist(), "label_std": np.where(std > 0, std, 1).tolist()}
