"""Turns the Python values that `prepare` returns into Arrow columns, without dropping or rounding any of them."""

import io
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from headrace.lake import marks, tensors
from headrace.lake.schema import is_list, plain_type, type_name

UNFIT = (pa.ArrowException, TypeError, ValueError, OverflowError)  # what this module raises for values of other types

_PLAIN = {type(None), bool, int, float, str, bytes}
_PNG_MODES = ("1", "L", "LA", "P", "RGBA", "I;16")


def storable(value: Any, *, is_image: bool, is_nested: bool = False) -> Any:
    """A value made of what Arrow takes, or an array of numbers. In a column of images, pixels become a file."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Image.Image):
        if not is_image:
            raise TypeError("it is a Pillow image, which only a field of images takes, or `map` without a snapshot")
        return _as_file(value)
    if isinstance(value, Mapping):
        return {name: storable(own, is_image=is_image, is_nested=True) for name, own in value.items()}
    if isinstance(value, list | tuple):
        is_plain = set(map(type, value)) <= _PLAIN
        return list(value) if is_plain else [storable(own, is_image=is_image, is_nested=True) for own in value]
    if not hasattr(value, "__array__"):
        return value
    array = np.asarray(value)
    if is_image and array.ndim > 1:
        return _as_file(array)
    return array.tolist() if array.dtype.kind not in "buif" or (is_nested and array.ndim) else array[()]


def _as_file(image: Image.Image | np.ndarray) -> bytes:
    """Nothing is compressed, since the file is decoded at once."""
    file = io.BytesIO()
    if isinstance(image, np.ndarray) or (image.mode.startswith(("I", "F")) and image.mode not in _PNG_MODES):
        array = np.asarray(image)
        np.save(file, array.astype(np.uint8) if array.dtype == bool else array, allow_pickle=False)
    elif image.mode in _PNG_MODES:
        image.save(file, "PNG", compress_level=0)
    else:
        image.convert("RGB").save(file, "PPM")
    return file.getvalue()


def _inferred(values: Sequence[Any]) -> pa.Array:
    array = pa.array([value.tolist() if isinstance(value, np.ndarray) else value for value in values])
    if pa.types.is_binary(array.type) and any(isinstance(value, str) for value in values):
        raise TypeError("it is text in one row, and bytes in another")
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _tensor_field(name: str, item: pa.DataType, shapes: set[tuple[int, ...] | None]) -> pa.Field:
    metadata = tensors.settled_metadata(name, {str(shape): tensors.Layout(shape) for shape in shapes})
    field = pa.field(name, pa.large_list(item), metadata=metadata)
    return field.with_type(tensors.ragged_type(field.type)) if tensors.is_ragged(field) else field


def field_of(name: str, values: Sequence[Any], *, as_tensors: bool) -> pa.Field:
    """The field that holds these `storable` values. Arrays are tensors if so asked, and otherwise lists."""
    present = [value for value in values if value is not None]
    if as_tensors and present and all(isinstance(value, np.ndarray) for value in present):
        item = pa.from_numpy_dtype(np.result_type(*{value.dtype for value in present}))
        field = _tensor_field(name, item, {value.shape if value.size else None for value in present})
    else:
        field = pa.field(name, plain_type(_inferred(present).type))
    return field.with_nullable(len(present) < len(values))


def _tensor_parts(field: pa.Field) -> tuple[pa.DataType, tuple[int, ...] | None] | None:
    """The type of a tensor's numbers and its shape, if the field's cells are arrays in Python."""
    if layout := tensors.layout_of(field):
        return (field.type.field("data").type if tensors.is_ragged(field) else field.type).value_type, layout.shape
    kind, shape = field.type, list[int]()
    while pa.types.is_fixed_size_list(kind):
        kind, shape = kind.value_type, [*shape, kind.list_size]
    return (kind, tuple(shape)) if shape and pa.types.is_primitive(kind) else None


def _embeds_bytes(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and set(kind.names) == {"bytes", "path"}  # Hugging Face's image


def widened(first: pa.Field, second: pa.Field) -> pa.Field:
    """The field that holds the values of both."""
    name, is_nullable = first.name, first.nullable or second.nullable
    for one, other in ((first, second), (second, first)):
        is_file = other.type == pa.large_binary() and _embeds_bytes(one.type)
        if other.type == pa.null() or is_file or (one.type == other.type and one.metadata == other.metadata):
            return one.with_nullable(is_nullable)
    if (ours := _tensor_parts(first)) and (theirs := _tensor_parts(second)):
        return _tensor_field(name, _wider(ours[0], theirs[0]), {ours[1], theirs[1]}).with_nullable(is_nullable)
    return pa.field(name, _wider(first.type, second.type), is_nullable)


def _wider(*kinds: pa.DataType) -> pa.DataType:
    try:
        return pa.unify_schemas([pa.schema({"": kind}) for kind in kinds], promote_options="permissive")[0].type
    except pa.ArrowException:
        raise TypeError(f"it is {type_name(kinds[1])} here, but {type_name(kinds[0])} in other rows") from None


def column_of(values: Sequence[Any], field: pa.Field) -> pa.Array:
    """The `storable` values in the field's form. Raises one of `UNFIT` if that would change any."""
    if parts := tensors.layout_of(field) and _tensor_parts(field):
        return pa.array([None if value is None else _flat(np.asarray(value), *parts) for value in values], field.type)
    if _embeds_bytes(field.type):
        values = [{"bytes": value} if isinstance(value, bytes) else value for value in values]
    if marked := marks.marks_of(field):
        values = [_with_json_as_text(value, marked, ()) for value in values]
    inferred = _inferred(values)
    if not _fits(inferred, field.type):
        raise TypeError(
            f"it is {type_name(inferred.type)} here, but {type_name(field.type)} in the rows tried at first"
        )
    if plain_type(inferred.type) == field.type:
        return inferred.cast(field.type)
    return pa.array(inferred.to_pylist(), field.type)


def _with_json_as_text(value: Any, marked: Mapping[marks.Path, str], path: marks.Path) -> Any:
    if value is not None and marked.get(path) == marks.JSON:
        return json.dumps(value, default=_plain_numbers)
    if isinstance(value, dict):
        return {name: _with_json_as_text(own, marked, (*path, name)) for name, own in value.items()}
    return [_with_json_as_text(own, marked, (*path, None)) for own in value] if isinstance(value, list) else value


def _plain_numbers(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"JSON cannot hold {type(value).__name__}")
    return value.tolist()


def _flat(array: np.ndarray, item: pa.DataType, shape: tuple[int, ...] | None) -> Any:
    flat = array.ravel().astype(item.to_pandas_dtype(), copy=False)
    if flat.dtype != array.dtype and not np.array_equal(flat, array.ravel(), equal_nan=True):
        raise TypeError(f"it holds {array.dtype} here, but {flat.dtype} in the rows tried at first")
    if shape not in (None, array.shape):
        raise ValueError(f"its shape is {array.shape} here, but {shape} in the rows tried at first")
    return flat if shape else {"data": flat, "shape": array.shape}


def _fits(values: pa.Array, kind: pa.DataType) -> bool:
    """Arrow itself would drop a struct's unknown fields, cut 2.5 to 2, and take a text for a list of letters."""
    own = values.type
    if own == pa.null():
        return True
    if is_list(own):
        return is_list(kind) and _fits(values.flatten(), kind.value_type)
    if pa.types.is_struct(own):
        children = zip(own.names, values.flatten(), strict=True)
        return pa.types.is_struct(kind) and all(
            name in kind.names and _fits(child, kind.field(name).type) for name, child in children
        )
    is_number = pa.types.is_integer(own) and (pa.types.is_integer(kind) or pa.types.is_floating(kind))
    if not (is_number or plain_type(own).id == kind.id or (pa.types.is_floating(own) and pa.types.is_floating(kind))):
        return False
    cast = values.cast(kind)  # which raises for all that is lost, except the digits of a float
    return not pa.types.is_floating(own) or np.array_equal(cast.to_numpy(False), values.to_numpy(False), equal_nan=True)


def has_no_place_for_null(field: pa.Field) -> bool:
    """Whether a kept column's array would be of another type if the column could hold a null."""
    return pa.types.is_integer(field.type) or field.type == pa.bool_() or bool(_tensor_parts(field))


def blank(field: pa.Field) -> Any:
    """A value for a bad row, with which a kept column still gives the array that it gives for good rows."""
    if (parts := _tensor_parts(field)) and parts[1]:
        return np.zeros(parts[1], parts[0].to_pandas_dtype())
    if is_list(field.type) and not pa.types.is_fixed_size_list(field.type):
        return []
    if field.nullable or _tensor_parts(field):
        return None
    return False if field.type == pa.bool_() else 0
