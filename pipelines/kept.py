"""Converts kept columns to NumPy. The result's type depends on the table, never on the batch."""

from typing import Any

import numpy as np
import pyarrow as pa

from pipelines.core.errors import HeadraceError
from pipelines.lake.schema import tensor_shape

_SPARK_VECTOR = {"type", "size", "indices", "values"}


def objects(values: list[Any]) -> np.ndarray:
    """A flat array of objects, even of lists that happen to be equally long."""
    return np.fromiter(values, object, len(values))


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def to_numpy(values: pa.Array, field: pa.Field) -> np.ndarray:
    """Numbers and times keep their type; integers that may be null, and all else, are Python objects."""
    kind, whole = field.type, not field.nullable
    if (
        pa.types.is_floating(kind)
        or pa.types.is_timestamp(kind)
        or pa.types.is_date(kind)
        or (whole and _is_number(kind))
    ):
        return values.to_numpy(zero_copy_only=False)
    shape = tensor_shape(field) or (pa.types.is_fixed_size_list(kind) and (kind.list_size,))
    if shape and whole and _is_number(kind.value_type):
        return values.flatten().to_numpy(zero_copy_only=False).reshape(len(values), *shape)
    if pa.types.is_struct(kind) and set(kind.names) == _SPARK_VECTOR:
        return objects([vector and _dense(vector) for vector in values.to_pylist()])
    try:
        return objects(values.to_pylist())
    except (OverflowError, ValueError) as error:
        raise HeadraceError(
            f"data.keep: column {field.name} holds a value that Python cannot ({error}). "
            "Keep its fields one by one, with dots, or leave it out."
        ) from None


def _dense(vector: dict[str, Any]) -> np.ndarray:
    """Spark ML marks a sparse vector with type 0."""
    if vector["type"]:
        return np.array(vector["values"], np.float64)
    dense = np.zeros(vector["size"])
    dense[vector["indices"]] = vector["values"]
    return dense
