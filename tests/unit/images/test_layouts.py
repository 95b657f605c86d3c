"""The ways in which writers store an image in a column."""

import numpy as np
import pyarrow as pa
import pytest

from headrace.errors import HeadraceError
from tests.support.tables import encode, photos, pixels, write

IMAGES = np.stack([pixels(seed, 16, 16) for seed in range(8)])
PNGS = [encode(image, "PNG") for image in IMAGES]


def spark(image):
    return {"origin": "", "height": 16, "width": 16, "nChannels": 3, "mode": 16, "data": image[:, :, ::-1].tobytes()}


def read(folder, images, *overrides):
    write(folder / "t.parquet", {"image": images, "label": [0] * 8}, 3)
    return photos(folder, "augment=none", "shuffle.enabled=false", *overrides).batch(0)["image"]


@pytest.mark.parametrize(
    ("images", "overrides"),
    [
        (pa.array(PNGS, pa.large_binary()), []),
        (pa.array(PNGS).dictionary_encode(), []),
        ([{"bytes": png, "path": None} for png in PNGS], []),
        ([{"bytes": png if n % 2 else None, "path": f"files/{n}.png"} for n, png in enumerate(PNGS)], []),
        ([f"files/{n}.png" for n in range(8)], []),
        ([spark(image) for image in IMAGES], []),
        ([{"photo": {"content": png}, "size": 3} for png in PNGS], ["data.columns.image=image.photo.content"]),
        (IMAGES.tolist(), []),
        (pa.FixedShapeTensorArray.from_numpy_ndarray(IMAGES), []),
        (list(IMAGES.reshape(8, -1)), ["data.image_shape=[16,16,3]"]),
        ([image.tobytes() for image in IMAGES], ["data.image_shape=[16,16,3]"]),
    ],
    ids=lambda value: "",
)
def test_each_layout_gives_the_same_pixels(tmp_path, images, overrides):
    (tmp_path / "files").mkdir()
    for number, png in enumerate(PNGS):
        (tmp_path / "files" / f"{number}.png").write_bytes(png)
    np.testing.assert_array_equal(read(tmp_path, images, *overrides), IMAGES)


@pytest.mark.parametrize("images", [list(range(8)), [[1, 2, 3]] * 8, [{"a": 1}] * 8])
def test_a_column_that_holds_no_images_is_refused_by_name(tmp_path, images):
    with pytest.raises(HeadraceError, match=r"data\.columns\.image=image holds"):
        read(tmp_path, images)


@pytest.mark.parametrize(
    ("cell", "reason"),
    [
        ("http://127.0.0.1:9/a.png", "is not on the storage of"),
        ("absent.png", "does not exist"),
        ("/dev/zero", "lies outside"),
        (".", "is not a file with content"),
        (spark(IMAGES[0]) | {"height": -1, "data": b""}, "has no image"),
        (spark(IMAGES[0]) | {"height": 9}, "do not fill the shape"),
    ],
)
def test_a_cell_that_leads_to_no_image_is_a_bad_row(tmp_path, cell, reason):
    with pytest.raises(HeadraceError, match=f"Bad row 0 of .*{reason}"):
        read(tmp_path, [cell] * 8)
