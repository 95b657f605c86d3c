"""Tensor columns as Arrow, Ray and polars write them, kept or as images."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pytest

from headrace.errors import HeadraceError
from tests.support.tables import photos, raw, write

WIDE, TALL = (np.random.default_rng(0).integers(0, 256, (1, *size, 3), np.uint8) for size in [(6, 10), (10, 6)])


def marked(storage, name, details):
    """A table with an extension column, whether or not this process has registered its type."""
    marks = {"ARROW:extension:name": name, "ARROW:extension:metadata": details}
    return pa.table([storage], schema=pa.schema([pa.field("image", storage.type, metadata=marks)]))


def by_arrow(arrays, **options):
    return pa.table({"image": pa.FixedShapeTensorArray.from_numpy_ndarray(arrays, **options)})


def by_arrow_transposed(arrays):
    return by_arrow(np.ascontiguousarray(arrays.swapaxes(1, 2)).swapaxes(1, 2))


def by_arrow_from_planes(arrays):
    return by_arrow(np.ascontiguousarray(arrays.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1))


def ragged(arrays, data_type, shape_type):
    cells = [{"data": array.ravel(), "shape": list(array.shape)} for array in arrays]
    return pa.array(cells, pa.struct({"data": data_type, "shape": shape_type}))


def by_arrow_ragged(arrays):
    cells = ragged(arrays.swapaxes(1, 2), pa.list_(pa.uint8()), pa.list_(pa.int32(), 3))
    return marked(cells, "arrow.variable_shape_tensor", json.dumps({"permutation": [1, 0, 2]}))


def by_ray(arrays):
    cells = pa.array([array.ravel() for array in arrays], pa.large_list(pa.uint8()))
    return marked(cells, "ray.data.arrow_tensor_v2", json.dumps(arrays.shape[1:]))


def by_ray_ragged(arrays):
    cells = ragged(arrays, pa.large_list(pa.uint8()), pa.list_(pa.int64()))
    return marked(cells, "ray.data.arrow_variable_shaped_tensor", "3")


def save(folder, *tables):
    for number, table in enumerate(tables):
        write(folder / f"{number}.parquet", table.append_column("label", [[number] * len(table)]))
    return folder


def as_images(folder, rows):
    return photos(folder, "augment=none", "image_size=6", "shuffle.enabled=false", f"loader.batch_size={rows}")


WRITERS = [by_arrow, by_arrow_transposed, by_arrow_from_planes, by_arrow_ragged, by_ray, by_ray_ragged]


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("second", [WIDE[:, ::-1].copy(), TALL], ids=["one shape", "two shapes"])
def test_each_file_is_read_in_its_own_shape_and_order(tmp_path, writer, second):
    save(tmp_path, by_ray(WIDE), writer(second))
    kept = raw(tmp_path, "[image]", "loader.batch_size=2").batch(0)["image"]
    assert [array.tolist() for array in kept] == [WIDE[0].tolist(), second[0].tolist()]
    centre = second[0, 2:8] if second is TALL else second[0, :, 2:8]
    assert as_images(tmp_path, 2).batch(0)["image"].tolist() == [WIDE[0, :, 2:8].tolist(), centre.tolist()]


def test_a_snapshot_keeps_a_ragged_column(tmp_path, jobs_here):
    save(tmp_path / "t", by_ray(WIDE), by_ray(TALL))
    kept = raw(tmp_path / "t", "[image]", "loader.batch_size=2", "snapshot.enabled=true").batch(0)["image"]
    assert [array.shape for array in kept] == [(6, 10, 3), (10, 6, 3)]


def test_named_axes_turn_an_image_upright(tmp_path):
    save(tmp_path, by_arrow(np.ascontiguousarray(WIDE.swapaxes(1, 2)), dim_names=["W", "H", "C"]))
    assert as_images(tmp_path, 1).batch(0)["image"].tolist() == WIDE[:, :, 2:8].tolist()


def test_a_permutation_with_two_readings_is_refused(tmp_path):
    save(tmp_path, by_arrow(np.zeros((1, 5, 6, 7)).transpose(0, 3, 1, 2)))
    with pytest.raises(HeadraceError, match="pyarrow writes one way and Arrow specifies another"):
        raw(tmp_path, "[image]")


def test_a_pickled_shape_is_read_without_unpickling():
    from headrace.lake.tensors import layout_of

    table = marked(pa.array([[0]]), "ray.data.arrow_tensor_v2", pickle.dumps((300, 70_000, 3)))
    assert layout_of(table.field("image")).shape == (300, 70_000, 3)


@pytest.mark.parametrize("settings", [[], ["data.nulls=fill"]])
def test_the_nested_lists_of_polars_are_one_array(tmp_path, settings):
    arrays = np.arange(5 * 24, dtype=np.int16).reshape(5, 2, 4, 3)
    write(tmp_path / "0.parquet", {"x": pa.array(arrays.tolist(), pa.list_(pa.list_(pa.list_(pa.int16(), 3), 4), 2))})
    kept = raw(tmp_path, "[x]", "loader.batch_size=3", *settings).batch(1)["x"]
    assert (kept.dtype, kept[:2].tolist()) == (np.int16, arrays[3:].tolist())
