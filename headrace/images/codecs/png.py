"""Decodes plain PNGs through OpenCV, which takes half of Pillow's time on a small one, and checks the others."""

import re
import zlib

import cv2
import numpy as np

from headrace.errors import BadRow

# 8-bit grey or colour, with the pixels straight after the header: no palette, transparency, profile or EXIF.
_PLAIN = re.compile(rb"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0(..)\0\0(..)\x08[\x00\x02]\0\0\0.{8}IDAT", re.DOTALL)
_MAX_PIXELS = 2**30  # OpenCV's limit
SIGNATURE = b"\x89PNG\r\n\x1a\n"
_OF_PIXELS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
_UNUSED = (b"iCCP", b"zTXt", b"iTXt")  # profiles and text, which Pillow would unpack, and refuse if they are large
_END = b"IEND\xaeB`\x82"


def plain_size(data: memoryview) -> tuple[int, int] | None:
    """Returns the height and width of a plain PNG that ends with its end chunk, and None for anything else."""
    if data[-len(_END) :] != _END or not (header := _PLAIN.match(data)):
        return None
    width, height = map(int.from_bytes, header.groups())
    return (height, width) if 0 < height * width <= _MAX_PIXELS else None


def decode(data: memoryview) -> np.ndarray | None:
    """Decodes a plain PNG to RGB. Returns None if it is damaged."""
    return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION)


def checked(data: memoryview) -> bytes:
    """Returns a PNG without its unused chunks. Raises BadRow if its pixels fail a checksum, which Pillow skips."""
    kept, start = [data[: len(SIGNATURE)]], len(SIGNATURE)
    while (end := start + 12 + int.from_bytes(data[start : start + 4])) <= len(data):
        kind = bytes(data[start + 4 : start + 8])
        if kind in _OF_PIXELS and zlib.crc32(data[start + 4 : end - 4]) != int.from_bytes(data[end - 4 : end]):
            raise BadRow(f"the PNG is damaged: its {kind.decode()} chunk fails its checksum")
        kept += [] if kind in _UNUSED else [data[start:end]]
        start = end
        if kind == b"IEND":
            break
    return b"".join([*kept, data[start:]])
