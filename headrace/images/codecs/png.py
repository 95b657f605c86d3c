"""Decodes plain PNGs through OpenCV, which takes half of Pillow's time on a small one, and checks the others."""

import io
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import cv2
import numpy as np
from PIL import PngImagePlugin

from headrace.errors import BadRow

# 8-bit grey or colour, with the pixels straight after the header: no palette, transparency, profile or EXIF.
_PLAIN = re.compile(rb"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0(..)\0\0(..)\x08[\x00\x02]\0\0\0.{8}IDAT", re.DOTALL)
_MAX_PIXELS = 2**30  # OpenCV's limit
SIGNATURE = b"\x89PNG\r\n\x1a\n"
_OF_PIXELS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
_UNUSED = (b"iCCP", b"zTXt", b"iTXt")  # profiles and text, which Pillow would unpack, and refuse if they are large
_RAW_EXIF = b"Raw profile type exif\0"  # the keyword of the text in which ImageMagick writes EXIF, as hexadecimal
_FRAME_BYTES = 57  # all but the pixels, in a PNG that has them in one chunk between its header and its end
_END = b"IEND\xaeB`\x82"


def plain_size(data: memoryview) -> tuple[int, int] | None:
    """Returns the height and width of a plain PNG that ends with its end chunk, and None for anything else."""
    if data[-len(_END) :] != _END or not (header := _PLAIN.match(data)):
        return None
    width, height = map(int.from_bytes, header.groups())
    has_one_chunk = int.from_bytes(data[header.end() - 8 : header.end() - 4]) == len(data) - _FRAME_BYTES
    is_upright = has_one_chunk or not _exif_chunks(data)
    return (height, width) if is_upright and 0 < height * width <= _MAX_PIXELS else None


def decode(data: memoryview) -> np.ndarray | None:
    """Decodes a plain PNG to RGB. Returns None if it is damaged."""
    return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION)


def _chunks(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """Yields the kind and all the bytes of each chunk. What follows the last whole one comes last, with no kind."""
    start, kind = len(SIGNATURE), b""
    while kind != b"IEND" and (end := start + 12 + int.from_bytes(data[start : start + 4])) <= len(data):
        kind = bytes(data[start + 4 : start + 8])
        yield kind, data[start:end]
        start = end
    yield b"", data[start:]


def _exif_chunks(data: memoryview) -> list[memoryview]:
    return [chunk for kind, chunk in _chunks(data) if kind == b"eXIf" or chunk[8 : 8 + len(_RAW_EXIF)] == _RAW_EXIF]


def checked(data: memoryview) -> bytes:
    """Returns a PNG without its unused chunks. Raises BadRow if its pixels fail a checksum, which Pillow skips."""
    kept = [data[: len(SIGNATURE)]]
    for kind, chunk in _chunks(data):
        if kind in _OF_PIXELS and zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):
            raise BadRow(f"the PNG is damaged: its {kind.decode()} chunk fails its checksum")
        if kind not in _UNUSED:
            kept.append(chunk)
    return b"".join(kept)


def exif_info(data: memoryview) -> dict[str, Any]:
    """What Pillow makes of a PNG's EXIF chunks. By itself, it finds those after the pixels only by decoding them."""
    info: dict[Any, Any] = {}
    for chunk in _exif_chunks(data):
        with suppress(Exception):  # broken EXIF is ignored
            stream = PngImagePlugin.PngStream(io.BytesIO(chunk))
            stream.call(*stream.read())
            info |= stream.im_info
    return info
