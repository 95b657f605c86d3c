"""Reads the tensor types of Arrow and Ray, whose shape and order of axes may differ from file to file.

A table's tensor column settles on one of two forms, both in row-major order. If every file declares the same shape,
cells are flat lists, and the field's metadata has the shape. Otherwise they are *ragged*: structs of data and shape.
"""

import json
import pickletools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import HeadraceError

_SHAPE = b"headrace.shape"  # a JSON list, or null for a ragged column
_AXES = b"headrace.axes"  # the initials of the axes' names, such as chw, if the writer gave names
_CHANNEL_COUNTS = (1, 3, 4)


class Layout(NamedTuple):
    """How one file stores a tensor column."""

    shape: tuple[int, ...] | None  # as stored; None if each cell has its own
    permutation: tuple[int, ...] = ()  # for `np.transpose`, from the stored order of axes; empty if that is the order
    axes: str = ""

    @property
    def logical_shape(self) -> tuple[int, ...] | None:
        return self.shape and tuple(self.shape[axis] for axis in self.permutation or range(len(self.shape)))


def extension(field: pa.Field) -> tuple[str, bytes]:
    """Return a field's extension name and metadata, whether or not this process has registered the type."""
    kind, metadata = field.type, field.metadata or {}
    if isinstance(kind, pa.ExtensionType):
        return kind.extension_name, kind.__arrow_ext_serialize__()
    if isinstance(kind, pa.BaseExtensionType):  # pyarrow 27 tells the details of a variable shape only in words
        lists = dict(re.findall(r"(shape|permutation|dim_names)=\[(.*?)\]", str(kind)))
        return kind.extension_name, json.dumps({key: text.split(",") for key, text in lists.items() if text}).encode()
    return metadata.get(b"ARROW:extension:name", b"").decode(), metadata.get(b"ARROW:extension:metadata", b"")


def layout_of(field: pa.Field) -> Layout | None:
    """Return the layout that a stored or settled field declares, or None if it is no tensor."""
    (name, details), metadata = extension(field), field.metadata or {}
    if _SHAPE in metadata:
        shape = json.loads(metadata[_SHAPE])
        return Layout(shape and tuple(shape), axes=metadata.get(_AXES, b"").decode())
    if name.startswith("ray.data.arrow_tensor"):
        return Layout(tuple(_rays_shape(details)))
    if name == "ray.data.arrow_variable_shaped_tensor":
        return Layout(None)
    if name not in ("arrow.fixed_shape_tensor", "arrow.variable_shape_tensor"):
        return None
    declared = json.loads(details or "{}")
    shape = tuple(map(int, declared["shape"])) if "fixed" in name else None
    order = _meant_order(field.name, shape, list(map(int, declared.get("permutation", ()))))
    initials = [axis[:1].lower() for axis in declared.get("dim_names", ())]
    axes = "".join([initials[axis] for axis in order] if order and initials else initials)
    return Layout(shape, order, axes)


def _rays_shape(details: bytes) -> list[int]:
    """Ray 2.49 to 2.54 pickled the shape. Its integers are read from the opcodes, and nothing is unpickled."""
    if details.startswith(b"["):
        return json.loads(details)
    return [int(str(value)) for code, value, _ in pickletools.genops(details) if code.name.startswith("BININT")]


def _meant_order(name: str, shape: tuple[int, ...] | None, permutation: list[int]) -> tuple[int, ...]:
    """pyarrow 27's `from_numpy_ndarray` writes the inverse of what Arrow specifies, so the two must agree.

    The exception is a picture whose channels were moved from one end to the other, which only one of the two does.
    """
    if permutation == sorted(permutation):
        return ()
    if shape is None or permutation == np.argsort(permutation).tolist():
        return tuple(permutation)
    if len(shape) == 3 and (shape[0] in _CHANNEL_COUNTS) != (shape[2] in _CHANNEL_COUNTS):
        return (1, 2, 0) if shape[0] in _CHANNEL_COUNTS else (2, 0, 1)
    raise HeadraceError(
        f"Column {name} holds tensors with the permutation {permutation}, which pyarrow writes one way and Arrow "
        "specifies another. Write them again from np.ascontiguousarray."
    )


def settled_metadata(name: str, layouts: Mapping[str, Layout]) -> dict[bytes, bytes]:
    """Return the metadata of a table's field, given its layout in each file, by path."""
    named = {layout.axes: path for path, layout in layouts.items() if layout.axes}
    if len(named) > 1:
        (axes, path), (other_axes, other_path), *_ = named.items()
        raise HeadraceError(
            f"Column {name} has the axes {axes} in {path} but {other_axes} in {other_path}. Rewrite one."
        )
    shapes = {layout.logical_shape for layout in layouts.values()}
    metadata = {_SHAPE: json.dumps(shapes.pop() if len(shapes) == 1 else None).encode()}
    return metadata | ({_AXES: min(named).encode()} if named else {})


def is_ragged(field: pa.Field) -> bool:
    return (field.metadata or {}).get(_SHAPE) == b"null"


def ragged_type(stored: pa.DataType) -> pa.DataType:
    """Return the ragged form of a file's tensor type, which is a list or a struct of data and shape."""
    lists = stored.field("data").type if pa.types.is_struct(stored) else stored
    return pa.struct({"data": pa.large_list(lists.value_type), "shape": pa.large_list(pa.int64())})


def converted(values: pa.Array, layout: Layout, settled: pa.Field) -> pa.Array:
    """Convert one file's cells, without their extension type, to the table's form."""
    if not is_ragged(settled) and not layout.permutation:
        return values.cast(settled.type)
    if layout.shape is None:
        data, shapes = (pc.struct_field(values, part) for part in ("data", "shape"))
    else:
        data, shapes = values, pa.repeat(pa.scalar(layout.shape, pa.large_list(pa.int64())), len(values))
    if order := layout.permutation:
        cells = [cell if cell is None else cell.transpose(order) for cell in arrays(data, shapes)]
        data = pa.array([cell if cell is None else cell.ravel() for cell in cells], pa.large_list(data.type.value_type))
        shapes = pa.array([cell if cell is None else cell.shape for cell in cells], pa.large_list(pa.int64()))
    if not is_ragged(settled):
        return data.cast(settled.type)
    return pa.StructArray.from_arrays([data, shapes], ["data", "shape"], mask=values.is_null()).cast(settled.type)


def arrays(data: pa.Array, shapes: pa.Array) -> list[Any]:
    """Return each cell as an array of its shape, or None. Raises `pa.ArrowInvalid` if the two do not fit."""
    try:
        return [
            None if cell.values is None else cell.values.to_numpy(zero_copy_only=False, writable=True).reshape(shape)
            for cell, shape in zip(data, shapes.to_pylist(), strict=True)
        ]
    except (ValueError, TypeError) as error:
        raise pa.ArrowInvalid(f"a tensor's values do not fill its shape ({error})") from None
