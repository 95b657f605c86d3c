"""Crops of PNGs and WebPs against the whole image, as OpenCV and Pillow decode it; and the silence of every decoder."""

import os
import warnings

import cv2
import numpy as np
import pytest
from PIL import Image

from headrace.errors import BadRow
from headrace.images.cells import EmbeddedCells
from headrace.images.codecs import png, png_crops, webp
from headrace.images.codecs.decode import StoredImage, cut
from headrace.images.codecs.depth import BitDepth
from headrace.images.views import StoredImages
from headrace.kernel import build, jpeg, library
from tests.support.jpegs import exif
from tests.support.pngs import chunk, damaged_bytes, miswritten_png, random_png, random_webp
from tests.support.tables import REAL_FILES, encode, needs_real_files, pixels

CASES = int(os.environ.get("HEADRACE_TEST_CASES", "1500")) // 10
MOST_PIXELS = 10**7


@pytest.fixture(params=[*build.VARIANTS, "off"])
def variant(request, monkeypatch):
    loaded = None if request.param == "off" else library.load(request.param) or pytest.skip("it is not built")
    monkeypatch.setattr(library, "find", lambda: loaded)


def whole_image(data):
    """The released pixels, which are OpenCV's if it reads a plain PNG, and else Pillow's. None for a bad row."""
    if png_crops.plain(memoryview(data)):
        flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
        if (found := cv2.imdecode(np.frombuffer(data, np.uint8), flags)) is not None:
            return found
    try:
        image = StoredImage(memoryview(data), max_pixels=MOST_PIXELS, fast=False)
        return image.crop((0, 0, image.height, image.width))
    except BadRow:
        return None


def check_crops(rng, data):
    """Crops a file three times, of which the later two may stop early. Returns whether Pillow was spared the work."""
    expected = whole_image(data)
    try:
        image = StoredImage(memoryview(data), max_pixels=MOST_PIXELS, fast=True)
        for _ in range(3):
            size = np.array([image.height, image.width])
            extent = rng.integers(1, size + 1)
            box = (*rng.integers(size - extent + 1).tolist(), *extent.tolist())
            got = image.crop(box)
            assert expected is not None and np.array_equal(got, cut(expected, box)), (box, data.hex())
    except BadRow:
        assert expected is None, data.hex()
        return False
    return image.is_sound


def test_crops_of_pngs_have_the_released_pixels(variant):
    rng = np.random.default_rng(0)
    assert np.mean([check_crops(rng, random_png(rng)) for _ in range(CASES)]) > 0.7


@pytest.mark.parametrize("damage", [damaged_bytes, miswritten_png])
def test_a_damaged_png_is_bad_as_released_whatever_the_crop(damage):
    rng = np.random.default_rng(1)
    for _ in range(2 * CASES):
        data = random_png(rng, 30)
        # Transparency after the pixels breaks the standard. OpenCV ignores it, but not Pillow, to which damage leads.
        if data.rfind(b"tRNS") < data.find(b"IDAT"):
            check_crops(rng, damage(rng, data))


def test_crops_of_webps_have_the_released_pixels_and_damage_is_found_whatever_the_crop():
    rng, sound, damaged = np.random.default_rng(2), [], []
    for _ in range(CASES):
        sound.append(check_crops(rng, data := random_webp(rng)))
        damaged += [check_crops(rng, damaged_bytes(rng, data)) for _ in range(2)]
    assert np.mean(sound) > 0.85
    assert 0.1 < np.mean(damaged) < 0.6


def test_pillow_decodes_a_webp_if_it_hides_its_library(monkeypatch):
    monkeypatch.setattr(webp, "_libwebp", lambda: None)
    for options in ({}, {"exif": exif(6)}):
        assert not check_crops(np.random.default_rng(0), encode(pixels(0), "WEBP", **options))


@needs_real_files
@pytest.mark.parametrize("kind", ["PNG", "WEBP"])
def test_crops_of_real_photos_have_the_released_pixels(variant, kind):
    rng = np.random.default_rng(3)
    assert check_crops(rng, (REAL_FILES / f"images/hopper.{kind.lower()}").read_bytes())
    for path in sorted(REAL_FILES.glob("coco/*/*.jpg"))[::10]:
        assert check_crops(rng, encode(Image.open(path), kind))


@pytest.mark.skipif(not library.find(), reason="entry points need the kernel")
@pytest.mark.parametrize("kind", ["PNG", "WEBP"])
def test_only_a_file_that_has_been_decoded_to_its_end_may_stop_at_the_crop(kind, monkeypatch):
    sound = encode(np.random.default_rng(0).integers(0, 256, (200, 50, 3), np.uint8), kind)
    cells = [memoryview(sound), memoryview(sound[:-400] + b"\xf0" * 380 + sound[-20:])]
    entry_points, files = np.zeros((2, jpeg.ENTRY_POINT_BYTES), np.uint8), jpeg.Files.of(cells)
    files.entry_points[:] = [row.ctypes.data for row in entry_points]
    reader, asked = {"PNG": png_crops.Png, "WEBP": webp.Still}[kind], []
    crop = reader.crop
    monkeypatch.setattr(reader, "crop", lambda *own, is_sound: asked.append(is_sound) or crop(*own, is_sound=is_sound))
    for _ in range(2):
        images = StoredImages(EmbeddedCells(files, lambda: cells), max_pixels=MOST_PIXELS, fast=True)
        assert np.array_equal(images.crop(0, (2, 3, 8, 8), 1), whole_image(sound)[2:10, 3:11])
        with pytest.raises(BadRow):
            images.crop(1, (2, 3, 8, 8), 1)
    assert asked == [False, False, True, False]


def test_a_png_of_sixteen_bits_has_the_low_bytes_that_opencv_reads():
    class LowBytes(BitDepth):
        def reduced(self, pixels):
            return pixels.astype(np.uint8)

    rng, checked = np.random.default_rng(4), set()
    while len(checked) < 3:  # RGB, grey with alpha, and RGBA
        if (data := random_png(rng, 9))[24] == 16 and b"eXIf" not in data:
            image = StoredImage(memoryview(data), max_pixels=MOST_PIXELS, fast=True, depth=LowBytes(12))
            wide = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH)
            assert np.array_equal(image.crop((0, 0, image.height, image.width)), wide.astype(np.uint8))
            checked.add(data[25])


def test_no_decoder_prints_of_a_damaged_or_odd_file(capfd, caplog):
    rng, image = np.random.default_rng(5), pixels(0, 12, 16)
    wide_png, wide_tiff = (cv2.imencode(suffix, image * np.uint16(16))[1].tobytes() for suffix in (".png", ".tiff"))
    pngs = [encode(image, "PNG"), wide_png[:33] + chunk(b"iCCP", b"odd\0\0") + wide_png[33:]]
    files = [*pngs, wide_tiff, encode(image, exif=exif(6)), encode(image, progressive=True), encode(image, "WEBP")]
    files += [encode(image, "TIFF", compression=name) for name in ("raw", "tiff_lzw", "jpeg")]
    bad = 0
    with warnings.catch_warnings(record=True, action="always") as warned:
        for data in files:
            for number in range(60):
                damage = miswritten_png if data.startswith(png.SIGNATURE) and number % 2 else damaged_bytes
                try:
                    cell = memoryview(damage(rng, data) if number else data)
                    StoredImage(cell, max_pixels=10**5, fast=True, depth=BitDepth(12)).crop((0, 0, 1, 1))
                except BadRow:
                    bad += 1
    assert (*capfd.readouterr(), caplog.text, warned) == ("", "", "", [])
    assert bad > 200
