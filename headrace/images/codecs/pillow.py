"""Decodes any image through Pillow, which has the last word on whether it is sound."""

import io
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageFile, TiffTags

from headrace.errors import BadRow
from headrace.images.codecs import arrays, png, quiet
from headrace.images.codecs.depth import BitDepth, WatchedDepth

# The formats that Pillow may open. It knows more, among them EPS, which it would hand to another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
_ORIENTATION_TAG, _BITS_TAG = 0x0112, 0x0102
_WORKING_BYTES = 8  # for each pixel, which a decoder may need besides its result


def may_be_image(head: bytes) -> bool:
    """Whether a file that starts with these 16 bytes is in a format that `StoredImage` reads."""
    Image.init()
    tests = [Image.OPEN[name][1] for name in _FORMATS if name in Image.OPEN]
    return head.startswith(arrays.MAGICS) or any(accepts and accepts(head) for accepts in tests)


def orientation(exif: bytes) -> int:
    """Reads the EXIF orientation, 1 to 8. Broken EXIF counts as upright, since the pixels are still sound."""
    try:
        with quiet.without_warnings():
            tags = Image.Exif()
            tags.load(exif)
            value = tags.get(_ORIENTATION_TAG, 1)
        return int(value) if value in range(1, 9) else 1
    except MemoryError:
        raise
    except Exception:
        return 1


def orientation_in(info: Mapping[Any, Any]) -> int:
    """As `orientation`, from the `info` of a Pillow image."""
    exif = info.get("exif")
    if not exif and (text := info.get("Raw profile type exif")):
        with suppress(ValueError):
            exif = bytes.fromhex(text.split("\n", 3)[-1])  # after an empty line, a name and a length
    return orientation(exif) if exif else 1


def open_image(data: memoryview, max_pixels: int) -> ImageFile.ImageFile:
    content = png.checked(data) if data[: len(png.SIGNATURE)] == png.SIGNATURE else data
    with quiet.without_warnings():
        # Opening a GIF already fills its frame. Pillow refuses one of more than twice this limit first.
        Image.MAX_IMAGE_PIXELS = -(-max_pixels // 2) if data[:3] == b"GIF" else None
        if data[:2] in (b"II", b"MM"):
            quiet.silence_libtiff()
        try:
            return Image.open(io.BytesIO(content), formats=_FORMATS)
        except Image.DecompressionBombError:
            raise BadRow(f"the image has more pixels than data.max_pixels={max_pixels}") from None
        finally:
            Image.MAX_IMAGE_PIXELS = None  # data.max_pixels is the limit


def orientation_of(image: Image.Image, data: memoryview) -> int:
    """As `orientation`, for an image that was opened from `data`. It is 1 for a TIFF, which Pillow turns by itself."""
    return 1 if image.format == "TIFF" else orientation_in(png.exif_info(data) if image.format == "PNG" else image.info)


def unread_file(image: Image.Image) -> bytes | None:
    """The file behind an image that is as `Image.open` left it: not decoded, and so not changed. Otherwise None."""
    if not isinstance(image, ImageFile.ImageFile) or image.format not in (*_FORMATS, "MPO") or image.tell():
        return None
    if image._im is not None or image.decoderconfig or not image.fp:  # `draft` leaves a `decoderconfig`
        return None
    position = image.fp.tell()
    image.fp.seek(0)
    content = image.fp.read()
    image.fp.seek(position)
    return content


def as_rgb(image: Image.Image, max_pixels: int, depth: BitDepth) -> np.ndarray:
    """Converts an image of any mode to 8-bit RGB, without applying the EXIF orientation."""
    if image.mode.startswith(("I", "F")):  # more than 8 bits
        pixels = np.asarray(image)
        is_narrow = image.mode == "I" and image.format != "TIFF" and pixels.min() >= 0 and pixels.max() < 2**16
        if getattr(image, "tag_v2", {}).get(_BITS_TAG) == (12,):
            depth = BitDepth(12)
        pixels = pixels.astype(np.uint16) if is_narrow or image.mode.startswith("I;16") else pixels
        return arrays.as_rgb(pixels, max_pixels, depth)
    return without_transparency(image)


def without_transparency(image: Image.Image) -> np.ndarray:
    """Converts an image of up to 8 bits to RGB, laid over white."""
    return arrays.over_white(image.convert("RGBA")) if image.has_transparency_data else np.asarray(image.convert("RGB"))


def load(image: Image.Image) -> None:
    """Decodes an image. Pillow reads a TIFF's tags again after its pixels, and would warn of odd ones."""
    if image.format == "TIFF" and not getattr(image, "is_animated", False):
        with quiet.without_warnings():
            tags = image.getexif()
            for group in tags.keys() & TiffTags.TAGS_V2_GROUPS:
                tags.get_ifd(group)
    image.load()


def _wide_png(data: memoryview, loaded: Image.Image, max_pixels: int) -> np.ndarray | None:
    """All 16 bits of each colour. Told that the bytes are in the other order, Pillow keeps the low ones."""
    again = open_image(data, max_pixels)
    (tile,) = again.tile
    is_grey = tile.args == "LA;16B"  # which has no twin in the other order, but fits four channels as it is
    if not png.is_well_formed(data, again.height * (1 + again.width * (4 if is_grey else 2 * len(again.mode)))):
        return None
    again.tile = [tile._replace(args="RGBA" if is_grey else f"{again.mode};16L")]
    low = np.asarray(again)[..., [1, 1, 1] if is_grey else [0, 1, 2]]
    return np.asarray(loaded)[..., :3].astype(np.uint16) << 8 | low


def _wide_tiff(data: memoryview) -> np.ndarray | None:
    quiet.silence_opencv()
    flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
    return cv2.imdecode(np.frombuffer(data, np.uint8), flags)


def decode(data: memoryview, max_pixels: int, depth: BitDepth) -> np.ndarray:
    """Decodes to 8-bit RGB, without applying the EXIF orientation."""
    image = open_image(data, max_pixels)
    is_wide_colour = image.mode.startswith("RGB") and any(";16" in str(tile.args) for tile in image.tile)
    is_wide_colour &= image.format in ("PNG", "TIFF")
    is_scaled = any(tile.codec_name.startswith("ppm") for tile in image.tile)  # by Pillow, from its declared maximum
    try:
        load(image)
    except OSError:  # libjpeg and others report a lack of memory as damage, so this raises MemoryError if it is that
        np.empty(_WORKING_BYTES * image.height * image.width, np.uint8)
        raise
    pixels = as_rgb(image, max_pixels, BitDepth() if is_scaled else depth)
    if is_wide_colour and (depth.bits < 16 or isinstance(depth, WatchedDepth)):  # Pillow has kept only the high bytes
        wide = _wide_png(data, image, max_pixels) if image.format == "PNG" else _wide_tiff(data)
        if wide is None or wide.shape != pixels.shape:
            raise ValueError("its low bytes cannot be read")
        reduced = depth.reduced(wide)
        return pixels if depth.bits == 16 else reduced
    return pixels
