"""A saved model's `preprocess` reads a Pillow image as it reads that image's file."""

import io

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from headrace.config.compose import load_settings
from headrace.errors import HeadraceError
from headrace.saved_model import Preprocess
from tests.support.tables import encode, pixels

PHOTO = Image.fromarray(pixels(0, 12, 16))
RAMP = np.linspace(0, 65535, 192).astype(np.uint16).reshape(12, 16)
TURNED = Image.Exif()
TURNED[0x0112] = 6


def preprocess(*overrides):
    facts = {"classes": [], "task": "classify", "image_size": 12, "mean": [0] * 3, "std": [1] * 3}
    return Preprocess(load_settings(["data.path=t", *overrides]), facts)


@pytest.fixture(scope="module")
def usual():
    return preprocess()


def as_imagemagick_writes_it(*, after_the_pixels):
    text, exif = PngImagePlugin.PngInfo(), TURNED.tobytes()
    text.add_text("Raw profile type exif", f"\nexif\n{len(exif)}\n{exif.hex()}\n", zip=True)
    content = encode(PHOTO, "PNG", pnginfo=text)
    start, end = content.index(b"zTXt") - 4, content.index(b"IDAT") - 4
    return content[:start] + content[end:-12] + content[start:end] + content[-12:] if after_the_pixels else content


FILES = {
    "16 bits": encode(RAMP, "PNG"),
    "16-bit TIFF": encode(RAMP, "TIFF"),
    "floats": encode(np.float32(RAMP / 65535), "TIFF"),
    "alpha": encode(np.dstack([PHOTO, np.uint8(RAMP >> 8)]), "PNG"),
    "palette": encode(PHOTO.convert("P"), "PNG", transparency=int(np.asarray(PHOTO.convert("P"))[6, 8])),
    "CMYK": encode(PHOTO.convert("CMYK")),
    **{f"turned {kind}": encode(PHOTO, kind, exif=TURNED) for kind in ("PNG", "WEBP", "TIFF")},
    "turned by text": as_imagemagick_writes_it(after_the_pixels=False),
    "turned by late text": as_imagemagick_writes_it(after_the_pixels=True),
}


@pytest.mark.parametrize("name", FILES)
def test_a_pillow_image_gives_what_its_file_does(usual, name):
    expected, image = usual(FILES[name]), Image.open(io.BytesIO(FILES[name]))
    assert usual(image).equal(expected)
    image.load()
    assert usual(image).equal(expected)
    assert usual(ImageOps.exif_transpose(image)).equal(expected)


def test_a_dim_image_of_16_bits_needs_its_depth(usual):
    twelve = Image.fromarray(RAMP >> 4)
    for image in (twelve, encode(twelve, "PNG")):
        with pytest.raises(HeadraceError, match=r"data\.image_bits=12"):
            usual(image)
    assert preprocess("data.image_bits=12")(twelve).equal(usual(FILES["16 bits"]))


def test_a_large_jpeg_that_was_decoded_is_shrunk_as_its_file_is(usual):
    content = encode(np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8))
    assert (usual(Image.open(io.BytesIO(content)).convert("RGB")) - usual(content)).abs().mean() < 0.03
