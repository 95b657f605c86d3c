import io
import pickle
import struct

import numpy as np
import pytest
from PIL import Image, ImageOps

from headrace.errors import BadRow
from headrace.images.codecs import png_crops
from headrace.images.codecs.decode import StoredImage
from tests.support.tables import REAL_FILES, difference, encode, needs_real_files, pixels

both_paths = pytest.mark.parametrize("fast", [True, False])
RGB = pixels(1)
GREY = np.repeat(RGB[:, :, :1], 3, axis=2)


def decode(data, fast, box=None, max_pixels=10**8):
    picture = StoredImage(memoryview(data), max_pixels=max_pixels, fast=fast)
    return picture.crop(box or (0, 0, picture.height, picture.width))


def saved(function, array):
    buffer = io.BytesIO()
    function(buffer, array)
    return buffer.getvalue()


def with_orientation(value, kind="JPEG"):
    exif = Image.Exif()
    exif[0x0112] = value
    return encode(RGB, kind, exif=exif)


@both_paths
@pytest.mark.parametrize(
    ("data", "expected", "tolerance"),
    [
        *[(encode(RGB, kind), RGB, 0) for kind in ("PNG", "BMP", "TIFF", "PPM")],
        (encode(RGB, "WEBP", lossless=True), RGB, 0),
        (encode(RGB, "GIF"), RGB, 9),
        (encode(RGB, quality=95, subsampling=0, progressive=True), RGB, 2),
        (encode(RGB, quality=95, keep_rgb=True), RGB, 2),
        (encode(RGB, quality=95, subsampling=0) + b"\0" * 9, RGB, 2),
        (encode(Image.fromarray(RGB).convert("CMYK"), quality=95), RGB, 2),
        (encode(GREY[:, :, 0], quality=95), GREY, 2),
        (encode(GREY[:, :, 0].astype(np.uint16) * 257, "PNG"), GREY, 0),
        (encode(GREY[:, :, 0], "PNG"), GREY, 0),
        (encode(np.zeros((4, 4, 3), np.uint8), "PNG", transparency=(0, 0, 0)), np.full((4, 4, 3), 255), 0),
        (encode(Image.fromarray(RGB).convert("RGBA"), "PNG"), RGB, 0),
        (encode(np.zeros((4, 4, 4), np.uint8), "PNG"), np.full((4, 4, 3), 255), 0),
        (encode(Image.new("P", (4, 4)), "PNG", transparency=0), np.full((4, 4, 3), 255), 0),
        (encode(RGB, quality=95, subsampling=0, exif=b"Exif\0\0MM\0*broken"), RGB, 2),
        (encode(GREY[:, :, 0].astype(np.int32), "TIFF"), GREY, 0),
        (saved(np.save, RGB), RGB, 0),
        (saved(np.save, RGB.transpose(2, 0, 1) / 255), RGB, 0),
        (saved(np.savez_compressed, GREY[:, :, 0]), GREY, 0),
    ],
    ids=lambda value: "",
)
def test_ordinary_images_decode_to_the_right_rgb(data, expected, tolerance, fast):
    got = decode(data, fast)
    assert got.dtype == np.uint8
    assert difference(got, expected) <= tolerance


@both_paths
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_before_the_crop(orientation, kind, fast):
    data = with_orientation(orientation, kind)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    np.testing.assert_array_equal(decode(data, fast), upright)
    np.testing.assert_array_equal(decode(data, fast, (2, 5, 10, 20)), upright[2:12, 5:25])


@both_paths
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("kept", [0.02, 0.5, 0.97])
def test_a_truncated_image_is_bad_even_if_the_crop_ends_before_the_cut(kind, kept, fast):
    data = encode(pixels(0, 400, 300), kind)
    with pytest.raises(BadRow):
        decode(data[: int(len(data) * kept)], fast, (0, 0, 8, 8))


def test_a_damaged_png_gets_the_same_verdict_on_both_paths():
    def outcome(data, fast):
        try:
            return decode(data, fast).tobytes()
        except BadRow:
            return None

    whole = encode(pixels(0, 6, 5), "PNG")
    plain = png_crops.plain(memoryview(whole))
    assert (plain.height, plain.width) == decode(whole, True).shape[:2]
    for place in range(len(whole)):
        data = whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
        assert outcome(data, True) == outcome(data, False), place


@both_paths
@pytest.mark.parametrize(
    "data", [b"", b"<html>404</html>", b"\xff\xd8\xff\xd9", b"%!PS-Adobe-3.0 EPSF-3.0\n", b"P6\n9 9\n255\nabc"]
)
def test_other_bytes_are_bad(data, fast):
    with pytest.raises(BadRow):
        decode(data, fast)


@both_paths
def test_an_image_past_the_pixel_limit_is_refused_from_its_header(fast):
    data = bytearray(encode(RGB))
    struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, 60_000, 60_000)
    with pytest.raises(BadRow, match=r"60000×60000 pixels, more than data\.max_pixels=100000000"):
        StoredImage(memoryview(bytes(data)), max_pixels=10**8, fast=fast)
    with pytest.raises(BadRow, match="max_pixels"):
        StoredImage(memoryview(encode(RGB, "PNG")), max_pixels=100, fast=fast)


def test_an_array_of_objects_is_never_unpickled(monkeypatch):
    data = saved(np.save, np.array([{"a": 1}], object))
    monkeypatch.setattr(pickle, "load", pytest.fail)
    with pytest.raises(BadRow, match="not an array of pixels"):
        decode(data, True)


@needs_real_files
@both_paths
def test_real_files_decode_as_pillow_shows_them(fast):
    paths = [path for path in (REAL_FILES / "images").iterdir() if path.suffix]
    assert len(paths) == 14
    for path in paths:
        expected = np.asarray(ImageOps.exif_transpose(Image.open(path)).convert("RGB"))
        assert difference(decode(path.read_bytes(), fast), expected) < 0.5, path.name
